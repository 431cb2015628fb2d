//! Waiting for a peer: spin, then yield, then park.

use std::time::Duration;
use std::{hint, thread};

use headspan_comm::transport::{Deadline, Pulse, waiting};
use headspan_comm::{Error, Result};

use crate::end::ShmComm;
use crate::job::LOOK_EVERY;
use crate::sync::Signal;

/// Spins before the first yield: a few microseconds, the usual gap between ranks with equal work.
const SPINS: usize = 128;
/// How long to go on yielding. Waking a parked thread takes tens of microseconds, which a wait of
/// this length no longer notices.
const YIELD_FOR: Duration = Duration::from_millis(1);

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
        Pulse::while_waiting(|| self.wait_long(operation, peer, signal, &ready))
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
        let mut may_yield = self.yielding.begin_wait();

        let mut deadline = Deadline::after(job.timeout);
        let (mut waited, mut progress) = (Duration::ZERO, job.known_progress());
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
            if (waited > LOOK_EVERY || now.is_none()) && job.has_progressed(&mut progress) {
                (deadline, may_yield) = (Deadline::after(job.timeout), false);
                continue;
            }
            waited = now.ok_or_else(|| Error::Timeout {
                operation,
                rank: self.seat().job_rank,
                peer: Some(peer.job_rank),
                timeout: job.timeout,
            })?;
        }
    }
}
