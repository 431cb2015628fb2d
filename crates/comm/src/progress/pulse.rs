//! What a thread shows of its progress, and how a transport reads that.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

use super::clock::ThreadClock;

thread_local! {
    static SIGNS: Arc<Signs> = Arc::default();
}

/// Written by one thread alone.
#[derive(Debug, Default)]
struct Signs {
    /// Zero, or a [`Mode`].
    mode: AtomicU8,
    /// Rises as a wait begins and as it ends, so it is odd during one.
    waits: AtomicU64,
}

#[derive(Clone, Copy)]
pub(super) enum Mode {
    AtWork = 1,
    Excused = 2,
}

/// What a thread has done since the last [look](Pulse::look).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// It made progress.
    Working,
    /// It stayed in one wait for a peer.
    Waiting,
    /// Neither.
    Idle,
}

/// A view of one thread's [progress](super), for any other thread.
#[derive(Debug)]
pub struct Pulse {
    signs: Arc<Signs>,
    clock: Option<ThreadClock>,
    /// What the last look saw.
    waits: u64,
    cpu_time: Option<Duration>,
}

impl Pulse {
    /// The pulse of the calling thread.
    pub fn of_this_thread() -> Self {
        let (signs, clock) = (SIGNS.with(Arc::clone), ThreadClock::of_this_thread());
        let (waits, cpu_time) = (signs.waits.load(Relaxed), clock.and_then(ThreadClock::time));
        Self { signs, clock, waits, cpu_time }
    }

    /// Runs a wait for a peer, in which the CPU time of the calling thread is no progress.
    #[inline]
    pub fn while_waiting<R>(wait: impl FnOnce() -> R) -> R {
        let count = || {
            // A communicator may be dropped while the thread's locals are.
            let _ =
                SIGNS.try_with(|signs| signs.waits.store(signs.waits.load(Relaxed) + 1, Relaxed));
        };
        count();
        let _end = OnDrop(count);
        wait()
    }

    /// What the thread has done since the last call.
    pub fn look(&mut self) -> Activity {
        let waits = self.signs.waits.load(Relaxed);
        let has_moved = std::mem::replace(&mut self.waits, waits) != waits;
        if waits % 2 == 1 {
            return if has_moved { Activity::Working } else { Activity::Waiting };
        }
        let cpu_time = self.clock.and_then(ThreadClock::time);
        let has_run = std::mem::replace(&mut self.cpu_time, cpu_time) < cpu_time;
        let mode = self.signs.mode.load(Relaxed);
        let works =
            has_moved || mode == Mode::Excused as u8 || has_run && mode == Mode::AtWork as u8;
        if works { Activity::Working } else { Activity::Idle }
    }
}

pub(super) fn in_mode<R>(mode: Mode, work: impl FnOnce() -> R) -> R {
    let outer = SIGNS.with(|signs| signs.mode.swap(mode as u8, Relaxed));
    let _restore = OnDrop(|| SIGNS.with(|signs| signs.mode.store(outer, Relaxed)));
    work()
}

struct OnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
