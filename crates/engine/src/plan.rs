//! The cost model's side of the back ends: measuring a machine, stating a model's work, and
//! resolving `auto`.

mod ceilings;
mod kernels;
mod measure;

use headspan_comm::Comm;
use headspan_ops::{Activations, WeightFormat};
use headspan_parallel::cost::{Machine, ModelWork, Placement, Request, Weights, Workload};
use headspan_parallel::{Split, Strategy};
use headspan_qwen3::{Checkpoint, Config};
use headspan_tensor::DType;

pub use self::measure::{MeasureError, measure};
use crate::EngineOptions;
use crate::launch::{Cores, DeviceKind, HostComm, LaunchOptions, Rank, available_memory};

/// The built-in description, with the cores and the memory that this process may use.
pub fn this_host() -> Machine {
    let (mut machine, cores) = (Machine::default(), Cores::of_this_thread());
    machine.name = "built-in figures".into();
    machine.cores = cores.share(&[&cores]);
    machine.memory_gb = available_memory().map(|bytes| bytes as f64 / 1e9);
    machine
}

/// The work of [`EngineOptions::request`] on a model whose checkpoint holds `stored`.
pub fn model_work(config: &Config, stored: DType, options: &EngineOptions) -> ModelWork {
    let cache = options.kv_cache.dtype().unwrap_or(DType::F16);
    let context = options.context.map_or(config.context, usize::from);
    let Request { batch, prompt, decode, .. } = options.request;
    let mut work = ModelWork::default();
    work.cache = config.cache_shape(cache);
    work.hidden = config.hidden;
    work.intermediate = config.intermediate;
    work.vocabulary = config.vocabulary;
    work.tied_embeddings = config.tied_embeddings;
    work.weights = match (options.weights, stored) {
        (WeightFormat::Q8, _) => Weights::Q8,
        (_, DType::Bf16) if options.activations != Activations::F32 => Weights::Bf16,
        _ => Weights::Float(stored),
    };
    // Where `auto` does not round, the machine's description shows no gain from it.
    let activations = match options.activations {
        Activations::Auto => Activations::Native,
        named => named,
    };
    work.bf16_attention = options.kv_cache.allows_bf16_products() && activations.rounds(stored);
    work.request = Request::new(batch, prompt.min(context), decode.min(context));
    work
}

/// The type of a checkpoint's weights, going by its embeddings. Loading reports it if they are missing.
pub(crate) fn stored_type(checkpoint: &Checkpoint) -> DType {
    let Config { vocabulary, hidden, .. } = *checkpoint.config();
    let embeddings = checkpoint.tensor("embed_tokens.weight", &[vocabulary, hidden]);
    embeddings.map_or(DType::Bf16, |tensor| tensor.dtype())
}

/// [`resolve`] for a model.
pub(crate) fn resolve_model(
    rank: &Rank,
    options: &EngineOptions,
    checkpoint: &Checkpoint,
) -> headspan_comm::Result<Split> {
    let work = model_work(checkpoint.config(), stored_type(checkpoint), options);
    let workload = Workload::model(work).with_algorithm(options.algorithm);
    resolve(rank, &options.launch, &options.split, &workload)
}

/// `split` as rank 0 resolves it, from its description of the machine. All ranks call this together.
pub(crate) fn resolve(
    Rank { comm, cpu, .. }: &Rank,
    launch: &LaunchOptions,
    split: &Split,
    workload: &Workload,
) -> headspan_comm::Result<Split> {
    let mut choice = [0_u8; 2];
    if comm.rank() == 0 {
        let is_gpu = launch.device == DeviceKind::Cuda;
        let threads = if is_gpu { 1 } else { cpu.threads() };
        let mut placement = Placement::new(comm.size(), comm.local_size(), threads);
        placement.processes = is_gpu || !matches!(comm, HostComm::Shm(_));
        let machine = match &launch.machine {
            Some(described) => Machine::clone(described),
            None if is_gpu => Machine::gpus(),
            None => {
                // A launcher may have bound this process to a part of its node.
                let mut machine = this_host();
                machine.cores = placement.node_ranks * placement.threads;
                machine
            }
        };
        let Split { strategy, slow_link, .. } = workload.resolve(split, &machine, placement);
        tracing::debug!(%strategy, slow_link, "resolved {} for {placement:?}", split.strategy);
        let index = Strategy::ALL.iter().position(|&known| known == strategy);
        choice = [index.unwrap_or(0) as u8, slow_link.into()];
    }
    comm.broadcast(&mut choice[..], 0)?;
    let mut split = split.clone().with_slow_link(choice[1] == 1);
    split.strategy = Strategy::ALL[usize::from(choice[0])];
    Ok(split)
}
