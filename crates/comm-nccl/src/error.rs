use crate::Version;

/// Why ranks could not get their GPUs, or could not join them. But for [`Comm`](Self::Comm), all
/// ranks fail alike, before any has started NCCL, and the host communicator stays usable.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// A rank could not open its GPU.
    #[error("{}{reason}", on(*rank))]
    NoGpu {
        /// The lowest such rank, unless all give the same reason.
        rank: Option<usize>,
        /// What went wrong there.
        reason: String,
    },
    /// A rank could not load NCCL.
    #[error("{}{reason}", on(*rank))]
    NoLibrary {
        /// The lowest such rank, unless all give the same reason.
        rank: Option<usize>,
        /// What went wrong there.
        reason: String,
    },
    /// Two ranks have loaded different versions, which cannot talk to each other.
    #[error("the ranks disagree on NCCL: rank 0 has {first}, but rank {rank} has {other}")]
    Versions {
        /// That of rank 0.
        first: Version,
        /// The lowest rank that differs.
        rank: usize,
        /// Its version.
        other: Version,
    },
    /// Two ranks have one GPU and one `NCCL_HOSTID`.
    #[error(
        "ranks {first} and {second} have the same GPU, which NCCL refuses unless they are \
         processes with different values of NCCL_HOSTID"
    )]
    SharedGpu {
        /// The lower of the two.
        first: usize,
        /// The higher.
        second: usize,
    },
    /// Rank 0 could not open the port at which the ranks meet.
    #[error("NCCL could not make a unique id on rank 0: {reason}")]
    NoId {
        /// What NCCL said.
        reason: String,
    },
    /// The host communicator failed, or NCCL did while it started.
    #[error(transparent)]
    Comm(#[from] headspan_comm::Error),
}

fn on(rank: Option<usize>) -> String {
    rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default()
}
