//! An engine that many threads use at once. Its scheduler runs on a thread of its own (`worker`).

mod worker;

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use headspan_generate::{
    Event, Intake, Limits, Options, Prompt, Request, Scheduler, Statistics, TextFiles,
};

use super::budget::CacheBudget;
use super::{Error, RankedModel, Result, Setup};
use worker::{Order, Sink, Worker};

/// The most replies or embeddings in one request, which is OpenAI's limit for embeddings.
const MOST_RESULTS: usize = 2048;

/// A loaded model that serves any number of threads, from [`Engine::share`](super::Engine::share).
/// Dropping the last clone ends its ranks.
///
/// ```no_run
/// use headspan_engine::text::{Event, Options};
/// use headspan_engine::{Engine, EngineOptions};
///
/// let Some(engine) = Engine::load("Qwen/Qwen3-0.6B", &EngineOptions::default())? else {
///     return Ok(());
/// };
/// let engine = engine.share(100)?;
/// let (sender, events) = std::sync::mpsc::channel();
/// let sink = move |event| drop(sender.send(event));
/// let _ticket = engine.submit(&["Name a river.".into()], &Options::default(), sink)?;
/// for event in events {
///     if let Event::Token { text, .. } = event? {
///         print!("{text}");
///     }
/// }
/// # Ok::<(), headspan_engine::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct SharedEngine(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    intake: Intake,
    setup: Setup,
    budget: Arc<CacheBudget>,
    max_queue: usize,
    orders: Sender<Order>,
    board: Arc<Board>,
    /// Until it is joined.
    worker: Mutex<Option<JoinHandle<Result<()>>>>,
}

/// What callers can read and change without waiting for a step.
#[derive(Debug, Default)]
struct Board(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// As of the worker's last step.
    statistics: Statistics,
    /// The replies that are on their way to the worker.
    in_transit: usize,
    tickets: u64,
    has_ended: bool,
}

impl Board {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A request's claim on the engine. Dropping it cancels the request, before the next step.
#[derive(Debug)]
#[must_use = "dropping a ticket cancels its request"]
pub struct Ticket {
    number: u64,
    orders: Sender<Order>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // A worker that has gone has nothing to cancel.
        drop(self.orders.send(Order::Cancel { ticket: self.number }));
    }
}

impl SharedEngine {
    pub(super) fn new(scheduler: Scheduler<RankedModel>, max_queue: usize) -> Result<Self> {
        let RankedModel { setup, budget, .. } = scheduler.model();
        let (intake, setup, budget) = (scheduler.intake().clone(), setup.clone(), budget.clone());
        let state = State { statistics: scheduler.statistics(), ..State::default() };
        let (board, (orders, their_orders)) = (Arc::new(Board(state.into())), channel());
        let worker = Worker::new(scheduler, their_orders, board.clone());
        let worker = thread::Builder::new().name("scheduler".into()).spawn(|| worker.run());
        let worker = worker.map_err(|error| Error::Failed { reason: error.to_string() })?;
        let (worker, max_queue) = (Mutex::new(Some(worker)), max_queue.max(1));
        Ok(Self(Arc::new(Inner { intake, setup, budget, max_queue, orders, board, worker })))
    }

    /// How the model runs, with every automatic choice made.
    pub fn setup(&self) -> &Setup {
        &self.0.setup
    }

    /// The vocabulary, the context and the number of sequences.
    pub fn limits(&self) -> Limits {
        self.0.setup.limits
    }

    /// The tokenizer and the chat template.
    pub fn files(&self) -> &TextFiles {
        self.0.intake.files()
    }

    /// See [`Engine::tokenize`](super::Engine::tokenize).
    pub fn tokenize(&self, prompt: &Prompt, options: &Options) -> Result<Vec<u32>> {
        let tokens = self.0.intake.tokenize(prompt, options)?;
        self.0.budget.check_request(tokens.len()).map(|()| tokens)
    }

    /// Tokenizes prompts and compiles any format on the calling thread, and queues their replies.
    ///
    /// `sink` runs on the scheduler's thread, so it must not block. It gets every event, or an error
    /// that ends the request, and is dropped after the last.
    ///
    /// # Errors
    /// If a prompt or an option is wrong, a prompt with its `max_tokens` can never fit in the cache,
    /// the request has more than 2,048 replies, the queue is full, or the engine has ended.
    pub fn submit(
        &self,
        prompts: &[Prompt],
        options: &Options,
        sink: impl FnMut(Result<Event>) + Send + 'static,
    ) -> Result<Ticket> {
        let replies = prompts.len().saturating_mul(options.choices.unwrap_or(1).max(1));
        Error::check_range("the number of replies in a request", replies, MOST_RESULTS)?;
        self.enqueue(self.0.intake.replies(prompts, options)?, Box::new(sink))
    }

    /// Like [`submit`](Self::submit), for one [`Event::Embedding`] of each input, cut to `dimensions`.
    pub fn submit_embeddings(
        &self,
        inputs: &[Prompt],
        dimensions: Option<usize>,
        sink: impl FnMut(Result<Event>) + Send + 'static,
    ) -> Result<Ticket> {
        Error::check_range("the number of inputs in a request", inputs.len(), MOST_RESULTS)?;
        self.enqueue(self.0.intake.embeddings(inputs, dimensions)?, Box::new(sink))
    }

    /// The load and the totals. This never waits for a step.
    pub fn statistics(&self) -> Statistics {
        let state = self.0.board.lock();
        let mut statistics = state.statistics;
        statistics.waiting += state.in_transit;
        statistics
    }

    /// False once it is closed or a rank has failed, which an idle engine notices too.
    pub fn is_running(&self) -> bool {
        !self.0.board.lock().has_ended
    }

    /// Ends every request with [`Error::Ended`], and then the ranks.
    ///
    /// # Errors
    /// The first call gives the error of a rank that has failed or does not end well.
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    fn enqueue(&self, request: Request, sink: Sink) -> Result<Ticket> {
        let Inner { budget, board, orders, max_queue, .. } = &*self.0;
        budget.check_request(request.cache_tokens())?;
        // The lock is held until the order is sent, so that a worker that ends will find it.
        let mut state = board.lock();
        if state.has_ended {
            return Err(Error::Ended);
        } else if state.statistics.waiting + state.in_transit >= *max_queue {
            return Err(Error::QueueFull { limit: *max_queue });
        }
        state.in_transit += request.results();
        state.tickets += 1;
        let ticket = state.tickets;
        orders.send(Order::Submit { ticket, request, sink }).map_err(|_| Error::Ended)?;
        Ok(Ticket { number: ticket, orders: orders.clone() })
    }
}

impl Inner {
    fn close(&self) -> Result<()> {
        drop(self.orders.send(Order::Close));
        let worker = self.worker.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A sink may close the engine, and its thread cannot wait for itself.
        let worker = worker.filter(|worker| worker.thread().id() != thread::current().id());
        let panicked = |_| Err(Error::Failed { reason: "the scheduler's thread panicked".into() });
        worker.map_or(Ok(()), |worker| worker.join().unwrap_or_else(panicked))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::debug!("the engine ended with: {error}");
        }
    }
}
