//! What the ranks share, and the rule that makes it safe to lend them buffers.
//!
//! A rank lends a buffer by publishing its address, and normally stays in the call until its peers
//! are done with it. A rank that fails cannot wait for that, so:
//!
//! - a peer touches lent memory only inside [`Seat::borrow`], which raises the peer's `borrowing`
//!   flag and *then* checks that the job has not failed;
//! - a failing rank records the failure and *then* waits for every `borrowing` flag to drop.
//!
//! One of the two sees the other, so after [`Group::fail`] no peer touches the rank's buffers again.
//! That wait needs no deadline, since a borrower only copies.

use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use headspan_comm::{Departure, Error, Result};

use crate::board::Board;
use crate::job::Job;
use crate::mailbox::Mailbox;
use crate::sync::{OnDrop, Padded, Signal};

/// One communicator.
pub(crate) struct Group {
    pub(crate) job: Arc<Job>,
    pub(crate) seats: Box<[Seat]>,
}

/// What one rank shows to its peers in a group.
pub(crate) struct Seat {
    /// The rank's number in the original communicator, for messages.
    pub(crate) job_rank: usize,
    pub(crate) board: Board,
    pub(crate) mailbox: Padded<Mailbox>,
    /// Raised when the board or the mailbox changes.
    pub(crate) changed: Padded<Signal>,
    pub(crate) departure: OnceLock<Departure>,
    /// Where a split leaves this rank's new group.
    pub(crate) offspring: Mutex<Option<Arc<Group>>>,
    borrowing: Padded<AtomicBool>,
}

impl Group {
    pub(crate) fn new(job: Arc<Job>, job_ranks: impl ExactSizeIterator<Item = usize>) -> Arc<Self> {
        let size = job_ranks.len();
        let seat = |job_rank| Seat {
            job_rank,
            board: Board::new(size),
            mailbox: Padded(Mailbox::new(size)),
            changed: Padded::default(),
            departure: OnceLock::new(),
            offspring: Mutex::default(),
            borrowing: Padded::default(),
        };
        Arc::new(Self { job, seats: job_ranks.map(seat).collect() })
    }

    /// Fails the job, and takes back whatever the calling rank has lent.
    pub(crate) fn fail(&self, error: Error) {
        self.job.failure.get_or_init(|| error);
        fence(SeqCst);
        self.wake_all();
        for seat in &self.seats {
            while seat.borrowing.0.load(SeqCst) {
                thread::yield_now();
            }
        }
    }

    pub(crate) fn wake_all(&self) {
        fence(SeqCst);
        self.seats.iter().for_each(|seat| seat.changed.0.raise());
    }
}

impl Seat {
    /// Runs `copy`, during which the buffers that peers have lent stay alive. It must not wait.
    pub(crate) fn borrow(
        &self,
        job: &Job,
        operation: &'static str,
        copy: impl FnOnce(),
    ) -> Result<()> {
        self.borrowing.0.store(true, Release);
        let _done = OnDrop(|| self.borrowing.0.store(false, Release));
        fence(SeqCst);
        job.check(operation).map(|()| copy())
    }
}
