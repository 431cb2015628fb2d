//! The thread that holds every deadline.
//!
//! Polling non-blocking calls would hold them too, but MPI's blocking collectives are the tuned
//! ones, and start-up, splits and finalising have no other form.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use headspan_comm::transport::{Deadline, Pulse};
use headspan_comm::{Error, Result};

use crate::heartbeat::{Heartbeat, News};
use crate::options::MpiOptions;

/// How often the watchdog looks, and so how late it may be.
const TICK: Duration = Duration::from_millis(100);

/// How much longer than the deadline a process may be silent while no call waits for it.
const SILENCE_MARGIN: Duration = Duration::from_secs(1);
/// News of a rank's work takes a few ticks to get round, so a shorter stall may be none.
const LEAST_STALL: Duration = Duration::from_secs(1);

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
    /// Dropping the sender ends the thread.
    thread: Option<(Sender<Heartbeat>, JoinHandle<()>)>,
}

impl Watchdog {
    pub(crate) fn start(options: MpiOptions) -> Result<Self> {
        let state = Arc::new(Mutex::new(State { rank: options.launcher_rank, ..State::default() }));
        let (sender, heartbeats) = channel();
        let (watched, pulse) = (Arc::clone(&state), Pulse::of_this_thread());
        let watch = move || {
            if let Err(error) = keep_watch(options.timeout, &watched, pulse, &heartbeats) {
                drop(std::panic::catch_unwind(|| (options.on_abort)(&error)));
                // SAFETY: `_exit` has no precondition. `MPI_Abort` is not for this thread, and
                // `exit` would tear the library down under the one that is inside it.
                unsafe { libc::_exit(ABORTED) };
            }
        };
        let thread = thread::Builder::new().name("headspan-watchdog".into()).spawn(watch);
        let thread = thread.map_err(|error| Error::Transport {
            operation: "starting MPI's watchdog",
            reason: error.to_string(),
        })?;
        Ok(Self { state, thread: Some((sender, thread)) })
    }

    pub(crate) fn listen_to(&self, heartbeat: Heartbeat) {
        if let Some((sender, _)) = &self.thread {
            drop(sender.send(heartbeat));
        }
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
        let result = Pulse::while_waiting(call);
        lock(&self.state).wait = None;
        result
    }
}

impl Drop for Watchdog {
    /// Waits for the thread, so that its heartbeat takes leave before the process ends.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            drop(thread.join());
        }
    }
}

/// Returns when the watchdog is dropped, or with the reason to end the job.
fn keep_watch(
    timeout: Duration,
    state: &Mutex<State>,
    mut pulse: Pulse,
    heartbeats: &Receiver<Heartbeat>,
) -> Result<()> {
    let (mut serial, mut deadline, mut heartbeat) = (0, Deadline::after(timeout), None);
    loop {
        match heartbeats.recv_timeout(TICK) {
            Ok(started) => heartbeat = Some(started),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        let news = heartbeat.as_mut().map(|heartbeat| heartbeat.beat(pulse.look()));
        let State { rank, serial: current, wait } = *lock(state);
        if let Some(News { silent: Some((peer, silence)), .. }) = news
            && silence > timeout.saturating_add(SILENCE_MARGIN)
        {
            let operation = wait.map_or("a heartbeat", |(operation, _)| operation);
            return Err(Error::Timeout { operation, rank, peer: Some(peer), timeout });
        }
        let Some((operation, peer)) = wait else { continue };
        if current != serial {
            (serial, deadline) = (current, Deadline::after(timeout));
        } else if deadline.waited().is_none()
            && news.is_none_or(|news| news.stalled > timeout.max(LEAST_STALL))
        {
            let peer = peer.or(news.and_then(|news| news.suspect));
            return Err(Error::Timeout { operation, rank, peer, timeout });
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
