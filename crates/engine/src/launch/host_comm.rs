use headspan_comm::{Comm, Counts, Op, Result, Solo, Transfer};
#[cfg(feature = "mpi")]
use headspan_comm_mpi::MpiComm;
use headspan_comm_shm::ShmComm;
use headspan_tensor::{Cpu, Element};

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

    /// A number that `rank` has in common with exactly the ranks on its node.
    #[cfg_attr(not(feature = "mpi"), allow(unused_variables))]
    pub fn node_of(&self, rank: usize) -> usize {
        match self {
            Self::Solo(_) | Self::Shm(_) => 0,
            #[cfg(feature = "mpi")]
            Self::Mpi(comm) => comm.nodes()[rank],
        }
    }

    /// Of one value for each rank, those of the ranks on the node of `rank`.
    pub(crate) fn on_node<'a, T>(&self, rank: usize, values: &'a [T]) -> Vec<&'a T> {
        let neighbours = (0..self.size()).filter(|&peer| self.node_of(peer) == self.node_of(rank));
        neighbours.map(|peer| &values[peer]).collect()
    }
}

/// Implements each method by calling it on the communicator inside.
macro_rules! forward {
    ($(fn $method:ident$(<$T:ident $(, $R:ident)?>)?($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $method$(<$T: Element $(, $R)?>)?(&self, $($argument: $type),*) -> $result {
            match self {
                Self::Solo(comm) => comm.$method($($argument),*),
                Self::Shm(comm) => comm.$method($($argument),*),
                #[cfg(feature = "mpi")]
                Self::Mpi(comm) => comm.$method($($argument),*),
            }
        }
    )*};
}

impl Comm for HostComm {
    forward! {
        fn rank() -> usize;
        fn size() -> usize;
        fn local_rank() -> usize;
        fn local_size() -> usize;
        fn bytes_sent() -> u64;
        fn wait() -> Result<()>;
        fn barrier() -> Result<()>;
        fn broadcast<T>(data: &mut [T], root: usize) -> Result<()>;
        fn all_gather<T>(input: Option<&[T]>, output: &mut [T], counts: Counts<'_>) -> Result<()>;
        fn gather<T>(
            input: Option<&[T]>, output: &mut [T], counts: Counts<'_>, root: usize
        ) -> Result<()>;
        fn scatter<T>(
            input: Option<&[T]>, output: &mut [T], counts: Counts<'_>, root: usize
        ) -> Result<()>;
        fn reduce<T>(input: Option<&[T]>, output: &mut [T], op: Op, root: usize) -> Result<()>;
        fn all_reduce<T>(input: Option<&[T]>, output: &mut [T], op: Op) -> Result<()>;
        fn reduce_scatter<T>(
            input: Option<&[T]>, output: &mut [T], counts: Counts<'_>, op: Op
        ) -> Result<()>;
        fn all_to_all<T>(
            input: &[T], input_counts: Counts<'_>, output: &mut [T], output_counts: Counts<'_>
        ) -> Result<()>;
        fn send_receive<T>(send: &[T], to: usize, receive: &mut [T], from: usize) -> Result<()>;
        fn overlap<T, R>(
            transfers: &mut [Transfer<'_, Cpu, T>], work: impl FnOnce(&dyn Fn()) -> R
        ) -> Result<R>;
    }

    fn split(&self, colour: usize, key: usize) -> Result<Self> {
        match self {
            Self::Solo(comm) => comm.split(colour, key).map(Self::Solo),
            Self::Shm(comm) => comm.split(colour, key).map(Self::Shm),
            #[cfg(feature = "mpi")]
            Self::Mpi(comm) => comm.split(colour, key).map(Box::new).map(Self::Mpi),
        }
    }
}
