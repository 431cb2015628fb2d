use std::time::Duration;

use headspan_comm::Error;

/// How to run over MPI.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MpiOptions {
    /// The longest that any call may take.
    pub timeout: Duration,
    /// Is told why, on another thread, just before a missed deadline ends the process.
    pub on_abort: fn(&Error),
    /// The most elements in one MPI call, which all ranks must agree on. The default, 2²⁷, keeps
    /// the bytes within a 32-bit count too.
    pub piece: usize,
    /// The rank that the launcher gave this process, which an error names until MPI has started.
    pub launcher_rank: usize,
}

impl MpiOptions {
    /// A call that takes longer than `timeout` **ends the process** with status 1, once `on_abort`
    /// has had the error. It cannot return instead: MPI has no way to cancel a collective, and
    /// would go on using its buffers.
    pub fn abort_after(timeout: Duration, on_abort: fn(&Error)) -> Self {
        Self { timeout, on_abort, piece: 1 << 27, launcher_rank: 0 }
    }

    /// A call waits for as long as MPI does, which may be for ever.
    pub fn without_deadline() -> Self {
        Self::abort_after(Duration::MAX, |_| ())
    }
}
