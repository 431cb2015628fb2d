//! Continuous batching: requests join and leave at every step.
//!
//! A request is cut into [tasks](task), one for each reply. A step is [planned](plan) against the
//! [record of the KV cache](cache), and then the model runs it as one batch.

mod cache;
mod plan;
mod statistics;
mod task;

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Instant;

use headspan_feed::{Input, Output};

use crate::speculation::Speculator;
use crate::{Error, Event, Intake, Model, Request, Speculation, TextFiles};
pub(crate) use cache::{Cache, common_prefix};
use plan::Chunk;
pub use statistics::Statistics;
pub(crate) use task::{Goal, Task};

/// Runs any number of requests on one model, a step at a time, through a shared prefix cache.
///
/// It has no thread of its own: the owner calls [`step`](Self::step). Other threads prepare their
/// requests with a clone of its [`Intake`].
///
/// ```
/// use headspan_generate::{Event, Model, Options, Scheduler};
///
/// fn answer<M: Model>(scheduler: &mut Scheduler<M>, question: &str) -> Result<(), M::Error> {
///     let request = scheduler.intake().replies(&[question.into()], &Options::default())?;
///     scheduler.submit(request)?;
///     while !scheduler.is_idle() {
///         for update in scheduler.step()? {
///             if let Event::Token { text, .. } = update.event? {
///                 print!("{text}");
///             }
///         }
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct Scheduler<M> {
    intake: Intake,
    cache: Cache<M>,
    speculator: Speculator<M>,
    most_running: usize,
    /// Oldest first.
    waiting: VecDeque<Task>,
    /// Oldest first, but for those admitted in the last step.
    running: Vec<Running>,
    /// The tasks that each request still has.
    unfinished: HashMap<RequestId, usize>,
    updates: Vec<Update>,
    /// Numbers both requests and tasks.
    arrivals: u64,
    totals: Statistics,
    /// Whether the model failed in a step, after which its cache is not to be trusted.
    is_spoilt: bool,
}

// Only stored errors and `llguidance`, which catches its own panics, keep these from being derived.
impl<M: UnwindSafe> UnwindSafe for Scheduler<M> {}
impl<M: RefUnwindSafe> RefUnwindSafe for Scheduler<M> {}

/// A task that has one of the model's sequences.
#[derive(Debug)]
struct Running {
    task: Task,
    sequence: usize,
}

/// Names a request that was submitted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

/// What a step did for one request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update {
    /// Which request.
    pub request: RequestId,
    /// An error ends this request, and no other.
    pub event: Result<Event, Error>,
    /// Whether the request has ended with this.
    pub is_last: bool,
}

/// What came of a [`Chunk`].
#[derive(Default)]
struct Outcome {
    events: Vec<Event>,
    error: Option<Error>,
    /// The drafted tokens that sampling also gave.
    accepted: usize,
    /// Whether the remaining outputs follow a token that is not the reply's.
    has_diverged: bool,
}

impl<M: Model> Scheduler<M> {
    /// Takes a model whose sequences are empty.
    pub fn new(model: M, files: TextFiles) -> Self {
        let (limits, cache) = (model.limits(), Cache::new(model));
        Self {
            intake: Intake::new(files, limits, cache.capabilities.embedding_width),
            speculator: Speculator::new(cache.capabilities.verifies_exactly),
            cache,
            most_running: limits.sequences.max(1),
            waiting: VecDeque::new(),
            running: Vec::new(),
            unfinished: HashMap::new(),
            updates: Vec::new(),
            arrivals: 0,
            totals: Statistics::default(),
            is_spoilt: false,
        }
    }

    /// Says whether to draft tokens by lookup in the context.
    #[must_use]
    pub fn with_speculation(mut self, speculation: Speculation) -> Self {
        self.speculator.speculation = speculation;
        self
    }

    /// Lets a smaller model with the same tokenizer draft tokens. Its sequences must be empty.
    #[must_use]
    pub fn with_draft_model(mut self, model: M) -> Self {
        self.cancel_all();
        self.speculator.set_model(model);
        self
    }

    /// What makes its requests.
    pub fn intake(&self) -> &Intake {
        &self.intake
    }

    /// The model.
    pub fn model(&self) -> &M {
        &self.cache.model
    }

    /// Queues a request. One for no prompts has no updates.
    ///
    /// # Errors
    /// If a prompt with its `max_tokens` could not fit in the cache even alone.
    pub fn submit(&mut self, request: Request) -> Result<RequestId, Error> {
        let (tokens, capacity) = (request.cache_tokens(), self.cache.capacity());
        if tokens > capacity {
            return Err(Error::CacheTooSmall { tokens, capacity });
        }
        self.arrivals += 1;
        let id = RequestId(self.arrivals);
        if !request.tasks.is_empty() {
            self.unfinished.insert(id, request.tasks.len());
        }
        for mut task in request.tasks {
            self.arrivals += 1;
            (task.request, task.arrival, task.queued) = (id, self.arrivals, Some(Instant::now()));
            let room = (capacity - task.tokens.len()).saturating_add(1);
            if let Some(writer) = task.writer_mut() {
                writer.max_tokens = writer.max_tokens.min(room);
            }
            if task.has_ended() { self.finish(task) } else { self.waiting.push_back(task) }
        }
        Ok(id)
    }

    /// Ends a request, which then has no more updates. What it computed stays in the prefix cache.
    pub fn cancel(&mut self, request: RequestId) {
        self.updates.retain(|update| update.request != request);
        self.drop_tasks(request);
    }

