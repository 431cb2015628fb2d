//! The cost of a model's prefill and decode: the steps that [`Step`](crate::Step) would take, as
//! one rank sees them.

use std::ops::Range;

use headspan_attention::{Algorithm, CacheShape, Heads};
use headspan_tensor::DType;

use super::Product;
use super::hardware::{Attend, Cost, Group, Hardware};
use super::memory::Footprint;
use crate::step::Deal;
use crate::{Chunk, GridShape, Partition, StepLayout, Strategy};

/// Longer prompts and replies, which no model takes, are costed as this long.
const MOST_TOKENS: usize = 1 << 32;
/// Activations are f32.
const ACTIVATION_BYTES: f64 = 4.0;
/// One that is rounded to a byte, with its part of a scale.
const ROUNDED_BYTES: f64 = 36.0 / 32.0;
/// The passes over the residual stream that a layer's two norms make.
const NORM_PASSES: f64 = 8.0;
/// The passes over queries, keys and values that their norms, their rotation and the cache make.
const ROTATION_PASSES: f64 = 4.0;
/// The short collectives of a step outside its layers: its command, and the best tokens.
const STEP_MESSAGES: f64 = 3.0;

/// How the weights are held and multiplied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// bf16, with whichever activations are faster.
    Bf16,
    /// Floats of this type, with f32 activations.
    Float(DType),
    /// 8-bit blocks of 32, each with a 16-bit scale.
    Q8,
}

impl Weights {
    /// The bytes of one weight.
    pub fn bytes(self) -> f64 {
        match self {
            Self::Bf16 => 2.0,
            Self::Float(dtype) => dtype.size() as f64,
            Self::Q8 => 34.0 / 32.0,
        }
    }
}

/// What a model is asked to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// Prompts that run together.
    pub batch: usize,
    /// The tokens of each.
    pub prompt: usize,
    /// The tokens to decode after each.
    pub decode: usize,
}

impl Request {
    /// `batch` prompts of `prompt` tokens, and `decode` tokens after each.
    pub const fn new(batch: usize, prompt: usize, decode: usize) -> Self {
        Self { batch, prompt, decode }
    }
}

impl Default for Request {
    /// A turn of a conversation.
    fn default() -> Self {
        Self { batch: 1, prompt: 512, decode: 256 }
    }
}

/// A decoder with a gated feed-forward block, and a request for it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ModelWork {
    /// Its layers, its heads and the type of its cache.
    pub cache: CacheShape,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside the feed-forward block.
    pub intermediate: usize,
    /// The number of token ids.
    pub vocabulary: usize,
    /// Whether the output layer is the embedding matrix.
    pub tied_embeddings: bool,
    /// How its weights are held.
    pub weights: Weights,
    /// The bytes of one weight of the embeddings, if they are not what `weights` says.
    pub embedding_bytes: Option<f64>,
    /// The same for the output layer.
    pub output_bytes: Option<f64>,
    /// Whether a prefill's attention multiplies in bf16 where that is faster.
    pub bf16_attention: bool,
    /// What it is asked to do.
    pub request: Request,
}

impl Default for ModelWork {
    /// A small model in a conversation.
    fn default() -> Self {
        Self {
            cache: CacheShape { layers: 28, heads: Heads::new(16, 8, 128), dtype: DType::F16 },
            hidden: 1024,
            intermediate: 3072,
            vocabulary: 151_936,
            tied_embeddings: true,
            weights: Weights::Bf16,
            embedding_bytes: None,
            output_bytes: None,
            bf16_attention: true,
            request: Request::default(),
        }
    }
}

impl ModelWork {
    /// The products of a layer that is known only by these sizes.
    pub(super) fn dense_products(&self) -> Vec<Product> {
        let Heads { query, kv, key_dim, value_dim } = self.cache.heads;
        let width = |heads: usize, dim| heads.saturating_mul(dim);
        let qkv = width(query.saturating_add(kv), key_dim).saturating_add(width(kv, value_dim));
        vec![
            Product { by_heads: true, ..Product::new(qkv, self.hidden) },
            Product::new(self.hidden, width(query, value_dim)),
            Product {
                matrices: 2,
                feeds_product: true,
                ..Product::new(self.intermediate, self.hidden)
            },
            Product::new(self.hidden, self.intermediate),
        ]
    }
}

