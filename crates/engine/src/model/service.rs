//! What every rank runs: wait for the model's files, load its share, and then obey rank 0.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use headspan_attention::Attention;
use headspan_comm::{Comm, Op};
use headspan_generate::Candidate;
use headspan_ops::Ops;
use headspan_parallel::Partition;
use headspan_qwen3::{self as qwen3, Checkpoint, Config, Feed, Model, Prediction};
use headspan_tensor::Device;

use super::backend::{CpuBackend, CpuWeights};
use super::budget::{CacheBudget, Room};
use super::cuda_backend::CudaBackend;
use super::protocol::{self, Answer, Command, Order, Readout};
use super::{EngineOptions, Error, Result, Setup};
use crate::launch::{HostComm, Rank, agree, all_gather_text, all_gather_values, peak_memory};

/// Ticks in one deadline, so that a late one does no harm.
const TICKS_PER_TIMEOUT: u32 = 8;

/// Logits go to the caller in slices of about this many, 4 MB.
const SLICE_VALUES: usize = 1 << 20;

/// The ranks' end of the line to their process's caller.
pub(super) struct Line {
    pub(super) orders: Receiver<Order>,
    pub(super) answers: SyncSender<Answer>,
}

impl Line {
    fn answer(&self, answer: Answer) {
        // A caller that has gone is noticed at the next order.
        drop(self.answers.send(answer));
    }
}

/// What the ranks of one process share.
pub(super) struct Service {
    options: EngineOptions,
    /// Until the process's first rank takes it.
    line: Mutex<Option<Line>>,
    checkpoint: OnceLock<Arc<Checkpoint>>,
    weights: CpuWeights,
}

/// The outer error is this rank's alone. The inner one is known to all ranks, which then end in
/// good order and leave it to rank 0 to report.
type Agreed<T> = Result<Result<T>>;

/// Unwraps an [`Agreed`] value, or returns either error.
macro_rules! agreed {
    ($outcome:expr) => {
        match $outcome? {
            Ok(value) => value,
            Err(error) => return Ok(Err(error)),
        }
    };
}

impl Service {
    pub(super) fn new(options: &EngineOptions, line: Line) -> Self {
        let (checkpoint, weights) = Default::default();
        Self { options: options.clone(), line: Mutex::new(Some(line)), checkpoint, weights }
    }

    pub(super) fn run(&self, rank: Rank) -> Agreed<()> {
        let comm = &rank.comm;
        let is_first_here = comm.rank() == 0 || !matches!(comm, HostComm::Shm(_));
        let line = self.line.lock().ok().and_then(|mut line| line.take_if(|_| is_first_here));
        // Dropping the line tells the caller that its ranks have ended, even after a panic.
        let line = line.as_ref();

        agreed!(alike(comm, &self.options.facts()));
        let checkpoint = agreed!(self.await_checkpoint(comm, line));
        agreed!(alike(comm, &describe(checkpoint)));
        let line = line.filter(|_| comm.rank() == 0);
        let announce = |setup: Setup, room: Room, partition: &Partition| -> Result<()> {
            let rooms = all_gather_values(comm, &room)?;
            if let Some(line) = line {
                tracing::info!("{setup}");
                let shape = checkpoint.config().cache_shape(setup.model_options().kv_cache);
                let device = self.options.launch.device;
                let budget = CacheBudget::new(device, partition.clone(), shape, rooms);
                line.answer(Answer::Loaded(Box::new((setup, budget))));
            }
            Ok(())
        };
        // All ranks look at the free memory before any takes some.
        if let Some(gpu) = &rank.gpu {
            let backend =
                agreed!(pool(comm, CudaBackend::new((&rank, gpu), &self.options, checkpoint)));
            let (setup, room) = (backend.setup.clone(), backend.room);
            let mut model = agreed!(pool(comm, backend.load(checkpoint)));
            announce(setup, room, model.grid().partition())?;
            return self.obey(&mut model, comm, line, &|| gpu.memory_in_use()).map(Ok);
        }
        let backend = agreed!(pool(comm, CpuBackend::new(&rank, &self.options, checkpoint)));
        let (setup, room) = (backend.setup.clone(), backend.room);
        let mut model = agreed!(pool(comm, backend.load(checkpoint, &self.weights)));
        announce(setup, room, model.grid().partition())?;
        self.obey(&mut model, comm, line, &peak_memory).map(Ok)
    }

    /// Meets the other ranks once a tick until every process has its files. A download may take
    /// far longer than the deadline, on any node.
    fn await_checkpoint(&self, comm: &HostComm, line: Option<&Line>) -> Agreed<&Checkpoint> {
        loop {
            let waiting = line.filter(|_| self.checkpoint.get().is_none());
            let news = match waiting.map(|line| line.orders.recv_timeout(self.tick())) {
                None => Ok(true),
                Some(Err(RecvTimeoutError::Timeout)) => Ok(false),
                Some(Ok(Order::Load(Ok(opened)))) => Ok(self.checkpoint.set(opened).is_ok()),
                Some(Ok(Order::Load(Err(error)))) => Err(*error),
                Some(Ok(Order::Run(_)) | Err(_)) => Err(Error::Ended),
            };
            let mut ready = [u8::from(agreed!(pool(comm, news)))];
            comm.all_reduce(None, &mut ready[..], Op::Min)?;
            if let (Some(checkpoint), [1]) = (self.checkpoint.get(), ready) {
                return Ok(Ok(checkpoint));
            }
        }
    }