    /// Whether a step has nothing to do.
    pub fn is_idle(&self) -> bool {
        self.unfinished.is_empty() && self.updates.is_empty()
    }

    /// Runs the model once: a token or more for each running reply, and chunks of prompts.
    ///
    /// # Errors
    /// If the model fails, which ends every request.
    pub fn step(&mut self) -> Result<Vec<Update>, M::Error> {
        if let Err(error) = self.advance() {
            self.cancel_all();
            self.is_spoilt = true;
            return Err(error);
        }
        Ok(mem::take(&mut self.updates))
    }

    /// Cancels every request, empties the cache, and lends out the model, which must be left as
    /// empty.
    ///
    /// # Errors
    /// If the model fails.
    pub fn clear(&mut self) -> Result<&mut M, M::Error> {
        self.keep_only(&[])?;
        Ok(&mut self.cache.model)
    }

    /// Cancels every request, and forgets all that is not a beginning of `tokens`.
    pub(crate) fn keep_only(&mut self, tokens: &[u32]) -> Result<(), M::Error> {
        self.cancel_all();
        self.forget_all_but(if self.is_spoilt { &[] } else { tokens })
    }

    pub(crate) fn cancel_all(&mut self) {
        self.updates.clear();
        self.unfinished.clear();
        self.waiting.clear();
        while let Some(last) = self.running.len().checked_sub(1) {
            self.retire(last);
        }
    }

    fn forget_all_but(&mut self, tokens: &[u32]) -> Result<(), M::Error> {
        self.cache.keep_only(tokens)?;
        self.speculator.keep_only(tokens)?;
        self.is_spoilt = false;
        Ok(())
    }

    fn advance(&mut self) -> Result<(), M::Error> {
        if self.is_spoilt {
            self.forget_all_but(&[])?;
        }
        let start = Instant::now();
        let chunks = self.plan()?;
        let had_begun: Vec<_> = self.running.iter().map(|one| one.task.has_begun()).collect();
        let outcomes = self.run(&chunks)?;
        for (running, had_begun) in self.running.iter_mut().zip(had_begun) {
            running.task.spend(start.elapsed(), had_begun);
        }

        let mut failures = Vec::new();
        for (chunk, outcome) in chunks.iter().zip(outcomes) {
            let Running { task, sequence } = &mut self.running[chunk.running];
            self.cache.commit(*sequence);
            self.cache.truncate(*sequence, chunk.positions.end + outcome.accepted)?;
            self.totals.count(&outcome.events, chunk.draft.len(), outcome.accepted);
            if let Some(writer) = task.writer_mut() {
                writer.reply.drafted_tokens += chunk.draft.len();
                writer.reply.accepted_tokens += outcome.accepted;
            }
            let (request, events) = (task.request, outcome.events.into_iter().map(Ok));
            self.updates.extend(events.map(|event| Update { request, event, is_last: false }));
            failures.extend(outcome.error.map(|error| (request, error)));
        }
        for (request, error) in failures {
            if self.drop_tasks(request) {
                self.updates.push(Update { request, event: Err(error), is_last: true });
            }
        }
        while let Some(index) = self.running.iter().position(|one| one.task.has_ended()) {
            let task = self.retire(index);
            self.finish(task);
        }
        Ok(())
    }

    /// Runs the model on the chunks, and hands each output to its task as it comes.
    fn run(&mut self, chunks: &[Chunk]) -> Result<Vec<Outcome>, M::Error> {
        let input = |Chunk { running, positions, draft }: &Chunk| {
            let Running { task, sequence } = &self.running[*running];
            let tokens = [&task.tokens[positions.clone()], draft].concat();
            Input::new(*sequence, tokens, task.want(positions.end + draft.len()))
        };
        let inputs: Vec<_> = chunks.iter().map(input).collect();
        let mut outcomes: Vec<_> = chunks.iter().map(|_| Outcome::default()).collect();
        let mut take = |output: Output<'_>| {
            let (chunk, outcome) = (&chunks[output.input], &mut outcomes[output.input]);
            let task = &mut self.running[chunk.running].task;
            if outcome.has_diverged || outcome.error.is_some() || task.has_ended() {
                return;
            }
            // A drafted token is kept only if it is what sampling gives, so it changes no reply.
            match task.take(&output.values, &mut outcome.events) {
                Ok(None) => {}
                Ok(Some(id)) if chunk.draft.get(outcome.accepted) == Some(&id) => {
                    outcome.accepted += 1;
                }
                Ok(Some(_)) => outcome.has_diverged = true,
                Err(error) => outcome.error = Some(error),
            }
        };
        if !inputs.is_empty() {
            self.cache.model.run(&inputs, &mut take)?;
        }
        Ok(outcomes)
    }

    /// Takes a task off its sequence.
    fn retire(&mut self, index: usize) -> Task {
        let Running { mut task, sequence } = self.running.remove(index);
        self.cache.release(sequence);
        self.speculator.release(&mut task);
        task
    }

    fn finish(&mut self, task: Task) {
        let request = task.request;
        let left = self.unfinished.remove(&request).map_or(0, |tasks| tasks - 1);
        if left > 0 {
            self.unfinished.insert(request, left);
        }
        self.totals.finished += 1;
        let update = |event| Update { request, event: Ok(event), is_last: left == 0 };
        self.updates.extend(task.done().map(update));
    }

    /// Whether the request had any left.
    fn drop_tasks(&mut self, request: RequestId) -> bool {
        self.waiting.retain(|task| task.request != request);
        while let Some(index) = self.running.iter().position(|one| one.task.request == request) {
            self.retire(index);
        }
        self.unfinished.remove(&request).is_some()
    }
}
