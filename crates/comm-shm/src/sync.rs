//! Small tools for threads that wait for each other.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How often a parked rank looks at its deadline, and for a failure in another group.
const PARK_FOR: Duration = Duration::from_millis(50);

/// Keeps a value off the cache lines of its neighbours, and off the line that is fetched with them.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

/// Whether yielding pays. Beside a program that never waits, each yield gives away a whole time
/// slice, while a parked thread runs as soon as it is woken.
#[derive(Default)]
pub(crate) struct Yielding {
    /// Rises with each slow yield, and falls by one with each wait.
    suspicion: Cell<u32>,
    /// The number of coming waits that park at once.
    abstentions: Cell<u32>,
}

impl Yielding {
    /// A yield this long was a time slice.
    const SLOW: Duration = Duration::from_millis(1);
    /// A peer's long stretch of work makes a slow yield too, so they count only when more than one
    /// wait in this many has one.
    const RARE: u32 = 16;
    /// Enough that the slices lost in trying again cost less than parking does.
    const ABSTENTIONS: u32 = 1024;

    pub(crate) fn begin_wait(&self) -> bool {
        self.suspicion.update(|suspicion| suspicion.saturating_sub(1));
        self.abstentions.replace(self.abstentions.get().saturating_sub(1)) == 0
    }

    pub(crate) fn note(&self, yielded_for: Duration) {
        if yielded_for > Self::SLOW {
            self.suspicion.update(|suspicion| suspicion + Self::RARE);
            if self.suspicion.get() > 4 * Self::RARE {
                self.abstentions.set(Self::ABSTENTIONS);
            }
        }
    }
}

/// Wakes parked ranks. Raising it costs one load while there are none.
#[derive(Default)]
pub(crate) struct Signal {
    parked: AtomicUsize,
    lock: Mutex<()>,
    raised: Condvar,
}

impl Signal {
    /// Call this after a `SeqCst` write of what the ranks wait for.
    pub(crate) fn raise(&self) {
        if self.parked.load(SeqCst) > 0 {
            drop(lock(&self.lock));
            self.raised.notify_all();
        }
    }

    pub(crate) fn park_unless(&self, ready: impl Fn() -> bool) {
        let guard = lock(&self.lock);
        self.parked.fetch_add(1, SeqCst);
        if !ready() {
            drop(self.raised.wait_timeout(guard, PARK_FOR));
        }
        self.parked.fetch_sub(1, SeqCst);
    }
}

pub(crate) struct OnDrop<F: Fn()>(pub(crate) F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// No code that holds one of this crate's locks leaves its contents half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