    /// Carries out rank 0's commands, which come from the `line` that it alone has.
    fn obey<D: Device, O: Ops<D>, A: Attention<D>, C: Comm<D>>(
        &self,
        model: &mut Model<D, O, A, C>,
        comm: &HostComm,
        line: Option<&Line>,
        memory_in_use: &dyn Fn() -> u64,
    ) -> Result<()> {
        let mut peak = [0];
        loop {
            let command = line.map(|line| match line.orders.recv_timeout(self.tick()) {
                Ok(Order::Run(command)) => command,
                Err(RecvTimeoutError::Timeout) => Command::Tick,
                Ok(Order::Load(_)) | Err(RecvTimeoutError::Disconnected) => Command::Stop,
            });
            let answer = match protocol::broadcast(comm, command)? {
                Command::Tick => continue,
                Command::Stop => return Ok(()),
                Command::Feed(feeds, readout) => feed(model, &feeds, readout, line)?,
                Command::Truncate { sequence, len } => {
                    // Only this gives memory back.
                    peak[0] = memory_in_use().max(peak[0]);
                    model.truncate(sequence, len);
                    Answer::Done
                }
                Command::RestartProfile => {
                    crate::profile::restart();
                    Answer::Done
                }
                Command::PeakMemory => {
                    peak[0] = memory_in_use().max(peak[0]);
                    comm.all_reduce(None, &mut peak[..], Op::Max)?;
                    Answer::PeakMemory(peak[0])
                }
            };
            if let Some(line) = line {
                line.answer(answer);
            }
        }
    }

    fn tick(&self) -> Duration {
        self.options.launch.timeout / TICKS_PER_TIMEOUT
    }
}

fn feed<D: Device, O: Ops<D>, A: Attention<D>, C: Comm<D>>(
    model: &mut Model<D, O, A, C>,
    feeds: &[(usize, Vec<u32>)],
    readout: Readout,
    line: Option<&Line>,
) -> Result<Answer> {
    let feeds: Vec<_> =
        feeds.iter().map(|(sequence, tokens)| Feed { sequence: *sequence, tokens }).collect();
    match readout {
        Readout::Next { below, top } => {
            let readout = top.map_or(qwen3::Readout::Last, |k| qwen3::Readout::Top { k, below });
            let mut candidates = vec![Vec::new(); feeds.len()];
            let candidate = |(id, logit)| Candidate { id, logit };
            model.feed(&feeds, readout, |feed, _, prediction| match prediction {
                Prediction::Top(top) => candidates[feed].extend(top.iter().copied().map(candidate)),
                Prediction::Logits(logits) => {
                    candidates[feed].extend((0..).zip(logits.iter().copied()).map(candidate));
                }
                _ => {}
            })?;
            Ok(Answer::Candidates(candidates))
        }
        Readout::Every => {
            let mut slice = Vec::new();
            let send = |slice| line.map_or((), |line| line.answer(Answer::Rows(slice)));
            model.feed(&feeds, qwen3::Readout::All, |_, _, prediction| {
                if let Prediction::Logits(row) = prediction {
                    slice.extend(row);
                }
                if slice.len() >= SLICE_VALUES {
                    send(mem::take(&mut slice));
                }
            })?;
            send(slice);
            Ok(Answer::Done)
        }
    }
}

/// Makes one rank's failure known to all.
fn pool<T>(comm: &HostComm, own: Result<T>) -> Agreed<T> {
    let message = own.as_ref().err().map_or(String::new(), Error::to_string);
    let messages = match all_gather_text(comm, &message) {
        Ok(messages) => messages,
        Err(error) => return Err(own.err().unwrap_or(error.into())),
    };
    let failed = messages.into_iter().enumerate().find(|(_, message)| !message.is_empty());
    Ok(own.and_then(|value| match failed {
        Some((rank, message)) => Err(Error::OtherRank { rank, message }),
        None => Ok(value),
    }))
}

fn alike(comm: &HostComm, facts: &[(&str, String)]) -> Agreed<()> {
    pool(comm, agree(comm, facts).map_err(Error::from))
}

/// What tells models apart, although each node may keep its copy under another path. Training
/// changes every tensor, so one from each layer stands for the rest.
fn describe(checkpoint: &Checkpoint) -> [(&'static str, String); 2] {
    let config @ &Config { layers, hidden, intermediate, .. } = checkpoint.config();
    let mut hasher = DefaultHasher::new();
    for layer in 0..layers {
        let name = format!("layers.{layer}.mlp.up_proj.weight");
        // Loading reports a tensor that is missing or unreadable.
        if let Ok(tensor) = checkpoint.tensor(&name, &[intermediate, hidden]) {
            let mut row = vec![0; hidden * tensor.dtype().size()];
            tensor.read_rows(0, &mut row).map(|()| row).ok().hash(&mut hasher);
        }
    }
    let fingerprint = format!("the fingerprint {:016x}", hasher.finish());
    [("the model", format!("{config:?}")), ("the model's weights", fingerprint)]
}
