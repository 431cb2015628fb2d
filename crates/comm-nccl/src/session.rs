//! The life of one rank's NCCL communicators, and the deadline on their work.
//!
//! A collective whose peer has gone spins on the GPU for ever, and only aborting its communicator
//! ends it. So each call leaves a mark in its stream, and [`State::look`] aborts once NCCL reports
//! an error or no mark has passed for a whole timeout. A waiting rank looks for itself. A watchdog
//! looks too, because many CUDA calls wait for the stream with no deadline of their own.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use headspan_comm::transport::{Deadline, waiting};
use headspan_comm::{Error, Result};

use crate::gpu::Gpu;
use crate::group::Group;
use crate::library::{Api, Config, Handle, IN_PROGRESS, SUCCESS, Status, UniqueId};

/// The most calls in flight. A launch blocks once about a thousand kernels are queued, and one of
/// NCCL's that blocked would keep the watchdog out.
const MOST_PENDING: usize = 32;
/// How often the watchdog looks.
const TICK: Duration = Duration::from_millis(100);
/// A wait yields for this long, which covers a step of decoding, and then sleeps between looks.
const EAGER: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(200);
/// The time for each stage of a tear-down. It moves no data, so a longer one has lost a peer.
const PARTING: Duration = Duration::from_secs(10);

/// What all the communicators of a rank share.
pub(crate) struct Session<D: Gpu> {
    pub(crate) api: &'static Api,
    pub(crate) device: D,
    /// The stream of transfers that overlap with work on the device's own.
    pub(crate) side: D,
    timeout: Duration,
    state: Arc<Mutex<State<D>>>,
    /// Dropping it ends the watchdog.
    _leash: Sender<()>,
}

