use std::time::Duration;

use headspan_simd::IsaError;

use crate::Launcher;

pub(crate) const NO_MPI: &str = "this build has no MPI; make one with `--features mpi`";

/// Why ranks could not start, or did not end well.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// There are too few or too many ranks or threads.
    #[error("{option} must be from 1 to {most}, not {actual}")]
    Range {
        /// The option.
        option: &'static str,
        /// Its value.
        actual: usize,
        /// Its limit.
        most: usize,
    },
    /// The deadline is zero.
    #[error("--timeout must be above zero")]
    ZeroTimeout,
    /// NCCL was asked to join CPUs.
    #[error("--comm nccl joins GPUs, so it needs --device cuda")]
    NcclOnCpu,
    /// MPI was asked to join threads.
    #[error("--ranks starts threads, which cannot use --comm mpi: use mpirun -np N")]
    MpiOnThreads,
    /// MPI was asked for, and the feature `mpi` is off.
    #[error("--comm mpi: {NO_MPI}")]
    NoMpi,
    /// The CPU lacks the instruction set asked for.
    #[error(transparent)]
    Isa(#[from] IsaError),
    /// A launcher started processes that did not find each other.
    #[error("{launcher}, but the communicator has {size}: {remedy}")]
    LauncherMismatch {
        /// What the launcher says.
        launcher: Launcher,
        /// The number of processes in the communicator.
        size: usize,
        /// The likely cause, and what to change.
        remedy: &'static str,
    },
    /// Two ranks were started differently.
    #[error("the ranks disagree on {what}: rank 0 has {first}, but rank {rank} has {other}")]
    Disagreement {
        /// What differs.
        what: String,
        /// Its value on rank 0.
        first: String,
        /// The lowest rank that differs.
        rank: usize,
        /// Its value there.
        other: String,
    },
    /// A rank's thread could not be started.
    #[error("cannot start a thread for rank {rank}: {reason}")]
    Thread {
        /// The rank.
        rank: usize,
        /// What the operating system said.
        reason: std::io::Error,
    },
    /// A rank panicked.
    #[error("rank {rank} panicked: {message}")]
    Panicked {
        /// The rank.
        rank: usize,
        /// The panic's message.
        message: String,
    },
    /// A rank did not end.
    #[error("rank {rank} was still running {timeout:?} after rank 0 had finished")]
    Stalled {
        /// The rank.
        rank: usize,
        /// How long it was waited for.
        timeout: Duration,
    },
    /// The ranks could not get their GPUs, or could not join them with NCCL.
    #[error(transparent)]
    Gpu(#[from] headspan_comm_nccl::StartError),
    /// Communication failed.
    #[error(transparent)]
    Comm(#[from] headspan_comm::Error),
    /// The device failed.
    #[error(transparent)]
    Device(#[from] headspan_tensor::Error),
}
