//! What every rank runs: wait for the model's files, load its share, and then obey rank 0.

use std::mem;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use headspan_attention::Attention;
use headspan_comm::{Comm, Op, progress};
use headspan_ops::Ops;
use headspan_parallel::Partition;
use headspan_qwen3::{Checkpoint, Input, Model, Values};
use headspan_tensor::Device;

use super::backend::{CpuBackend, CpuWeights};
use super::budget::{CacheBudget, Room};
use super::cuda_backend::CudaBackend;
use super::failure::{Failure, alike, together};
use super::protocol::{self, Answer, Command, Loaded, Order};
use super::{EngineOptions, Error, Result, Setup};
use crate::launch::{HostComm, Rank, all_gather_values, peak_memory};

/// Ticks in one deadline, so that a late one does no harm.
const TICKS_PER_TIMEOUT: u32 = 8;

/// Outputs go to the caller in slices of about this many values, 4 MB.
const SLICE_VALUES: usize = 1 << 20;

/// The ranks' end of the line to their process's caller.
pub(super) struct Line {
    pub(super) orders: Receiver<Order>,
    pub(super) answers: SyncSender<Answer>,
}

impl Line {
    fn answer(&self, answer: Answer) {
        // A caller that has gone is noticed at the next order.
        drop(progress::excused(|| self.answers.send(answer)));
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

impl Service {
    pub(super) fn new(options: &EngineOptions, line: Line) -> Self {
        let (checkpoint, weights) = Default::default();
        Self { options: options.clone(), line: Mutex::new(Some(line)), checkpoint, weights }
    }

    /// A rank that ends normally gives the error on which all have agreed to stop, if there is one.
    pub(super) fn run(&self, rank: Rank) -> Result<Option<Error>> {
        match self.serve(rank) {
            Ok(()) => Ok(None),
            Err(Failure::Agreed(error)) => Ok(Some(error)),
            Err(Failure::Own(error)) => Err(error),
        }
    }

    fn serve(&self, rank: Rank) -> Result<(), Failure> {
        let comm = &rank.comm;
        let is_first_here = comm.rank() == 0 || !matches!(comm, HostComm::Shm(_));
        let line = self.line.lock().ok().and_then(|mut line| line.take_if(|_| is_first_here));
        // Dropping the line tells the caller that its ranks have ended, even after a panic.
        let line = line.as_ref();

        alike(comm, &self.options.facts())?;
        let checkpoint = self.await_checkpoint(comm, line)?;
        alike(comm, &describe(checkpoint))?;
        let line = line.filter(|_| comm.rank() == 0);
        let announce = |setup: Setup, room: Room, partition: &Partition| -> Result<()> {
            let rooms = all_gather_values(comm, &room)?;
            if let Some(line) = line {
                tracing::info!("{setup}");
                let shape = checkpoint.config().cache_shape(setup.model_options().kv_cache);
                let device = self.options.launch.device;
                let budget = CacheBudget::new(device, partition.clone(), shape, rooms);
                let step_tokens = match rank.gpu {
                    Some(_) => CudaBackend::step_tokens(partition),
                    None => partition.step_tokens() * partition.stages(),
                };
                let hidden = checkpoint.config().hidden;
                line.answer(Answer::Loaded(Box::new(Loaded {
                    setup,
                    budget,
                    hidden,
                    step_tokens,
                })));
            }
            Ok(())
        };
        // All ranks look at the free memory before any takes some.
        if let Some(gpu) = &rank.gpu {
            let backend = together(comm, CudaBackend::new(&rank, gpu, &self.options, checkpoint))?;
            let (setup, room) = (backend.setup.clone(), backend.room);
            let mut model = together(comm, progress::at_work(|| backend.load(checkpoint)))?;
            announce(setup, room, model.grid().partition())?;
            return Ok(self.obey(&mut model, comm, line, &|| gpu.memory_in_use())?);
        }
        let backend = together(comm, CpuBackend::new(&rank, &self.options, checkpoint))?;
        let (setup, room) = (backend.setup.clone(), backend.room);
        let mut model = together(comm, backend.load(checkpoint, &self.weights))?;
        announce(setup, room, model.grid().partition())?;
        Ok(self.obey(&mut model, comm, line, &peak_memory)?)
    }

    /// Meets the other ranks once a tick until every process has its files. A download may take
    /// far longer than the deadline, on any node.
    fn await_checkpoint(
        &self,
        comm: &HostComm,
        line: Option<&Line>,
    ) -> Result<&Checkpoint, Failure> {
        loop {
            let waiting = line.filter(|_| self.checkpoint.get().is_none());
            let news = match waiting.map(|line| line.orders.recv_timeout(self.tick())) {
                None => Ok(true),
                Some(Err(RecvTimeoutError::Timeout)) => Ok(false),
                Some(Ok(Order::Load(Ok(opened)))) => Ok(self.checkpoint.set(opened).is_ok()),
                Some(Ok(Order::Load(Err(error)))) => Err(*error),
                Some(Ok(Order::Obey(_)) | Err(_)) => Err(Error::Ended),
            };
            let mut ready = [u8::from(together(comm, news)?)];
            comm.all_reduce(None, &mut ready[..], Op::Min)?;
            if let (Some(checkpoint), [1]) = (self.checkpoint.get(), ready) {
                return Ok(checkpoint);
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
                Ok(Order::Obey(command)) => command,
                Err(RecvTimeoutError::Timeout) => Command::Tick,
                Ok(Order::Load(_)) | Err(RecvTimeoutError::Disconnected) => Command::Stop,
            });
            let answer = match protocol::broadcast(comm, command)? {
                Command::Tick => continue,
                Command::Stop => return Ok(()),
                Command::Run(inputs) => run_step(model, &inputs, line)?,
                Command::Truncate { sequence, len } => {
                    // Only this gives memory back.
                    peak[0] = memory_in_use().max(peak[0]);
                    model.truncate(sequence, len);
                    Answer::Done
                }
                Command::Fork { from, to, len } => Answer::Forked(model.fork(from, to, len)?),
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

/// Runs one step. Rank 0 sends its caller the outputs in slices, so that few exist at once.
fn run_step<D: Device, O: Ops<D>, A: Attention<D>, C: Comm<D>>(
    model: &mut Model<D, O, A, C>,
    inputs: &[Input],
    line: Option<&Line>,
) -> Result<Answer> {
    let send = |slice| line.map_or((), |line| line.answer(Answer::Outputs(slice)));
    let (mut slice, mut len) = (Vec::new(), 0);
    let outcome = model.run(inputs, |output| {
        len += match &output.values {
            Values::Top(top) => top.len(),
            Values::Logits(row) | Values::Chosen(row) | Values::Hidden(row) => row.len(),
        };
        slice.push(output.into_static());
        if len >= SLICE_VALUES {
            send(mem::take(&mut slice));
            len = 0;
        }
    });
    match outcome {
        Ok(()) => Ok(Answer::Ran(slice)),
        Err(refusal) if refusal.is_refusal() => Ok(Answer::Refused(refusal)),
        Err(error) => Err(error.into()),
    }
}

/// What tells models apart, although each node may keep its copy under another path.
fn describe(checkpoint: &Checkpoint) -> [(&'static str, String); 2] {
    let config = checkpoint.config();
    let fingerprint = format!("the fingerprint {:016x}", checkpoint.fingerprint());
    [("the model", format!("{config:?}")), ("the model's weights", fingerprint)]
}
