use std::collections::HashMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use headspan_attention::{Attention, CacheShape, Heads};
use headspan_comm::Comm;
use headspan_ops::Ops;
use headspan_parallel::{Chunk, Grid, Step, Strategy, Work};
use headspan_tensor::{DType, Device, Slice};

use crate::forward::{Tensors, forward};
use crate::readout::{Reader, Round};
use crate::schedule::Schedule;
use crate::weights::Weights;
use crate::{Checkpoint, Config, Error, Prediction, Readout, Result, SharedWeights};

/// How to run a model.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelOptions {
    /// The type of the KV cache: f16 by default, f32, bf16, or i8.
    pub kv_cache: DType,
    /// The most tokens in a sequence; by default the model's own limit.
    pub context: Option<usize>,
    /// The most tokens in one step. Longer feeds are cut into chunks of this many.
    pub step_tokens: Option<usize>,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self { kv_cache: DType::F16, context: None, step_tokens: None }
    }
}

/// New tokens for one sequence.
#[derive(Debug, Clone, Copy)]
pub struct Feed<'a> {
    /// Any number that names the sequence. Under `data` it also decides the rank, so count from 0.
    pub sequence: usize,
    /// What follows the tokens that the sequence already has.
    pub tokens: &'a [u32],
}

/// One rank of a model. Every rank makes the same calls, and predictions arrive on rank 0.
pub struct Model<D: Device, O: Ops<D>, A: Attention<D>, C> {
    config: Config,
    context: usize,
    step_tokens: usize,
    frequencies: Vec<f32>,
    weights: Arc<Weights<D, O>>,
    ops: O,
    step: Step<D, A, C>,
    reader: Reader<D>,
    lengths: HashMap<usize, usize>,
    schedule: Schedule,
    buffers: Buffers<D>,
}

/// What a step works in, kept so that decoding allocates nothing.
struct Buffers<D: Device> {
    sequences: Vec<usize>,
    chunks: Vec<Chunk>,
    host_tokens: Vec<u32>,
    host_angles: Vec<f32>,
    tokens: D::Buffer<u32>,
    angles: D::Buffer<f32>,
    /// The final hidden states come first.
    activations: D::Buffer<f32>,
}

impl Config {
    /// The KV cache of the whole model, in this type.
    pub fn cache_shape(&self, dtype: DType) -> CacheShape {
        CacheShape {
            layers: self.layers,
            heads: Heads::new(self.heads, self.kv_heads, self.head_dim),
            dtype,
        }
    }
}

impl<D: Device, O: Ops<D>, A: Attention<D>, C> fmt::Debug for Model<D, O, A, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.config).field(&self.step).finish()
    }
}

impl<D: Device, O: Ops<D>, A: Attention<D>, C: Comm<D>> Model<D, O, A, C> {
    /// Reads this rank's share of the weights, or takes it from `shared`. No rank waits for another.
    pub fn load(
        checkpoint: &Checkpoint,
        grid: Grid<C>,
        mut ops: O,
        attention: A,
        options: &ModelOptions,
        shared: &SharedWeights<D, O>,
    ) -> Result<Self> {
        Work::Model.check(grid.partition().strategy())?;
        let (config, device) = (checkpoint.config().clone(), ops.device().clone());
        let weights = shared.load(checkpoint, grid.partition(), grid.rank(), &mut ops)?;
        let layer_rows = (config.heads + 2 * config.kv_heads) * config.head_dim
            + 2 * config.hidden
            + config.intermediate;
        Ok(Self {
            context: options.context.unwrap_or(config.context),
            step_tokens: options.step_tokens.unwrap_or(grid.partition().step_tokens()).max(1),
            frequencies: config.rope.frequencies(config.head_dim),
            step: Step::new(grid, attention, config.cache_shape(options.kv_cache), layer_rows)?,
            reader: Reader::new(&device, &config)?,
            lengths: HashMap::new(),
            schedule: Schedule::default(),
            buffers: Buffers {
                sequences: Vec::new(),
                chunks: Vec::new(),
                host_tokens: Vec::new(),
                host_angles: Vec::new(),
                tokens: device.zeros(0)?,
                angles: device.zeros(0)?,
                activations: device.zeros(0)?,
            },
            config,
            weights,
            ops,
        })
    }

    /// The model's shape.
    pub const fn config(&self) -> &Config {
        &self.config
    }

    /// The most tokens in a sequence.
    pub const fn context(&self) -> usize {
        self.context
    }

    /// This rank's place.
    pub const fn grid(&self) -> &Grid<C> {
        self.step.grid()
    }

    /// This rank's part of the KV cache.
    pub const fn cache(&self) -> &A::Cache {
        self.step.cache()
    }

    /// The tokens that a sequence has.
    pub fn len(&self, sequence: usize) -> usize {
        self.lengths.get(&sequence).copied().unwrap_or(0)
    }

    /// Forgets all but the first `len` tokens of a sequence. At 0 its memory is freed.
    pub fn truncate(&mut self, sequence: usize, len: usize) {
        let len = len.min(self.len(sequence));
        self.step.truncate(sequence, len);
        match len {
            0 => self.lengths.remove(&sequence),
            _ => self.lengths.insert(sequence, len),
        };
    }

