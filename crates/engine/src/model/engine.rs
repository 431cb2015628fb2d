//! The handle that a program holds.

use std::iter;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use headspan_generate::{
    Embedding, Error as TextError, Feed, Generator, Input, Limits, Message, Model, Options, Prompt,
    Scheduler, TextFiles, Values, Want, Wanted,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::protocol::{Answer, Command};
use super::{
    EngineOptions, Error, Generation, Job, ModelSource, RankedModel, Result, Setup, SharedEngine,
};

/// A loaded model that owns its ranks. It may move between threads, and dropping it ends them.
///
/// A wrong prompt or option, or one too long for memory, leaves it usable. After a rank has failed,
/// every call fails.
#[derive(Debug)]
pub struct Engine {
    generator: Generator<RankedModel>,
}

/// What [`Engine::time`] measured.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// From the prompts to the first token of each.
    pub prefill: Duration,
    /// All the decoding steps after that.
    pub decode: Duration,
}

impl Engine {
    /// Starts the ranks and loads a model: a folder, or a hub repository such as `Qwen/Qwen3-0.6B`.
    ///
    /// This gives `None` only under `mpirun` or `srun`, in the processes other than rank 0's, and
    /// only once they have finished serving its engine. [`Job`] also reports a download's progress.
    pub fn load(model: impl Into<ModelSource>, options: &EngineOptions) -> Result<Option<Self>> {
        Job::start(options)?.load(&model.into(), &mut |_| ())
    }

    pub(super) fn new(scheduler: Scheduler<RankedModel>) -> Self {
        Self { generator: scheduler.into() }
    }

    /// Gives the scheduler a thread of its own, so that many threads can submit requests. A request
    /// is refused while `max_queue` replies, and at least one, are waiting to start.
    pub fn share(self, max_queue: usize) -> Result<SharedEngine> {
        SharedEngine::new(self.generator.into_scheduler(), max_queue)
    }

    /// How the model runs, with every automatic choice made.
    pub fn setup(&self) -> &Setup {
        &self.generator.model().setup
    }

    /// The vocabulary, the context and the number of sequences.
    pub fn limits(&self) -> Limits {
        self.setup().limits
    }

    /// The tokenizer and the chat template.
    pub fn files(&self) -> &TextFiles {
        self.generator.files()
    }

    /// A prompt as the model will see it.
    ///
    /// # Errors
    /// If [`generate`](Self::generate) would refuse it, as when it is too long for the context or
    /// the cache.
    pub fn tokenize(&self, prompt: &Prompt, options: &Options) -> Result<Vec<u32>> {
        let tokens = self.generator.intake().tokenize(prompt, options)?;
        self.generator.model().budget.check_request(tokens.len()).map(|()| tokens)
    }

    /// Starts replies to a batch of prompts.
    pub fn generate(&mut self, prompts: &[Prompt], options: &Options) -> Result<Generation<'_>> {
        let budget = self.generator.model().budget.clone();
        Ok(Generation { events: self.generator.generate(prompts, options)?, budget })
    }

    /// Starts the next reply of a conversation, reusing the cache of the last one.
    pub fn converse(&mut self, messages: &[Message], options: &Options) -> Result<Generation<'_>> {
        let budget = self.generator.model().budget.clone();
        Ok(Generation { events: self.generator.converse(messages, options)?, budget })
    }

    /// The embedding of each input, cut to `dimensions`. Give text as [`Prompt::Raw`].
    pub fn embed(
        &mut self,
        inputs: &[Prompt],
        dimensions: Option<usize>,
    ) -> Result<Vec<Embedding>> {
        let embeddings = self.generator.embed(inputs, dimensions);
        embeddings.map_err(|error| self.generator.model().budget.explain(error))
    }

    /// Hands `rows` the logits after each token, in order and some whole rows at a time. The model
    /// is fed `chunk` tokens at a time, or else all at once.
    pub fn logits<E: From<Error>>(
        &mut self,
        tokens: &[u32],
        chunk: Option<NonZeroUsize>,
        mut rows: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.limits().check(tokens).map_err(Error::from)?;
        self.generator.model().budget.check([tokens.len()])?;
        let model = self.generator.clear()?;
        let mut chunks = tokens.chunks(chunk.map_or(usize::MAX, NonZeroUsize::get));
        let outcome = chunks.try_for_each(|chunk| {
            // The ranks finish the step even if its reader has failed.
            let mut read = Ok(());
            let every_token = Input::new(0, chunk, Want::Logits { last: chunk.len() });
            model.run(&[every_token], &mut |output| {
                if let (Ok(()), Values::Logits(row)) = (&read, &output.values) {
                    read = rows(row);
                }
            })?;
            read
        });
        outcome.and(model.truncate(0, 0).map_err(E::from))
    }

    /// Times `batch` seeded random prompts of `prompt` tokens, and then `decode` greedy steps.
    #[doc(hidden)]
    pub fn time(&mut self, batch: usize, prompt: usize, decode: usize) -> Result<Timing> {
        let Limits { vocabulary, context, sequences } = self.limits();
        let tokens = prompt.saturating_add(decode);
        if tokens > context {
            return Err(TextError::TooLong { tokens, context }.into());
        }
        Error::check_range("the length of a prompt", prompt, context)?;
        Error::check_range("the batch size", batch, sequences)?;
        self.generator.model().budget.check(iter::repeat_n(tokens, batch))?;
        let mut rng = SmallRng::seed_from_u64(0);
        let mut draw = |_| rng.random_range(0..vocabulary as u32);
        let mut inputs: Vec<Vec<_>> =
            (0..batch).map(|_| (0..prompt).map(&mut draw).collect()).collect();

        let model = self.generator.clear()?;
        let mut step = |_| {
            let start = Instant::now();
            let feeds =
                inputs.iter().enumerate().map(|(sequence, tokens)| Feed { sequence, tokens });
            let greedy = Wanted::new(vocabulary, Some(1));
            let best = model.feed(&feeds.collect::<Vec<_>>(), greedy)?;
            inputs = best.iter().map(|best| best.iter().map(|best| best.id).collect()).collect();
            Ok(start.elapsed())
        };
        let timing =
            Timing { prefill: step(0)?, decode: (0..decode).map(step).sum::<Result<_>>()? };
        (0..batch).try_for_each(|sequence| model.truncate(sequence, 0))?;
        Ok(timing)
    }

    /// The most memory that any one process of the job has had resident, in bytes. This empties the
    /// cache of a conversation.
    #[doc(hidden)]
    pub fn peak_memory(&mut self) -> Result<u64> {
        match self.generator.clear()?.ask(Command::PeakMemory)? {
            Answer::PeakMemory(bytes) => Ok(bytes),
            _ => Err(Error::Ended),
        }
    }

    /// Leaves all that came before, such as a warm-up, out of the [profile](crate::profile). This
    /// empties the cache of a conversation.
    pub fn restart_profile(&mut self) -> Result<()> {
        self.generator.clear()?.ask(Command::RestartProfile).map(drop)
    }

    /// Ends the ranks as dropping does, and also reports one that does not end well.
    pub fn close(mut self) -> Result<()> {
        self.generator.clear()?.end()
    }
}
