//! Starting ranks: as threads of this process, or as its place in an MPI job.
//!
//! ```
//! use headspan_engine::launch::{Comm, LaunchError, LaunchOptions, Op, Ranks};
//!
//! let mut options = LaunchOptions::default();
//! options.ranks = Some(3);
//! let count = Ranks::run(&options, |rank| {
//!     let mut count = [1_u32];
//!     rank.comm.all_reduce(None, &mut count[..], Op::Sum)?;
//!     Ok::<_, LaunchError>(count[0])
//! })?;
//! assert_eq!(count, Some(3));
//! # Ok::<(), LaunchError>(())
//! ```

mod agree;
mod cores;
mod error;
mod forward;
mod gpu;
mod host_comm;
mod launcher;
mod limits;
mod memory;
mod options;
mod rank;
mod ranks;

pub use headspan_comm::{Comm, Counts, Error as CommError, Op, Transfer};
pub use headspan_parallel::cost::Machine;
pub use headspan_simd::Isa;
pub use headspan_tensor::{Cpu, Device};

pub(crate) use self::agree::all_gather_values;
pub use self::error::LaunchError;
pub use self::gpu::{Gpu, GpuComm};
pub use self::host_comm::HostComm;
pub use self::launcher::Launcher;
pub(crate) use self::memory::{check_memory, peak_memory};
pub use self::options::{CommKind, DeviceKind, LaunchOptions};
pub use self::rank::Rank;
pub use self::ranks::Ranks;
#[doc(hidden)]
pub use self::{
    agree::{agree, all_gather_text},
    cores::Cores,
    memory::available_memory,
    rank::host_name,
};
