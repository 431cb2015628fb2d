//! Waiting for a peer: spin, then yield, then park.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex};
use std::time::Duration;
use std::{hint, thread};

use headspan_comm::transport::{Deadline, waiting};
use headspan_comm::{Error, Result};

use crate::ShmComm;
use crate::group::lock;

/// Spins before the first yield: a few microseconds, the usual gap between ranks with equal work.
const SPINS: usize = 128;
/// How long to go on yielding. Waking a parked thread takes tens of microseconds, which a wait of
/// this length no longer notices.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// How often a parked rank looks at its deadline, and for a failure in another group.
const PARK_FOR: Duration = Duration::from_millis(50);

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

    fn begin_wait(&self) -> bool {
        self.suspicion.update(|suspicion| suspicion.saturating_sub(1));
        self.abstentions.replace(self.abstentions.get().saturating_sub(1)) == 0
    }

    fn note(&self, yielded_for: Duration) {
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

    fn park_unless(&self, ready: impl Fn() -> bool) {
        let guard = lock(&self.lock);
        self.parked.fetch_add(1, SeqCst);
        if !ready() {
            drop(self.raised.wait_timeout(guard, PARK_FOR));
        }
        self.parked.fetch_sub(1, SeqCst);
    }
}

impl ShmComm {
    /// Waits until `peer` makes `ready` true and raises `signal`.
    #[inline]
    pub(crate) fn wait_for(
        &self,
        operation: &'static str,
        peer: usize,
        signal: &Signal,
        ready: impl Fn() -> bool,
    ) -> Result<()> {
        if ready() {
            return Ok(());
        }
        let _span = waiting();
        if !self.group.job.crowded {
            for _ in 0..SPINS {
                hint::spin_loop();
                if ready() {
                    return Ok(());
                }
            }
        }
        self.wait_long(operation, peer, signal, &ready)
    }

    fn wait_long(
        &self,
        operation: &'static str,
        peer: usize,
        signal: &Signal,
        ready: &dyn Fn() -> bool,
    ) -> Result<()> {
        let (job, peer) = (&self.group.job, &self.group.seats[peer]);
        let present = || match peer.departure.get() {
            Some(&departure) => Err(Error::PeerGone { operation, peer: peer.job_rank, departure }),
            None => Ok(()),
        };
        let prospect = || job.check(operation).and_then(|()| present());
        let may_yield = self.yielding.begin_wait();

        let mut deadline = Deadline::after(job.timeout);
        let mut waited = Duration::ZERO;
        loop {
            let yields = may_yield && waited < YIELD_FOR;
            if yields {
                thread::yield_now();
            } else {
                signal.park_unless(|| ready() || prospect().is_err());
            }
            let now = deadline.waited();
            if let Some(now) = now.filter(|_| yields) {
                self.yielding.note(now - waited);
            }
            // A peer may do its part and then leave, so its leaving is read first and counts last.
            let hope = prospect();
            if ready() {
                return Ok(());
            }
            hope?;
            waited = now.ok_or_else(|| Error::Timeout {
                operation,
                rank: self.seat().job_rank,
                peer: Some(peer.job_rank),
                timeout: job.timeout,
            })?;
        }
    }
}
