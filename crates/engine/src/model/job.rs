//! The caller's end: starting the ranks, loading a model on them, and giving them commands.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};

use headspan_generate::TextFiles;
use headspan_generate::hub::Progress;

use super::protocol::{Answer, Order};
use super::service::{Line, Service};
use super::{Engine, EngineOptions, Error, ModelSource, RankedModel, Result};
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
    /// Each ends as [`Service::run`] says.
    ranks: Ranks<Option<Error>, Error>,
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
        let opened = source.open(progress).and_then(|(mut checkpoint, folder)| {
            if let Some(scaling) = self.options.rope_scaling {
                checkpoint.try_scale_rope(scaling)?;
            }
            Ok((Arc::new(checkpoint), folder))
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
        let model = RankedModel::new(self, setup, budget);
        Ok(Some(Engine::new(model, files?.unwrap_or_default())))
    }

    /// If the ranks have ended, the next [`receive`](Self::receive) says why.
    pub(super) fn send(&self, order: Order) {
        if let Some(running) = &self.running {
            drop(running.orders.send(order));
        }
    }

    pub(super) fn receive(&mut self) -> Result<Answer> {
        match self.running.as_ref().and_then(|running| running.answers.recv().ok()) {
            Some(answer) => Ok(answer),
            None => self.end().and(Err(Error::Ended)),
        }
    }

    /// Closes the line, which tells rank 0 to stop the others, and waits for this process's ranks.
    pub(super) fn end(&mut self) -> Result<()> {
        let Some(Running { orders, answers, ranks }) = self.running.take() else { return Ok(()) };
        drop((orders, answers));
        ranks.join()?.flatten().map_or(Ok(()), Err)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::debug!("the ranks ended with: {error}");
        }
    }
}
