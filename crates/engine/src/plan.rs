//! A model's work, as the cost model takes it.

use headspan_launch::{Rank, auto};
use headspan_ops::{Activations, WeightFormat};
use headspan_parallel::Split;
use headspan_parallel::cost::{ModelWork, Request, Weights, Workload};
use headspan_qwen3::{Checkpoint, Config};
use headspan_tensor::DType;

use crate::EngineOptions;

/// The work of [`EngineOptions::request`] on a model whose checkpoint holds `stored`.
pub fn workload(config: &Config, stored: DType, options: &EngineOptions) -> Workload {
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
    Workload::layers(work, config.products()).with_algorithm(options.algorithm)
}

/// The type of a checkpoint's weights, going by its embeddings. Loading reports it if they are missing.
pub(crate) fn stored_type(checkpoint: &Checkpoint) -> DType {
    let Config { vocabulary, hidden, .. } = *checkpoint.config();
    let embeddings = checkpoint.tensor("embed_tokens.weight", &[vocabulary, hidden]);
    embeddings.map_or(DType::Bf16, |tensor| tensor.dtype())
}

/// The split that rank 0 chooses for a model. All ranks call this together.
pub(crate) fn resolve_model(
    rank: &Rank,
    options: &EngineOptions,
    checkpoint: &Checkpoint,
) -> headspan_comm::Result<Split> {
    let workload = workload(checkpoint.config(), stored_type(checkpoint), options);
    auto::resolve(rank, &options.launch, &options.split, &workload)
}
