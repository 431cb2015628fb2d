#![doc = include_str!("../README.md")]

mod board;
mod bytes;
mod collectives;
mod comm;
mod end;
mod group;
mod job;
mod mail;
mod mailbox;
mod round;
mod sync;
mod wait;

use std::panic::resume_unwind;
use std::thread;
use std::time::Duration;

pub use end::ShmComm;
pub use headspan_comm::{Comm, Counts, Error, Op, Result, Transfer};
pub use job::Monitor;

/// Runs `work` on `ranks` threads, each with its end of one communicator, and returns their results
/// in rank order. No rank waits longer than `timeout` for another.
///
/// # Panics
///
/// If `work` panics, once all ranks have ended; or if a thread cannot be started.
/// [`ShmComm::group`] leaves the threads to the caller.
pub fn run<R: Send>(ranks: usize, timeout: Duration, work: impl Fn(ShmComm) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = ShmComm::group(ranks, timeout)
            .into_iter()
            .map(|comm| scope.spawn(|| work(comm)))
            .collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}