/// What one rank spends on a prefill or on a token of each reply, and in how many steps.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    cost: Cost,
    steps: usize,
}

impl Pass {
    /// The time of the ranks together. The slowest sets the pace, and a pipeline's other stages add
    /// one step each, while it fills and drains.
    pub(super) fn together(passes: impl Iterator<Item = Self>, is_pipeline: bool) -> Cost {
        let mut passes = Vec::from_iter(passes);
        passes.sort_by(|a, b| a.cost.seconds().total_cmp(&b.cost.seconds()));
        let slowest = passes.pop().map_or_else(Cost::default, |pass| pass.cost);
        let others = passes.iter().filter(|_| is_pipeline);
        slowest + others.map(|pass| pass.cost * (pass.steps as f64).recip()).sum()
    }
}

/// One rank of a model.
pub(super) struct Steps<'a> {
    work: &'a ModelWork,
    products: &'a [Product],
    algorithm: Algorithm,
    partition: &'a Partition,
    rank: usize,
    hardware: Hardware<'a>,
    /// The sequences of its team.
    batch: usize,
    /// The width of attention's result.
    attended: f64,
    /// The layers of its stage.
    layers: f64,
    /// Its part of the KV heads.
    head_share: f64,
}

impl<'a> Steps<'a> {
    pub(super) fn new(
        work: &'a ModelWork,
        products: &'a [Product],
        algorithm: Algorithm,
        partition: &'a Partition,
        rank: usize,
        hardware: Hardware<'a>,
    ) -> Self {
        let batch = match partition.strategy() {
            Strategy::Data => partition.shares().cut(rank, work.request.batch, 1).len(),
            _ => work.request.batch,
        };
        let Heads { query, kv, value_dim, .. } = work.cache.heads;
        Self {
            work,
            products,
            algorithm,
            partition,
            rank,
            hardware,
            batch,
            attended: query as f64 * value_dim as f64,
            layers: partition.layers(rank, work.cache.layers).len() as f64,
            head_share: partition.kv_heads(rank, kv).len() as f64 / kv.max(1) as f64,
        }
    }

    pub(super) fn prefill(&self) -> Pass {
        /// A longer prompt is costed from this many of its chunks, evenly spaced.
        const SAMPLES: usize = 64;
        let prompt = self.work.request.prompt.min(MOST_TOKENS);
        let limit = self.step_tokens(prompt);
        let before_last = prompt.div_ceil(limit).saturating_sub(1);
        let samples = before_last.min(SAMPLES);
        let sample = |index: usize| {
            let chunk = (index as f64 + 0.5) * before_last as f64 / samples as f64;
            let start = chunk as usize * limit;
            self.feed(start..start + limit, limit, false)
        };
        let cost = (0..samples).map(sample).sum::<Cost>()
            * (before_last as f64 / samples.max(1) as f64)
            + self.feed(before_last * limit..prompt, limit, true);
        Pass { cost, steps: self.steps(prompt) }
    }

    /// One step of decoding, halfway through the reply.
    pub(super) fn decode_step(&self) -> Pass {
        let Request { prompt, decode, .. } = self.work.request;
        let end = prompt.min(MOST_TOKENS) + decode.min(MOST_TOKENS) / 2 + 1;
        Pass { cost: self.feed(end - 1..end, self.step_tokens(1), true), steps: self.steps(1) }
    }

    /// The most tokens in a step, when each sequence has `tokens` new ones.
    fn step_tokens(&self, tokens: usize) -> usize {
        let total = tokens.saturating_mul(self.batch);
        self.partition.step_tokens().min(self.partition.stage_tokens(total))
    }

    /// The steps that they take.
    fn steps(&self, tokens: usize) -> usize {
        tokens.saturating_mul(self.batch).div_ceil(self.step_tokens(tokens)).max(1)
    }

    fn span(&self) -> usize {
        self.partition.span(self.rank)
    }

    /// The bytes in which an activation travels to a product.
    fn rounded_bytes(&self) -> f64 {
        let bf16_pays = self.hardware.machine.efficiency.bf16_attention_gain > 1.0;
        match self.work.weights {
            Weights::Q8 => ROUNDED_BYTES,
            Weights::Bf16 if bf16_pays => Weights::Bf16.bytes(),
            Weights::Bf16 | Weights::Float(_) => ACTIVATION_BYTES,
        }
    }

