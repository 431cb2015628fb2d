//! A model's work, as the cost model takes it.

use headspan_comm::Comm;
use headspan_launch::{DeviceKind, Rank, auto};
use headspan_ops::{Activations, Encoding, WeightFormat};
use headspan_parallel::cost::{Machine, ModelWork, Placement, Request, Weights, Workload};
use headspan_parallel::{Split, Strategy};
use headspan_qwen3::{Checkpoint, Config};
use headspan_tensor::DType;

use crate::{EngineOptions, Result, shares};

/// The work of [`EngineOptions::request`] on a model of this shape. Its weights are stored as those
/// of `checkpoint` are, or else in bf16.
pub fn workload(
    config: &Config,
    checkpoint: Option<&Checkpoint>,
    options: &EngineOptions,
) -> Workload {
    let stored = checkpoint.map_or(DType::Bf16, stored_type);
    let blocks = checkpoint.filter(|checkpoint| checkpoint.main_encoding().is_quantised());
    let on_cuda = options.launch.device == DeviceKind::Cuda;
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
        _ if blocks.is_some() && on_cuda => Weights::Bf16,
        // These give the speed of the arithmetic. The bytes come with each product.
        _ if blocks.is_some() => match options.activations {
            Activations::F32 | Activations::Bf16 => Weights::Float(DType::Bf16),
            _ => Weights::Q8,
        },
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
    let blocks = blocks.filter(|_| !on_cuda);
    work.embedding_bytes = blocks.and_then(|blocks| table_bytes(blocks, "embed_tokens.weight"));
    work.output_bytes = blocks.and_then(|blocks| table_bytes(blocks, "lm_head.weight"));
    let products = blocks.map_or_else(|| config.products(), Checkpoint::products);
    Workload::layers(work, products).with_algorithm(options.algorithm)
}

/// The bytes of one weight of the embeddings or of the output layer.
fn table_bytes(checkpoint: &Checkpoint, name: &str) -> Option<f64> {
    let Config { vocabulary, hidden, .. } = *checkpoint.config();
    let encoding = checkpoint.tensor(name, &[vocabulary, hidden]).ok()?.encoding();
    Some(encoding.block_bytes() as f64 / encoding.block_len() as f64)
}

/// The type of most of a checkpoint's weights. Blocks decode to f32.
pub(crate) fn stored_type(checkpoint: &Checkpoint) -> DType {
    match checkpoint.main_encoding() {
        Encoding::BF16 => DType::Bf16,
        Encoding::F16 => DType::F16,
        _ => DType::F32,
    }
}

/// The split that rank 0 chooses for a model. All ranks call this together.
pub(crate) fn resolve_model(
    rank: &Rank,
    options: &EngineOptions,
    checkpoint: &Checkpoint,
) -> Result<Split> {
    let workload = workload(checkpoint.config(), Some(checkpoint), options);
    let mut split = options.split.clone();
    if split.shares.is_none() && rank.gpu.is_none() && rank.comm.size() > 1 {
        let (whole, alone) = (Split::new(Strategy::Headwise), Placement::new(1, 1, 1));
        let bytes = workload.predict(&whole, &Machine::default(), alone)?.process_bytes;
        if split.measures_shares || shares::nodes_differ(rank, bytes)? {
            let shares = split.shares.insert(shares::measure(rank, bytes)?);
            if rank.comm.rank() == 0 {
                tracing::info!("measured shares: {shares}");
            }
        }
    }
    Ok(auto::resolve(rank, &options.launch, &split, &workload)?)
}
