#![doc = include_str!("../README.md")]

mod card;
mod device;
mod driver;
mod event;
mod kernel;
mod memory;
mod ops;
mod program;
mod replay;
mod stopwatch;
mod tensor_map;

pub use card::{Capability, Card};
pub use device::Cuda;
pub use event::Event;
pub use kernel::{Argument, Kernel, Launch};
pub use memory::{CudaBuffer, CudaSlice};
pub use ops::{CudaOps, CudaWeight, cublas_version};
pub use program::{Compiled, Program, nvrtc_version};
pub use stopwatch::Stopwatch;
pub use tensor_map::TensorMap;