    pub(super) fn footprint(&self) -> Footprint {
        let ModelWork { cache, hidden, vocabulary, request, .. } = *self.work;
        let spans = self.partition.shape().spans as f64;
        let stored = |product: &Product| self.held_bytes(product) * product.experts as f64;
        let layer: f64 = self.products.iter().map(stored).sum();
        let table =
            |weight_bytes| stored(&Product { weight_bytes, ..Product::new(vocabulary, hidden) });
        let (is_last, is_tied) =
            (self.partition.is_last_stage(self.rank), self.work.tied_embeddings);
        let has_embeddings = self.partition.stage(self.rank) == 0 || (is_last && is_tied);
        let tables = f64::from(has_embeddings) * table(self.work.embedding_bytes)
            + f64::from(is_last && !is_tied) * table(self.work.output_bytes);
        let token_bytes = self.layers * CacheShape { layers: 1, ..cache }.bytes_per_token() as f64;

        let cached = self.batch as f64
            * (request.prompt as f64 + request.decode as f64)
            * self.partition.key_share(self.span());
        let step =
            (self.batch as f64 * request.prompt as f64).min(self.partition.step_tokens() as f64);
        // The widest input is held twice, once rounded, and a gathered product once more.
        let widest = self
            .products
            .iter()
            .map(|each| each.inputs.saturating_mul(each.active))
            .max()
            .unwrap_or(0);
        let widths = 3.0 * hidden as f64 + self.own_qkv() + self.attended + 2.5 * widest as f64;
        Footprint {
            shared: self.layers * layer + tables,
            own: cached * self.head_share * token_bytes + step / spans * widths * ACTIVATION_BYTES,
            root: 0.0,
        }
    }

    fn held_rows(&self, product: &Product) -> f64 {
        match product.by_heads {
            true => product.outputs as f64 * self.head_share,
            false => self.partition.held_rows(self.rank, product.outputs).len() as f64,
        }
    }

    /// Of one expert, in a mixture.
    fn held_weights(&self, product: &Product) -> f64 {
        self.held_rows(product) * product.inputs as f64 * product.matrices as f64
    }

    fn held_bytes(&self, product: &Product) -> f64 {
        self.held_weights(product) * product.weight_bytes.unwrap_or(self.work.weights.bytes())
    }

    /// The width of its queries, keys and values together.
    fn own_qkv(&self) -> f64 {
        self.products.iter().filter(|each| each.by_heads).map(|each| self.held_rows(each)).sum()
    }

    /// The same `tokens` of every sequence, in as few steps as hold them.
    fn feed(&self, tokens: Range<usize>, limit: usize, predicts: bool) -> Cost {
        let together = (limit / tokens.len().max(1)).max(1);
        let steps = [(together, self.batch / together), (self.batch % together, 1)];
        let steps = steps.into_iter().filter(|&(sequences, count)| sequences > 0 && count > 0);
        steps.map(|(sequences, count)| self.step(sequences, &tokens, predicts) * count as f64).sum()
    }

