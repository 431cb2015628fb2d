//! The thread that holds every deadline.
//!
//! Polling non-blocking calls would hold them too, but MPI's blocking collectives are the tuned
//! ones, and start-up, splits and finalising have no other form.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use headspan_comm::transport::Deadline;
use headspan_comm::{Error, Result};

use crate::MpiOptions;

/// How often the watchdog looks, and so how late it may be.
const TICK: Duration = Duration::from_millis(100);

/// The exit status of a job that is aborted.
pub(crate) const ABORTED: i32 = 1;

#[derive(Clone, Copy, Default)]
struct State {
    rank: usize,
    /// Counts the waits, to tell a long one from a series.
    serial: u64,
    /// The operation in progress, and the peer that it waits for.
    wait: Option<(&'static str, Option<usize>)>,
}

pub(crate) struct Watchdog {
    state: Arc<Mutex<State>>,
    /// Dropping this ends the thread.
    _leash: Sender<()>,
}

impl Watchdog {
    pub(crate) fn start(options: MpiOptions) -> Result<Self> {
        let state = Arc::new(Mutex::new(State { rank: options.launcher_rank, ..State::default() }));
        let (leash, released) = channel();
        let watched = Arc::clone(&state);
        let watch = move || {
            let (mut serial, mut deadline) = (0, Deadline::after(options.timeout));
            while released.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                let state = *lock(&watched);
                let Some((operation, peer)) = state.wait else { continue };
                if state.serial != serial {
                    (serial, deadline) = (state.serial, Deadline::after(options.timeout));
                } else if deadline.waited().is_none() {
                    let (rank, timeout) = (state.rank, options.timeout);
                    let error = Error::Timeout { operation, rank, peer, timeout };
                    drop(std::panic::catch_unwind(|| (options.on_abort)(&error)));
                    // SAFETY: `_exit` has no precondition. `MPI_Abort` is not for this thread, and
                    // `exit` would tear the library down under the one that is inside it.
                    unsafe { libc::_exit(ABORTED) };
                }
            }
        };
        thread::Builder::new().name("headspan-watchdog".into()).spawn(watch).map_err(|error| {
            Error::Transport { operation: "starting MPI's watchdog", reason: error.to_string() }
        })?;
        Ok(Self { state, _leash: leash })
    }

    pub(crate) fn set_rank(&self, rank: usize) {
        lock(&self.state).rank = rank;
    }

    /// Runs `call`, and ends the job if it takes too long.
    #[inline]
    pub(crate) fn watch<R>(
        &self,
        operation: &'static str,
        peer: Option<usize>,
        call: impl FnOnce() -> R,
    ) -> R {
        let mut state = lock(&self.state);
        state.serial += 1;
        state.wait = Some((operation, peer));
        drop(state);
        let result = call();
        lock(&self.state).wait = None;
        result
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
