use headspan_comm::{Comm, Counts, Op, Result, Solo, Transfer};
#[cfg(feature = "mpi")]
use headspan_comm_mpi::MpiComm;
use headspan_comm_shm::ShmComm;
use headspan_tensor::{Cpu, Element};

use crate::forward::forward;

/// Any communicator of host memory, so that the code above it is compiled once.
#[derive(Debug)]
#[non_exhaustive]
pub enum HostComm {
    /// One rank.
    Solo(Solo),
    /// Threads of this process.
    Shm(ShmComm),
    /// Processes of an MPI job.
    #[cfg(feature = "mpi")]
    Mpi(Box<MpiComm>),
}

impl HostComm {
    /// The transport's name: `solo`, `shm` or `mpi`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Solo(_) => "solo",
            Self::Shm(_) => "shm",
            #[cfg(feature = "mpi")]
            Self::Mpi(_) => "mpi",
        }
    }

    /// Lets the [progress](crate::progress) of this thread restart the ranks' deadlines.
    pub(crate) fn share_progress(&self) -> Result<()> {
        match self {
            Self::Solo(_) => {}
            Self::Shm(comm) => comm.share_progress(),
            #[cfg(feature = "mpi")]
            Self::Mpi(comm) => comm.share_progress()?,
        }
        Ok(())
    }

    /// The lowest rank on the node of `rank`.
    #[cfg_attr(not(feature = "mpi"), allow(unused_variables))]
    #[doc(hidden)]
    pub fn node_of(&self, rank: usize) -> usize {
        match self {
            Self::Solo(_) | Self::Shm(_) => 0,
            #[cfg(feature = "mpi")]
            Self::Mpi(comm) => comm.nodes()[rank],
        }
    }

    /// Of one value for each rank, those of the ranks on the node of `rank`.
    #[doc(hidden)]
    pub fn on_node<'a, T>(&self, rank: usize, values: &'a [T]) -> Vec<&'a T> {
        let neighbours = (0..self.size()).filter(|&peer| self.node_of(peer) == self.node_of(rank));
        neighbours.map(|peer| &values[peer]).collect()
    }
}

/// Evaluates `$call` with `$comm` bound to the communicator inside.
macro_rules! inside {
    ($outer:expr, $comm:ident => $call:expr) => {
        match $outer {
            Self::Solo($comm) => $call,
            Self::Shm($comm) => $call,
            #[cfg(feature = "mpi")]
            Self::Mpi($comm) => $call,
        }
    };
}

impl Comm for HostComm {
    forward!(Cpu, inside);

    fn split(&self, colour: usize, key: usize) -> Result<Self> {
        match self {
            Self::Solo(comm) => comm.split(colour, key).map(Self::Solo),
            Self::Shm(comm) => comm.split(colour, key).map(Self::Shm),
            #[cfg(feature = "mpi")]
            Self::Mpi(comm) => comm.split(colour, key).map(Box::new).map(Self::Mpi),
        }
    }
}
