//! The deadline on the work of a rank's communicators.
//!
//! A collective whose peer has gone spins on the GPU for ever, and only aborting its communicator
//! ends it. So each call leaves a mark in its stream, and [`Watched::look`] aborts once NCCL reports
//! an error or no mark has passed for a whole timeout. A waiting rank looks for itself. A thread
//! looks too, because many CUDA calls wait for the stream with no deadline of their own.
//!
//! Such a call may also hold a lock of the driver's that looking needs. So a second thread, which
//! never calls CUDA, aborts when nobody has been able to look.

use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use headspan_comm::transport::Deadline;
use headspan_comm::{Error, Result};

use crate::gpu::Gpu;
use crate::library::{Api, Handle, IN_PROGRESS, SUCCESS, Status};

/// How often each thread wakes.
const TICK: Duration = Duration::from_millis(100);
/// The ticks past the deadline in which a look can still find that the call has finished.
const GRACE_TICKS: u32 = 10;
/// The time for each stage of a tear-down. It moves no data, so a longer one has lost a peer.
pub(crate) const PARTING: Duration = Duration::from_secs(10);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a rank shares with the threads that watch it.
pub(crate) struct Watched<D: Gpu> {
    /// Nobody calls CUDA while holding this.
    state: Mutex<State>,
    /// Those of the pending calls, oldest first.
    marks: Mutex<VecDeque<D::Mark>>,
}

/// Whoever holds this is the one thread that may call NCCL.
pub(crate) struct State {
    api: &'static Api,
    /// In the communicator that the job began with.
    rank: usize,
    timeout: Duration,
    pub(crate) handles: Vec<Handle>,
    /// The calls that may still be running, oldest first.
    pending: VecDeque<&'static str>,
    /// That of the oldest.
    deadline: Deadline,
    overdue_ticks: u32,
    failure: Option<Error>,
    /// An abort has not returned, so the stream may never finish.
    is_stuck: bool,
}

impl<D: Gpu> Watched<D> {
    pub(crate) fn new(api: &'static Api, rank: usize, timeout: Duration) -> Arc<Self> {
        let state = State {
            api,
            rank,
            timeout,
            handles: Vec::new(),
            pending: VecDeque::new(),
            deadline: Deadline::after(timeout),
            overdue_ticks: 0,
            failure: None,
            is_stuck: false,
        };
        Arc::new(Self { state: Mutex::new(state), marks: Mutex::default() })
    }

    /// Starts the two threads, which end when the result is dropped. The rank learns of a failure
    /// that they find at its next call.
    pub(crate) fn watch(self: &Arc<Self>) -> Result<[Sender<()>; 2]> {
        Ok([
            self.each_tick("nccl-watchdog", |watched| drop(watched.look()))?,
            self.each_tick("nccl-deadline", |watched| drop(watched.with_state(State::tick)))?,
        ])
    }

    fn each_tick(self: &Arc<Self>, name: &str, work: fn(&Self)) -> Result<Sender<()>> {
        let ((leash, released), watched) = (mpsc::channel(), Arc::clone(self));
        let repeat = move || {
            while released.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                work(&watched);
            }
        };
        thread::Builder::new().name(name.into()).spawn(repeat).map_err(|error| {
            Error::Transport { operation: "starting NCCL's watchdog", reason: error.to_string() }
        })?;
        Ok(leash)
    }

    /// Runs `work` unless the session has failed. Any error is the end of all its communicators.
    pub(crate) fn with_state<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        let mut state = lock(&self.state);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        work(&mut state).inspect_err(|error| {
            state.failure = Some(error.clone());
            state.is_stuck = !release(state.api.abort, mem::take(&mut state.handles));
        })
    }

    /// Passes on what a CUDA call gave, whose error ends the session like any other.
    pub(crate) fn check<R>(&self, outcome: headspan_tensor::Result<R>) -> Result<R> {
        self.with_state(|_| Ok(outcome?))
    }

    /// Puts the call that was just launched on `stream` under the deadline.
    pub(crate) fn add(&self, operation: &'static str, stream: &D) -> Result<()> {
        self.with_state(|state| {
            if state.pending.is_empty() {
                state.restart_deadline();
            }
            state.pending.push_back(operation);
            Ok(())
        })?;
        let mark = self.check(stream.mark())?;
        lock(&self.marks).push_back(mark);
        Ok(())
    }

    /// The calls that had not finished at the last look.
    pub(crate) fn pending(&self) -> Result<usize> {
        self.with_state(|state| Ok(state.pending.len()))
    }

    /// Forgets the calls that have finished, and counts the rest.
    pub(crate) fn look(&self) -> Result<usize> {
        self.pending()?;
        let mut marks = lock(&self.marks);
        while let Some(has_passed) = marks.front().map(D::has_passed) {
            if !self.with_state(|state| state.retire_oldest(has_passed?))? {
                break;
            }
            marks.pop_front();
        }
        self.pending()
    }

    pub(crate) fn is_stuck(&self) -> bool {
        lock(&self.state).is_stuck
    }
}

impl State {
    /// Forgets the oldest call if it `has_passed`, and passes that on.
    fn retire_oldest(&mut self, has_passed: bool) -> Result<bool> {
        let operation = self.pending[0];
        // Asked second, since a kernel may end because of an error.
        for &handle in &self.handles {
            self.is_settled(operation, handle)?;
        }
        if has_passed {
            self.pending.pop_front();
            self.restart_deadline();
        } else if self.deadline.waited().is_none() {
            return Err(self.timed_out(operation));
        }
        Ok(has_passed)
    }

    /// Fails once the oldest call is long overdue, and nobody has been able to look at it.
    fn tick(&mut self) -> Result<()> {
        let Some(&operation) = self.pending.front() else { return Ok(()) };
        self.overdue_ticks += u32::from(self.deadline.waited().is_none());
        if self.overdue_ticks > GRACE_TICKS { Err(self.timed_out(operation)) } else { Ok(()) }
    }

    fn restart_deadline(&mut self) {
        (self.deadline, self.overdue_ticks) = (Deadline::after(self.timeout), 0);
    }

    pub(crate) fn is_settled(&self, operation: &'static str, handle: Handle) -> Result<bool> {
        let mut reported = SUCCESS;
        // SAFETY: the handle is alive, and the call writes one status.
        let status = unsafe { (self.api.state)(handle, &mut reported) };
        self.is_done(operation, if status == SUCCESS { reported } else { status })
    }

    pub(crate) fn is_done(&self, operation: &'static str, status: Status) -> Result<bool> {
        match status {
            SUCCESS => Ok(true),
            IN_PROGRESS => Ok(false),
            _ => {
                let reason = format!("on rank {}, {}", self.rank, self.api.describe(status));
                Err(Error::Transport { operation, reason })
            }
        }
    }

    pub(crate) fn timed_out(&self, operation: &'static str) -> Error {
        Error::Timeout { operation, rank: self.rank, peer: None, timeout: self.timeout }
    }
}

/// Aborts or destroys communicators, and says whether all the calls returned in time.
///
/// Neither call can be polled, and either may wait for a kernel of another communicator. So each
/// gets a thread, which can be left behind.
pub(crate) fn release(end: unsafe extern "C" fn(Handle) -> Status, handles: Vec<Handle>) -> bool {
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
