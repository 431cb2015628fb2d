//! Starting ranks: as threads of this process, or as its place in an MPI job.
//!
//! ```
//! use headspan_comm::{Comm, Op};
//! use headspan_engine::launch::{LaunchError, LaunchOptions, Ranks};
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
mod options;
mod rank;
mod ranks;

pub(crate) use self::agree::all_gather_values;
pub use self::agree::{agree, all_gather_text};
pub use self::cores::Cores;
pub use self::error::LaunchError;
pub use self::gpu::{Gpu, GpuComm};
pub use self::host_comm::HostComm;
pub use self::launcher::Launcher;
pub use self::limits::available_memory;
pub use self::options::{CommKind, DeviceKind, LaunchOptions};
pub use self::rank::{Rank, host_name};
pub use self::ranks::Ranks;
