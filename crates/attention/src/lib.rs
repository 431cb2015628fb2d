#![doc = include_str!("../README.md")]

mod algorithm;
mod blocks;
mod dense;
mod error;
mod exported;
mod extension;
mod host_cache;
mod kernel;
mod mask;
mod merge;
mod operand;
mod options;
mod partial;
mod positions;
mod problem;
mod serial;
pub mod streams;
mod tensors;

pub use algorithm::Algorithm;
pub use blocks::BlockLayout;
pub use dense::{DenseMask, DenseRow, DenseValues};
pub use error::{Error, Result};
pub use exported::ExportedLayer;
pub use extension::Extension;
pub use host_cache::{CachePage, HostCache};
pub use kernel::{Attention, CacheShape};
pub use mask::{Interval, Mask};
pub use merge::{Mass, merge};
pub use operand::{Accumulator, Layout, Operand, Order, Output, Scales, Storage};
pub use options::{Options, Shapes};
pub use partial::{PartialResult, partial_len};
pub use positions::Positions;
pub use problem::{Heads, Problem, Rows, Sequence};
pub use serial::Serial;
pub use tensors::{Call, Tensors};