/// Whoever holds this is the one thread that may call NCCL.
struct State<D: Gpu> {
    api: &'static Api,
    /// In the communicator that the job began with.
    rank: usize,
    timeout: Duration,
    handles: Vec<Handle>,
    /// The calls that may still be running, oldest first.
    pending: VecDeque<(&'static str, D::Mark)>,
    /// That of the oldest.
    deadline: Deadline,
    failure: Option<Error>,
    /// An abort has not returned, so the stream may never finish.
    is_stuck: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<D: Gpu> Session<D> {
    pub(crate) fn new(
        api: &'static Api,
        device: D,
        rank: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let state = Arc::new(Mutex::new(State::<D> {
            api,
            rank,
            timeout,
            handles: Vec::new(),
            pending: VecDeque::new(),
            deadline: Deadline::after(timeout),
            failure: None,
            is_stuck: false,
        }));
        let ((leash, released), watched) = (mpsc::channel(), Arc::clone(&state));
        let watch = move || {
            while released.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                // The rank learns of a failure at its next call.
                drop(lock(&watched).look());
            }
        };
        thread::Builder::new().name("nccl-watchdog".into()).spawn(watch).map_err(|error| {
            Error::Transport { operation: "starting NCCL's watchdog", reason: error.to_string() }
        })?;
        Ok(Self { api, side: device.sibling()?, device, timeout, state, _leash: leash })
    }

    /// Creates the communicator that the other ranks are creating from the same `id`.
    pub(crate) fn open(&self, id: UniqueId, rank: usize, size: usize) -> Result<Handle> {
        const OPERATION: &str = "starting NCCL";
        let (mut handle, mut config) = (Handle(ptr::null_mut()), Config::non_blocking());
        self.device.select()?;
        self.with_state(|state| {
            // SAFETY: it writes the handle before it returns, and copies the configuration.
            let status = unsafe {
                (self.api.init)(&mut handle, size as c_int, id, rank as c_int, &mut config)
            };
            state.handles.extend((!handle.0.is_null()).then_some(handle));
            state.is_done(OPERATION, status)
        })?;
        self.settle(OPERATION, handle, self.timeout).map(|()| handle)
    }

    /// Queues the calls that `calls` makes, as one group on `stream`.
    pub(crate) fn queue(
        &self,
        (operation, handle): (&'static str, Handle),
        stream: &D,
        calls: impl FnOnce(&mut Group),
    ) -> Result<()> {
        self.drain_to(MOST_PENDING - 1)?;
        let is_queued = self.with_state(|state| {
            let status = Group::run(self.api, handle, stream.select()?, calls);
            state.is_done(operation, status)
        })?;
        // Until NCCL's own thread has launched the kernels, a mark would come before them.
        if !is_queued {
            self.settle(operation, handle, self.timeout)?;
        }
        self.with_state(|state| {
            if state.pending.is_empty() {
                state.deadline = Deadline::after(self.timeout);
            }
            state.pending.push_back((operation, stream.mark()?));
            Ok(())
        })
    }

    /// Waits until no work on the device depends on a peer.
    pub(crate) fn drain(&self) -> Result<()> {
        self.drain_to(0)
    }

    /// Ends a communicator in good order if it can, and otherwise aborts all of them.
    pub(crate) fn close(&self, handle: Handle) {
        const OPERATION: &str = "ending NCCL";
        let in_order = || {
            if thread::panicking() {
                let reason = "the rank panicked".into();
                self.with_state(|_| Err(Error::Transport { operation: OPERATION, reason }))?;
            }
            self.drain()?;
            self.with_state(|state| {
                self.device.select()?;
                // SAFETY: the handle is alive, and has no work left.
                state.is_done(OPERATION, unsafe { (self.api.finalize)(handle) })
            })?;
            self.settle(OPERATION, handle, PARTING.min(self.timeout))?;
            self.with_state(|state| {
                state.handles.retain(|&other| other != handle);
                release(self.api.destroy, vec![handle]);
                Ok(())
            })
        };
        if let Err(error) = in_order() {
            tracing::debug!("NCCL was aborted: {error}");
        }
    }

    fn drain_to(&self, most: usize) -> Result<()> {
        self.poll(|state| Ok(state.pending.len() <= most || state.look()? <= most))
    }

    /// Waits for a call that NCCL has gone on with in the background.
    fn settle(&self, operation: &'static str, handle: Handle, timeout: Duration) -> Result<()> {
        let mut deadline = Deadline::after(timeout);
        self.poll(|state| {
            let is_done = state.is_settled(operation, handle)?;
            match deadline.waited() {
                None if !is_done => Err(state.timed_out(operation)),
                _ => Ok(is_done),
            }
        })
    }

    fn poll(&self, mut is_over: impl FnMut(&mut State<D>) -> Result<bool>) -> Result<()> {
        let mut since = None;
        while !self.with_state(&mut is_over)? {
            let (start, _span) = since.get_or_insert_with(|| (Instant::now(), waiting()));
            if start.elapsed() < EAGER { thread::yield_now() } else { thread::sleep(NAP) }
        }
        Ok(())
    }

    fn with_state<R>(&self, work: impl FnOnce(&mut State<D>) -> Result<R>) -> Result<R> {
        lock(&self.state).guarded(work)
    }
}

impl<D: Gpu> Drop for Session<D> {
    fn drop(&mut self) {
        if lock(&self.state).is_stuck {
            // A stream's last handle waits for it.
            mem::forget([self.device.clone(), self.side.clone()]);
        }
    }
}

impl<D: Gpu> State<D> {
    /// Runs `work` unless the session has failed. Any error is the end of all its communicators.
    fn guarded<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        work(self).inspect_err(|error| {
            if self.failure.is_none() {
                self.failure = Some(error.clone());
                self.is_stuck = !release(self.api.abort, mem::take(&mut self.handles));
                self.pending.clear();
            }
        })
    }

    /// Forgets the calls that have finished, and counts the rest.
    fn look(&mut self) -> Result<usize> {
        self.guarded(|state| {
            while let Some((operation, mark)) = state.pending.front() {
                let has_passed = D::has_passed(mark)?;
                // Asked second, since a kernel may end because of an error.
                for &handle in &state.handles {
                    state.is_settled(operation, handle)?;
                }
                if has_passed {
                    state.pending.pop_front();
                    state.deadline = Deadline::after(state.timeout);
                } else if state.deadline.waited().is_none() {
                    return Err(state.timed_out(operation));
                } else {
                    break;
                }
            }
            Ok(state.pending.len())
        })
    }

    fn is_settled(&self, operation: &'static str, handle: Handle) -> Result<bool> {
        let mut reported = SUCCESS;
        // SAFETY: the handle is alive, and the call writes one status.
        let status = unsafe { (self.api.state)(handle, &mut reported) };
        self.is_done(operation, if status == SUCCESS { reported } else { status })
    }

    fn is_done(&self, operation: &'static str, status: Status) -> Result<bool> {
        match status {
            SUCCESS => Ok(true),
            IN_PROGRESS => Ok(false),
            _ => {
                let reason = format!("on rank {}, {}", self.rank, self.api.describe(status));
                Err(Error::Transport { operation, reason })
            }
        }
    }

    fn timed_out(&self, operation: &'static str) -> Error {
        Error::Timeout { operation, rank: self.rank, peer: None, timeout: self.timeout }
    }
}

/// Aborts or destroys communicators, and says whether all the calls returned in time.
///
/// Neither call can be polled, and either may wait for a kernel of another communicator. So each
/// gets a thread, which can be left behind.
fn release(end: unsafe extern "C" fn(Handle) -> Status, handles: Vec<Handle>) -> bool {
    let (done, finished) = mpsc::channel();
    for &handle in &handles {
        let done = done.clone();
        // SAFETY: the handle has left its session, so this is the last call on it.
        let work = move || done.send(unsafe { end(handle) });
        drop(thread::Builder::new().name("nccl-release".into()).spawn(work));
    }
    drop(done);
    handles.iter().all(|_| finished.recv_timeout(PARTING).is_ok())
}
