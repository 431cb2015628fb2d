#![doc = include_str!("../README.md")]
// Register tiles are indexed arrays: the loops unroll, and iterators' closures might not inline.
#![allow(clippy::needless_range_loop)]

mod aligned;
mod arrays;
mod call;
mod decode;
mod flash;
mod kernel;
mod partial;
mod sight;
mod softmax;
mod source;
mod standard;
mod stripe;
mod tree;

pub use arrays::{Input, KvCache, Partial, quantise};
pub use headspan_attention::{
    Accumulator, Algorithm, Attention, BlockLayout, CacheShape, DenseMask, DenseValues, Error,
    Extension, Heads, HostCache, Layout, Mask, Operand, Options, Order, Output, Problem, Result,
    Storage,
};
pub use headspan_simd::{Isa, IsaError};
pub use headspan_tensor::{Cpu, DType, Element, bf16, f16};
pub use kernel::CpuAttention;
pub use ndarray;
pub use sight::{MaskElement, MaskView};
pub use source::Stored;

/// The keys in a tile, and the bits of a [`sight::Keys`]. Tiles start at multiples of this, whatever
/// the queries, so that a row's sums never depend on its neighbours.
const TILE: usize = headspan_attention::streams::TILE;
