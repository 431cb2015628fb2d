//! The caller's end: starting the ranks, loading a model on them, and giving them commands.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};

use headspan_generate::hub::Progress;
use headspan_generate::{Candidate, Feed, Limits, Model, TextFiles, Wanted};

use super::budget::CacheBudget;
use super::protocol::{Answer, Command, Order, Readout};
use super::service::{Line, Service};
use super::{Engine, EngineOptions, Error, ModelSource, Result, Setup};
use crate::launch::Ranks;

/// Ranks that have started and wait for a model, for as long as it takes.
///
/// [`Engine::load`] is [`start`](Self::start) and then [`load`](Self::load). Between the two, a
/// program can learn whether it is the one to read input. Dropping this ends the ranks.
#[derive(Debug)]
pub struct Job {
    options: EngineOptions,
    holds_root: bool,
    /// `None` once the ranks have ended.
    running: Option<Running>,
}

#[derive(Debug)]
struct Running {
    orders: Sender<Order>,
    answers: Receiver<Answer>,
    /// The inner error is one on which all ranks have agreed to stop.
    ranks: Ranks<Result<()>, Error>,
}

impl Job {
    /// Starts the ranks of this process.
    pub fn start(options: &EngineOptions) -> Result<Self> {
        options.check()?;
        let (orders, their_orders) = channel();
        // Rank 0 may compute one slice of logits ahead of its reader, and no more.
        let (their_answers, answers) = sync_channel(1);
        let service = Service::new(options, Line { orders: their_orders, answers: their_answers });
        let ranks = Ranks::start(&options.launch, move |rank| service.run(rank))?;
        let (options, holds_root) = (options.clone(), ranks.holds_root());
        Ok(Self { options, holds_root, running: Some(Running { orders, answers, ranks }) })
    }

    /// Whether rank 0 is in this process, which is always so but under `mpirun` or `srun`.
    pub fn holds_root(&self) -> bool {
        self.holds_root
    }

    /// Finds or downloads a model, and loads it on every rank.
    ///
    /// The process of rank 0 gets the engine, or the error of whichever rank failed. Every other
    /// process serves that engine until it is dropped, and then gets `None`.
    pub fn load(
        mut self,
        source: &ModelSource,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Option<Engine>> {
        let opened = source.open(progress).map(|(mut checkpoint, folder)| {
            if let Some(scaling) = self.options.rope_scaling {
                checkpoint.scale_rope(scaling);
            }
            (Arc::new(checkpoint), folder)
        });
        if !self.holds_root {
            let checkpoint = opened.map(|(checkpoint, _)| checkpoint);
            self.send(Order::Load(checkpoint.map_err(Box::new)));
            return self.end().map(|()| None);
        }
        let (checkpoint, folder) = opened?;
        self.send(Order::Load(Ok(checkpoint)));
        // The tokenizer is read while the ranks read the weights.
        let files = folder.map(TextFiles::read).transpose();
        let Answer::Loaded(loaded) = self.receive()? else { return Err(Error::Ended) };
        let (setup, budget) = *loaded;
        let model = RankedModel { job: self, setup, budget, lengths: Vec::new() };
        Ok(Some(Engine::new(model, files?.unwrap_or_default())))
    }

    /// If the ranks have ended, the next [`receive`](Self::receive) says why.
    fn send(&self, order: Order) {
        if let Some(running) = &self.running {
            drop(running.orders.send(order));
        }
    }

    fn receive(&mut self) -> Result<Answer> {
        match self.running.as_ref().and_then(|running| running.answers.recv().ok()) {
            Some(answer) => Ok(answer),
            None => self.end().and(Err(Error::Ended)),
        }
    }

    /// Closes the line, which tells rank 0 to stop the others, and waits for this process's ranks.
    fn end(&mut self) -> Result<()> {
        let Some(Running { orders, answers, ranks }) = self.running.take() else { return Ok(()) };
        drop((orders, answers));
        ranks.join()?.unwrap_or(Ok(()))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::debug!("the ranks ended with: {error}");
        }
    }
}

/// A model on its ranks, as the [`Model`] that an [`Engine`] generates with.
#[derive(Debug)]
pub(super) struct RankedModel {
    job: Job,
    pub(super) setup: Setup,
    pub(super) budget: CacheBudget,
    /// The tokens in each sequence that has been used.
    lengths: Vec<usize>,
}

impl RankedModel {
    pub(super) fn ask(&mut self, command: Command) -> Result<Answer> {
        self.job.send(Order::Run(command));
        self.job.receive()
    }

    /// Appends tokens to distinct sequences, unless their cache would not fit.
    fn append(&mut self, feeds: &[Feed<'_>], readout: Readout) -> Result<Answer> {
        let mut lengths = self.lengths.clone();
        for feed in feeds {
            lengths.resize(lengths.len().max(feed.sequence + 1), 0);
            lengths[feed.sequence] += feed.tokens.len();
        }
        self.budget.check(lengths.iter().copied())?;
        self.lengths = lengths;
        let feeds = feeds.iter().map(|feed| (feed.sequence, feed.tokens.to_vec())).collect();
        self.ask(Command::Feed(feeds, readout))
    }

    /// Appends tokens to the first sequence, and hands `rows` their logits a slice at a time.
    pub(super) fn score<E: From<Error>>(
        &mut self,
        tokens: &[u32],
        rows: &mut impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut answer = self.append(&[Feed { sequence: 0, tokens }], Readout::Every)?;
        // The ranks finish the command even if its reader has failed.
        let mut outcome = Ok(());
        while let Answer::Rows(slice) = answer {
            outcome = outcome.and_then(|()| rows(&slice));
            answer = self.job.receive()?;
        }
        outcome
    }

    pub(super) fn end(&mut self) -> Result<()> {
        self.job.end()
    }
}

impl Model for RankedModel {
    type Error = Error;

    fn limits(&self) -> Limits {
        self.setup.limits
    }

    fn feed(&mut self, feeds: &[Feed<'_>], wanted: Wanted) -> Result<Vec<Vec<Candidate>>> {
        let Wanted { below, top, .. } = wanted;
        match self.append(feeds, Readout::Next { below, top })? {
            Answer::Candidates(candidates) => Ok(candidates),
            _ => Err(Error::Ended),
        }
    }

    fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        if let Some(held) = self.lengths.get_mut(sequence) {
            *held = len.min(*held);
        }
        self.ask(Command::Truncate { sequence, len }).map(drop)
    }
}
