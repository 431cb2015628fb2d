#![doc = include_str!("../README.md")]

mod card;
mod device;
mod driver;
mod kernel;
mod memory;
mod ops;
mod program;
mod replay;
mod stopwatch;

pub use card::{Capability, Card};
pub use cudarc;
pub use device::Cuda;
pub use driver::check;
pub use kernel::{Kernel, Launch};
pub use memory::{CudaBuffer, CudaSlice};
pub use ops::{CudaOps, CudaWeight, cublas_version};
pub use program::{Compiled, Program, nvrtc_version};
pub use stopwatch::Stopwatch;
