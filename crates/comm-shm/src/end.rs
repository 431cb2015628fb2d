//! What one rank keeps to itself.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, thread};

use headspan_comm::transport::{Member, Pulse};
use headspan_comm::{Departure, Error, Result};

use crate::bytes::Block;
use crate::group::{Group, Seat};
use crate::job::{Job, Monitor};
use crate::mailbox::Desk;
use crate::sync::{OnDrop, Yielding};

/// One thread's end of a communicator in shared memory. Dropping it tells the peers that the rank
/// has left.
pub struct ShmComm {
    pub(crate) member: Member,
    pub(crate) group: Arc<Group>,
    /// The number of rounds that this rank has posted.
    pub(crate) rounds: Cell<u64>,
    /// Whether this rank is inside [`lending`](Self::lending).
    is_in_call: Cell<bool>,
    pub(crate) yielding: Yielding,
    pub(crate) desk: RefCell<Desk>,
    pub(crate) block: Box<RefCell<Block>>,
}

impl ShmComm {
    /// The ends of a new communicator in rank order, to be moved to one thread each. No rank waits
    /// longer than `timeout` for another.
    pub fn group(ranks: usize, timeout: Duration) -> Vec<Self> {
        let group = Group::new(Arc::new(Job::new(ranks, timeout)), 0..ranks);
        (0..ranks).map(|rank| Self::new(Member::new(rank, ranks), Arc::clone(&group))).collect()
    }

    /// A view of this communicator's job that outlives it.
    pub fn monitor(&self) -> Monitor {
        Monitor(Arc::clone(&self.group.job))
    }

    /// From now on, [progress](headspan_comm::progress) on the calling thread restarts the deadline
    /// of every rank that waits. Call it once, on this rank's thread.
    pub fn share_progress(&self) {
        self.group.job.follow(Pulse::of_this_thread());
    }

    pub(crate) fn new(member: Member, group: Arc<Group>) -> Self {
        Self {
            desk: RefCell::new(Desk::new(member.size())),
            member,
            group,
            rounds: Cell::new(0),
            is_in_call: Cell::new(false),
            yielding: Yielding::default(),
            block: Box::default(),
        }
    }

    pub(crate) fn seat(&self) -> &Seat {
        &self.group.seats[self.member.rank()]
    }

    /// Fails unless a call may begin. After a failure the ranks no longer take turns, and nor would
    /// they if overlapped work, or a `tracing` subscriber, made one call inside another.
    pub(crate) fn check_ready(&self, operation: &'static str) -> Result<()> {
        if self.is_in_call.get() {
            let reason = "another call on this communicator has not returned".into();
            return Err(Error::Transport { operation, reason });
        }
        self.group.job.check(operation)
    }

    /// Runs the part of a call in which this rank lends buffers, and takes them back if that fails
    /// or panics.
    pub(crate) fn lending<R>(
        &self,
        operation: &'static str,
        call: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        self.check_ready(operation)?;
        self.is_in_call.set(true);
        let _leave = OnDrop(|| self.is_in_call.set(false));
        let on_panic = OnDrop(|| {
            let (peer, departure) = (self.seat().job_rank, Departure::Panicked);
            self.group.fail(Error::PeerGone { operation, peer, departure });
        });
        let outcome = call();
        mem::forget(on_panic);
        outcome.inspect_err(|error| self.group.fail(error.clone()))
    }

    pub(crate) fn mismatch(
        &self,
        call: impl ToString,
        peer: usize,
        peer_call: impl ToString,
    ) -> Error {
        Error::Mismatch {
            rank: self.seat().job_rank,
            call: call.to_string(),
            peer: self.group.seats[peer].job_rank,
            peer_call: peer_call.to_string(),
        }
    }
}

impl Drop for ShmComm {
    fn drop(&mut self) {
        let departure = if thread::panicking() { Departure::Panicked } else { Departure::Returned };
        self.seat().departure.get_or_init(|| departure);
        self.group.wake_all();
    }
}

impl fmt::Debug for ShmComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShmComm").field("member", &self.member).finish_non_exhaustive()
    }
}
