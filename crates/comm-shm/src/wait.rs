//! Waiting for a peer: spin, then yield, then park.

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
/// A yield this long gave a whole time slice to another thread. Beside a program that never waits,
/// every yield would, while a parked thread runs as soon as it is woken.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// The number of waits that park at once after a slow yield.
const WAITS_WITHOUT_YIELD: u32 = 256;
/// How often a parked rank looks at its deadline, and for a failure in another group.
const PARK_FOR: Duration = Duration::from_millis(50);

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
        let hopeless = || match peer.departure.get() {
            Some(&departure) => Err(Error::PeerGone { operation, peer: peer.job_rank, departure }),
            None => Ok(()),
        };
        let hopeless = || job.check(operation).and_then(|()| hopeless());
        let abstentions = self.waits_without_yield.get();
        self.waits_without_yield.set(abstentions.saturating_sub(1));

        let mut deadline = Deadline::after(job.timeout);
        let mut waited = Duration::ZERO;
        loop {
            let yields = abstentions == 0 && waited < YIELD_FOR;
            if yields {
                thread::yield_now();
            } else {
                signal.park_unless(|| ready() || hopeless().is_err());
            }
            let now = deadline.waited();
            if yields && now.is_some_and(|now| now - waited > SLOW_YIELD) {
                self.waits_without_yield.set(WAITS_WITHOUT_YIELD);
            }
            // A peer may do its part and then leave, so its leaving is read first and counts last.
            let hope = hopeless();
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
