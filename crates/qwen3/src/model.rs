use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use headspan_attention::{Attention, CacheShape, Heads};
use headspan_comm::{Comm, Op};
use headspan_feed::{Input, Output, Want};
use headspan_ops::Ops;
use headspan_parallel::{Chunk, Grid, Step, Strategy, Work};
use headspan_tensor::{DType, Device};

use crate::buffers::Buffers;
use crate::forward::forward;
use crate::mixture::Mixture;
use crate::readout::{Finished, Reader, Round};
use crate::schedule::Schedule;
use crate::weights::Weights;
use crate::{Checkpoint, Config, Error, Multipliers, Result, SharedWeights};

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

/// One rank of a model. Every rank makes the same calls, and outputs arrive on rank 0.
pub struct Model<D: Device, O: Ops<D>, A: Attention<D>, C> {
    config: Config,
    context: usize,
    step_tokens: usize,
    weights: Arc<Weights<D, O>>,
    ops: O,
    step: Step<D, A, C>,
    mixture: Option<Mixture<D>>,
    reader: Reader<D>,
    lengths: HashMap<usize, usize>,
    /// The sequences of the current batch.
    named: HashSet<usize>,
    schedule: Schedule,
    chunks: Vec<Chunk>,
    buffers: Buffers<D>,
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
        let layer_rows = config.products().iter().map(|product| product.width()).sum();
        let mut step =
            Step::new(grid, attention, config.cache_shape(options.kv_cache), layer_rows)?;
        if let Some(scale) = config.multipliers.attention {
            step = step.with_scale(scale.into());
        }
        let (partition, rank) = (step.grid().partition(), step.grid().rank());
        Ok(Self {
            context: options.context.unwrap_or(config.context),
            step_tokens: options.step_tokens.unwrap_or(partition.step_tokens()).max(1),
            buffers: Buffers::new(&device, checkpoint, partition, rank)?,
            step,
            mixture: config.experts.as_ref().map(|each| Mixture::new(&device, each)).transpose()?,
            reader: Reader::new(&device, &config)?,
            lengths: HashMap::new(),
            named: HashSet::new(),
            schedule: Schedule::default(),
            chunks: Vec::new(),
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

    /// This rank's part of the KV cache, or the first of its [parts](Self::caches).
    pub const fn cache(&self) -> &A::Cache {
        self.step.cache()
    }

    /// All its parts. It has several only if spans hold the keys, and not in equal powers of two.
    pub const fn caches(&self) -> &[A::Cache] {
        self.step.caches()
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

    /// Replaces sequence `to` by the first `len` tokens of `from`, which then share their cache.
    ///
    /// Returns how many tokens `to` has. That is none, and the caller feeds them, if the kernel
    /// cannot share a cache or if `data` puts the two on different ranks.
    pub fn fork(&mut self, from: usize, to: usize, len: usize) -> Result<usize> {
        let (grid, len) = (self.step.grid(), len.min(self.len(from)));
        let [team, other] = [from, to].map(|id| grid.partition().team_of_sequence(id));
        let is_elsewhere = team != grid.partition().team(grid.rank());
        let is_done = team == other && (is_elsewhere || self.step.fork(from, to, len));

        let (device, world) = (self.ops.device(), self.step.grid().world());
        let mut all_done = device.buffer(&[u32::from(is_done)])?;
        world.all_reduce::<u32>(None, &mut all_done, Op::Min)?;
        world.wait()?;
        let shared = len * device.to_vec::<u32>(&all_done)?[0] as usize;
        self.lengths.insert(to, shared);
        self.truncate(to, shared);
        Ok(shared)
    }

    /// Runs `inputs` as one batch. On rank 0, `deliver` gets what they want back.
    ///
    /// # Errors
    ///
    /// After a [refusal](Error::is_refusal) the model is as it was. After any other error it cannot
    /// be used again.
    pub fn run(&mut self, inputs: &[Input], mut deliver: impl FnMut(Output)) -> Result<()> {
        self.check(inputs)?;
        self.schedule.plan(self.step.grid().partition(), inputs, self.step_tokens);
        let (partition, rank) = (self.grid().partition(), self.grid().rank());
        let (stage, last_stage) = (partition.stage(rank), partition.stages() - 1);
        // Each stage of a pipeline is one round behind the stage before it.
        for tick in 0..self.schedule.rounds() + last_stage {
            let _span = tracing::debug_span!("step").entered();
            if let Some(round) = tick.checked_sub(stage) {
                self.take_step(inputs, round)?;
            }
            if last_stage > 0 {
                let tokens_in =
                    |stage| tick.checked_sub(stage).map_or(0, |round| self.schedule.tokens(round));
                let sent = if stage < last_stage { tokens_in(stage) } else { 0 };
                let received = stage.checked_sub(1).map_or(0, tokens_in);
                self.buffers.relay(self.step.grid(), sent, received)?;
            }
            if let Some(round) = tick.checked_sub(last_stage) {
                self.read_out(inputs, round, &mut deliver)?;
            }

            // A rank with short prompts would otherwise wait for the whole of a long one under a
            // single deadline.
            let grid = self.step.grid();
            if grid.partition().strategy() == Strategy::Data {
                grid.world().barrier()?;
            }
            grid.world().wait()?;
        }
        for input in inputs {
            *self.lengths.entry(input.sequence).or_default() += input.tokens.len();
        }
        Ok(())
    }

    fn check(&mut self, inputs: &[Input]) -> Result<()> {
        let (vocabulary, context) = (self.config.vocabulary, self.context);
        self.named.clear();
        for Input { sequence, tokens: new, want, .. } in inputs {
            let tokens = self.len(*sequence) + new.len();
            let (wants_logits, chosen) = match want {
                Want::Nothing | Want::Hidden { .. } => (false, &[][..]),
                Want::Top { .. } | Want::Logits { .. } => (true, &[][..]),
                Want::Chosen { ids, .. } => (true, &ids[..]),
            };
            let unknown = new.iter().chain(chosen).find(|&&token| token as usize >= vocabulary);
            if new.is_empty() {
                return Err(Error::EmptyFeed(*sequence));
            } else if tokens > context {
                return Err(Error::TooLong { tokens, context });
            } else if let Some(&token) = unknown {
                return Err(Error::Token { token, vocabulary });
            } else if wants_logits && self.weights.head().is_none() {
                return Err(Error::NoOutputLayer);
            } else if !self.named.insert(*sequence) {
                return Err(Error::RepeatedFeed(*sequence));
            }
        }
        Ok(())
    }

    /// Takes this rank's team through its step of a round, if it has one.
    fn take_step(&mut self, inputs: &[Input], round: usize) -> Result<()> {
        let Self { config, weights, ops, step, mixture, chunks, buffers, lengths, .. } = self;
        let pieces = self.schedule.step(round, step.grid().partition().team(step.grid().rank()));
        if pieces.is_empty() {
            return Ok(());
        }
        chunks.clear();
        chunks.extend(pieces.iter().map(|piece| {
            let id = inputs[piece.input].sequence;
            let past = lengths.get(&id).copied().unwrap_or(0);
            Chunk { id, tokens: past + piece.tokens.start..past + piece.tokens.end }
        }));
        let plan_key = step.begin(chunks)?;
        buffers.fill(step.own_tokens().map(|(index, offset)| {
            let piece = &pieces[index];
            let token = inputs[piece.input].tokens[piece.tokens.start + offset];
            (token, chunks[index].tokens.start + offset)
        }));

        // Only steps of decoding come again, so only they are worth recording. Experts and
        // multipliers may need the host in mid-step, which cannot be recorded.
        let is_plain = mixture.is_none() && config.multipliers == Multipliers::default();
        let replay = plan_key.filter(|_| is_plain && step.tokens() == pieces.len()).map(|key| {
            BuildHasherDefault::<DefaultHasher>::new().hash_one((key, buffers.placement()))
        });
        let (device, tensors) = (ops.device().clone(), buffers.tensors()?);
        device.step(replay, || forward::<D, O, A, C>(config, weights, ops, step, mixture, tensors))
    }

    fn read_out(
        &mut self,
        inputs: &[Input],
        round: usize,
        deliver: &mut dyn FnMut(Output),
    ) -> Result<()> {
        let Self { config, weights, ops, step, reader, schedule, buffers, .. } = self;
        let partition = step.grid().partition();
        let round = Round { config, partition, inputs, pieces: schedule.round(round) };
        let finished = Finished { step, states: buffers.states(), head: weights.head() };
        reader.read(&round, ops, &finished, deliver)
    }
}
