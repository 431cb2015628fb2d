//! Telling a slow rank from a stalled one.
//!
//! A deadline alone cannot: both keep their peers waiting. So a rank may *share its progress*, by
//! a method of its transport, and every deadline of the job then starts afresh whenever its thread
//!
//! - gets past a wait for a peer,
//! - uses CPU time inside [`at_work`], or
//! - is inside [`excused`].
//!
//! A thread that sleeps, is deadlocked or waits for a disk that never answers does none of these,
//! and nor does a paused process. Kernels need no hooks, and pay nothing.
//!
//! ```
//! use headspan_comm::progress;
//!
//! let sum = progress::at_work(|| (0..1000_u32).sum::<u32>());
//! progress::excused(|| println!("{sum}"));
//! ```

mod clock;
pub(crate) mod pulse;

use pulse::{Mode, in_mode};

/// Runs `work`, during which the CPU time of this thread counts as progress. Only Linux tells that
/// time. Leave out code that spins while it waits, as for a GPU.
pub fn at_work<R>(work: impl FnOnce() -> R) -> R {
    in_mode(Mode::AtWork, work)
}

/// Runs `wait`, which depends on something outside the job, such as the reader of a pipe. It
/// counts as progress for as long as it takes.
pub fn excused<R>(wait: impl FnOnce() -> R) -> R {
    in_mode(Mode::Excused, wait)
}
