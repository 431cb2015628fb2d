#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod attend;
mod capacity;
pub mod cost;
mod error;
mod grid;
mod partition;
mod ring;
mod shares;
mod step;
mod strategy;
mod wire;

pub use attend::{Call, SplitAttention};
pub use capacity::Capacity;
pub use error::{Error, Result};
pub use grid::Grid;
pub use headspan_attention::{Mask, Options, Problem, Tensors};
pub use headspan_tensor::{Tensor, ndarray};
pub use partition::Partition;
pub use shares::Shares;
pub use step::{Chunk, Rounder, Step, StepLayout};
pub use strategy::{GridShape, Split, Strategy, Work};
