//! The caller's end: starting the ranks, loading a model on them, and giving them commands.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel, sync_channel};

use headspan_generate::hub::Progress;
use headspan_generate::{Scheduler, TextFiles};
use headspan_qwen3::Checkpoint;

use super::protocol::{Answer, Order};
use super::service::{Line, Service};
use super::{Engine, EngineOptions, Error, ModelSource, RankedModel, Result};
use crate::launch::{Launcher, Ranks};

/// A draft model's part of the memory for caches. Where that runs out, it only stops drafting.
const DRAFT_CACHE_PART: f64 = 0.25;

/// A checkpoint, and where its tokenizer is.
type Opened = (Arc<Checkpoint>, Option<PathBuf>);

/// Ranks that have started and wait for a model, for as long as it takes.
///
/// [`Engine::load`] is [`start`](Self::start) and then [`load`](Self::load). Between the two, a
/// program can learn whether it is the one to read input. Dropping this ends the ranks.
#[derive(Debug)]
pub struct Job {
    pub(super) options: EngineOptions,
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
        let opened = self.open(source, progress);
        if !self.holds_root {
            let checkpoint = opened.map(|(checkpoint, _)| checkpoint);
            self.send(Order::Load(checkpoint.map_err(Box::new)));
            return self.end().map(|()| None);
        }
        let (opened, speculation) = (opened?, self.options.speculation);
        // The draft model goes first, so that its weights count against the memory for the cache.
        let draft = self.options.draft_model.as_ref().map(|source| {
            let job = Self::start(&self.options.for_draft_model())?;
            let opened = job.open(source, progress)?;
            job.load_opened(opened, DRAFT_CACHE_PART)
        });
        let draft = draft.transpose()?;
        let cache_part = if draft.is_some() { 1.0 - DRAFT_CACHE_PART } else { 1.0 };
        let (model, files) = self.load_opened(opened, cache_part)?;
        let mut scheduler = Scheduler::new(model, files).with_speculation(speculation);
        if let Some((draft, draft_files)) = draft {
            check_same_tokens(scheduler.intake().files(), &draft_files)?;
            scheduler = scheduler.with_draft_model(draft);
        }
        Ok(Some(Engine::new(scheduler)))
    }

    fn open(&self, source: &ModelSource, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Opened> {
        let (mut checkpoint, text_files) = source.open(progress)?;
        if let Some(scaling) = self.options.rope_scaling {
            checkpoint.try_scale_rope(scaling)?;
        }
        Ok((Arc::new(checkpoint), text_files))
    }

    /// Loads a model whose cache may have this part of the memory for caches.
    fn load_opened(mut self, opened: Opened, cache_part: f64) -> Result<(RankedModel, TextFiles)> {
        let (checkpoint, text_files) = opened;
        self.send(Order::Load(Ok(checkpoint)));
        // The tokenizer is read while the ranks read the weights, unless they may first time
        // themselves: rank 0 would then seem slower than it is.
        let read = || text_files.as_ref().map(TextFiles::read).transpose();
        let may_measure = self.options.split.measures_shares || Launcher::detect().is_some();
        let early = (!may_measure).then(read);
        let Answer::Loaded(mut loaded) = self.receive()? else { return Err(Error::Ended) };
        let files = early.unwrap_or_else(read);
        loaded.budget.restrict(self.options.cache_memory, cache_part)?;
        Ok((RankedModel::new(self, *loaded), files?.unwrap_or_default()))
    }

    /// Whether the ranks have ended. No answer may be due.
    pub(super) fn has_ended(&self) -> bool {
        let is_closed = |running: &Running| {
            matches!(running.answers.try_recv(), Err(TryRecvError::Disconnected))
        };
        self.running.as_ref().is_none_or(is_closed)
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

/// Another tokenizer would change no reply, but its drafts would only cost time.
fn check_same_tokens(model: &TextFiles, draft: &TextFiles) -> Result<()> {
    let (Ok(ours), Ok(theirs)) = (model.tokenizer(), draft.tokenizer()) else { return Ok(()) };
    let mut ids = 0..ours.vocabulary().min(theirs.vocabulary()) as u32;
    let different = ids.find(|&id| ours.token_bytes(id) != theirs.token_bytes(id));
    different.map_or(Ok(()), |id| Err(Error::DraftTokenizer(id)))
}