    fn step(&self, sequences: usize, tokens: &Range<usize>, predicts: bool) -> Cost {
        let ModelWork { cache, hidden, vocabulary, .. } = *self.work;
        let (hardware, grid) = (&self.hardware, self.partition.shape());
        let (heads, spans) = (hardware.heads(grid), hardware.spans(grid));
        let layer_rows = self.products.iter().map(Product::width).fold(0, usize::saturating_add);
        // Both sides of the choice grow alike with the number of equal chunks.
        let chunks = [Chunk { id: 0, tokens: tokens.clone() }];
        let layout = StepLayout::choose(self.partition, cache, layer_rows, &chunks);
        let deal = Deal::of(layout, self.partition, &chunks);

        let own = deal.positions(self.partition, self.span(), tokens.clone()).len();
        let own_tokens = sequences as f64 * own as f64;
        let gather = |group: Group, width: f64, is_rounded: bool| {
            let each = if is_rounded { self.rounded_bytes() } else { ACTIVATION_BYTES };
            let bytes = own_tokens * width * each;
            let interleaved = if group.ranks > 1.0 && own_tokens > 1.0 { bytes } else { 0.0 };
            group.all_gather(bytes) + hardware.copy(interleaved)
        };
        let span_share = self.partition.span_share(self.span());
        let product = |product: &Product| {
            let (outputs, held) = (product.width() as f64, self.held_rows(product));
            let gather = |group, width| gather(group, width, product.feeds_product);
            let (share, gathered) = match (layout, product.by_heads) {
                (StepLayout::Rows, true) => (span_share, gather(spans, held)),
                (StepLayout::Rows, false) => (span_share, gather(hardware.world(), outputs)),
                (_, true) => (1.0, Cost::default()),
                (_, false) => (1.0, gather(heads, outputs)),
            };
            self.linear(product, share, own_tokens) + gathered
        };
        let row_wise = NORM_PASSES * hidden as f64 + ROTATION_PASSES * self.own_qkv();
        let layer = self.products.iter().map(product).sum::<Cost>()
            + hardware.kernel(0.0, own_tokens * row_wise * ACTIVATION_BYTES)
            + self.attention(deal, sequences as f64, own as f64, tokens)
            + gather(heads, self.attended, true);

        let embedding = heads.all_gather(own_tokens * hidden as f64 * ACTIVATION_BYTES) * 2.0;
        let output =
            Product { weight_bytes: self.work.output_bytes, ..Product::new(vocabulary, hidden) };
        let stages = self.partition.stages() as f64;
        // An all-gather makes one such transfer for each other rank.
        let residual = own_tokens * hidden as f64 * ACTIVATION_BYTES;
        let relay = match stages > 1.0 {
            true => hardware.world().all_gather(residual * stages) * (stages - 1.0).recip(),
            false => Cost::default(),
        };
        let has_logits = predicts && self.partition.is_last_stage(self.rank);
        layer * self.layers
            + relay
            + embedding
            + self.linear(&output, span_share, sequences as f64) * f64::from(has_logits)
            + hardware.world().all_gather(0.0) * STEP_MESSAGES
    }

    /// A product with a `share` of the rows that it holds.
    fn linear(&self, product: &Product, share: f64, tokens: f64) -> Cost {
        let efficiency = &self.hardware.machine.efficiency;
        let (multiplying, reading) = match self.work.weights {
            Weights::Bf16 => (efficiency.linear_bf16, efficiency.read_weights),
            Weights::Float(_) => (efficiency.linear_f32, efficiency.read_weights),
            Weights::Q8 => (efficiency.linear_q8, efficiency.read_q8_weights),
        };
        let (weights, bytes) =
            (self.held_weights(product) * share, self.held_bytes(product) * share);
        let flops = 2.0 * weights * tokens * product.active as f64;
        self.hardware.kernel(flops / multiplying, bytes * product.experts_read(tokens) / reading)
    }

    /// One layer's attention for `queries` of each sequence's new `tokens`.
    fn attention(&self, deal: Deal, sequences: f64, queries: f64, tokens: &Range<usize>) -> Cost {
        let (hardware, CacheShape { heads, dtype, .. }) = (&self.hardware, self.work.cache);
        let grid @ GridShape { spans, .. } = self.partition.shape();
        // In a ring its queries meet every span's keys in turn, and otherwise only its own.
        let share = if deal == Deal::All {
            self.partition.key_share(self.span())
        } else {
            1.0 / spans as f64
        };
        let call = Attend {
            algorithm: self.algorithm,
            heads,
            groups: sequences * heads.kv as f64 * self.head_share,
            queries,
            seen: f64::midpoint(tokens.start as f64 + 1.0, tokens.end as f64) * share,
            read: tokens.end as f64 * share,
            key_bytes: dtype.size() as f64,
            sum_bytes: ACTIVATION_BYTES,
            bf16_products: self.work.bf16_attention && tokens.len() > 1,
        };
        let (own_keys, ring) = (hardware.attend(call), hardware.spans(grid));
        let partial = sequences * queries * self.attended * self.head_share * ACTIVATION_BYTES;
        let nodes = self.partition.all_nodes().count() as f64;
        let joins = hardware.copy(partial) * (nodes - 1.0);
        let row = (heads.key_dim + heads.value_dim) as f64;
        let passing =
            || ring.ring(hardware, own_keys, call.groups * call.read * row * call.key_bytes);
        let new_keys = call.groups * tokens.len() as f64 * row * ACTIVATION_BYTES;
        joins
            + match deal {
                Deal::All => own_keys + ring.all_gather(partial * nodes),
                Deal::Tiles => passing(),
                Deal::Turns => passing() + ring.all_gather(new_keys),
            }
    }
}