    /// Runs the feeds as one batch. On rank 0, `deliver` gets each prediction with its feed's
    /// index and its token's index in that feed: in order within a feed, but not between feeds.
    pub fn feed(
        &mut self,
        feeds: &[Feed],
        readout: Readout,
        mut deliver: impl FnMut(usize, usize, Prediction),
    ) -> Result<()> {
        self.check(feeds)?;
        self.schedule.plan(self.step.grid().partition(), feeds, self.step_tokens);
        for index in 0..self.schedule.rounds() {
            let _span = tracing::debug_span!("step").entered();
            self.take_step(feeds, index)?;

            let (grid, weights) = (self.step.grid(), &*self.weights);
            let partition = grid.partition();
            let round =
                Round { config: &self.config, partition, schedule: &self.schedule, index, readout };
            let output = weights.output.as_ref().unwrap_or(&weights.embeddings);
            self.reader.read(
                &round,
                &self.step,
                (&mut self.ops, output),
                &self.buffers.activations,
                &mut deliver,
            )?;
            // A rank with short prompts would otherwise wait for the whole of a long one under a
            // single deadline.
            if partition.strategy() == Strategy::Data {
                grid.world().barrier()?;
            }
            grid.world().wait()?;
        }
        for feed in feeds {
            *self.lengths.entry(feed.sequence).or_default() += feed.tokens.len();
        }
        Ok(())
    }

    fn check(&mut self, feeds: &[Feed]) -> Result<()> {
        let (vocabulary, context) = (self.config.vocabulary, self.context);
        for &Feed { sequence, tokens: new } in feeds {
            let tokens = self.len(sequence) + new.len();
            if new.is_empty() {
                return Err(Error::EmptyFeed(sequence));
            } else if tokens > context {
                return Err(Error::TooLong { tokens, context });
            } else if let Some(&token) = new.iter().find(|&&token| token as usize >= vocabulary) {
                return Err(Error::Token { token, vocabulary });
            }
        }
        let sequences = &mut self.buffers.sequences;
        sequences.clear();
        sequences.extend(feeds.iter().map(|feed| feed.sequence));
        sequences.sort_unstable();
        sequences
            .windows(2)
            .find(|pair| pair[0] == pair[1])
            .map_or(Ok(()), |pair| Err(Error::RepeatedFeed(pair[0])))
    }

    /// Takes this rank's team through its step of a round, if it has one.
    fn take_step(&mut self, feeds: &[Feed], round: usize) -> Result<()> {
        let Self { config, weights, ops, step, buffers, lengths, .. } = self;
        let pieces = self.schedule.step(round, step.grid().partition().team(step.grid().rank()));
        if pieces.is_empty() {
            return Ok(());
        }
        buffers.chunks.clear();
        buffers.chunks.extend(pieces.iter().map(|piece| {
            let id = feeds[piece.feed].sequence;
            let past = lengths.get(&id).copied().unwrap_or(0);
            Chunk { id, tokens: past + piece.tokens.start..past + piece.tokens.end }
        }));
        let replayable = step.begin(&buffers.chunks)?;

        buffers.host_tokens.clear();
        buffers.host_angles.clear();
        let gain = config.rope.attention_factor();
        for ((piece, chunk), own) in pieces.iter().zip(&buffers.chunks).zip(step.token_positions())
        {
            for offset in own.runs().flat_map(|(_, run)| run) {
                buffers.host_tokens.push(feeds[piece.feed].tokens[piece.tokens.start + offset]);
                // The product is rounded to f32, as it was when the model was trained.
                let angles = self
                    .frequencies
                    .iter()
                    .map(|frequency| (chunk.tokens.start + offset) as f32 * frequency);
                buffers.host_angles.extend(angles.clone().map(|angle| gain * angle.cos()));
                buffers.host_angles.extend(angles.map(|angle| gain * angle.sin()));
            }
        }

        let (device, count, heads) = (ops.device().clone(), step.tokens(), step.heads());
        let tokens = device.scratch::<u32>(&mut buffers.tokens, count)?;
        let angles = device.scratch::<f32>(&mut buffers.angles, buffers.host_angles.len())?;
        device.upload::<u32>(&buffers.host_tokens, tokens)?;
        device.upload::<f32>(&buffers.host_angles, angles)?;

        let (hidden, dim) = (config.hidden, config.head_dim);
        let widths = [
            hidden,
            hidden,
            hidden,
            (heads.query + 2 * heads.kv) * dim,
            config.heads * dim,
            config.intermediate,
        ];
        let len = count * widths.iter().sum::<usize>();
        // The buffers move only when they grow, so their size stands for their addresses.
        let replay = replayable.filter(|_| count == pieces.len()).map(|key| {
            let mut hasher = DefaultHasher::new();
            (key, count, buffers.activations.len().max(len)).hash(&mut hasher);
            hasher.finish()
        });
        let mut rest = Some(device.scratch::<f32>(&mut buffers.activations, len)?);
        let [normed, residual, update, qkv, attended, gated] = widths.map(|width| {
            let (part, others) =
                rest.take().expect("each part puts the rest back").split_at_mut(count * width);
            rest = Some(others);
            part
        });
        let activations =
            Tensors::<D> { tokens, angles, residual, update, normed, qkv, attended, gated };
        device.step(replay, || forward::<D, O, A, C>(config, weights, ops, step, activations))
    }
}
