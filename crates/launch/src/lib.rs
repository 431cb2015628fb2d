#![doc = include_str!("../README.md")]

mod agree;
#[doc(hidden)]
pub mod auto;
mod cores;
mod error;
mod forward;
mod gpu;
mod host_comm;
mod launcher;
mod limits;
mod memory;
mod options;
pub mod profile;
mod rank;
mod ranks;

pub use headspan_comm::{Comm, Counts, Error as CommError, Op, Transfer, progress};
pub use headspan_parallel::cost::Machine;
pub use headspan_simd::Isa;
pub use headspan_tensor::{Cpu, Device};

pub use self::error::LaunchError;
pub use self::gpu::{Gpu, GpuComm};
pub use self::host_comm::HostComm;
pub use self::launcher::Launcher;
pub use self::options::{CommKind, DeviceKind, LaunchOptions};
pub use self::rank::Rank;
pub use self::ranks::Ranks;
#[doc(hidden)]
pub use self::{
    agree::{agree, all_gather_text, all_gather_values},
    cores::Cores,
    memory::{available_memory, check_memory, node_memory, peak_memory},
    rank::{host_name, processor_name},
};
