#![doc = include_str!("../README.md")]
// Register tiles are indexed arrays: the loops unroll, and iterators' closures might not inline.
#![allow(clippy::needless_range_loop)]

mod arch;
// Like `panel`, for `headspan-ops` alone.
#[doc(hidden)]
pub mod bytes;
mod exp;
mod isa;
mod pairs;
// For `headspan-ops` alone, which pins this exact version: the layouts change with the kernels.
#[doc(hidden)]
pub mod panel;
mod product;
mod transpose;
mod vector;

pub use arch::{Portable, is_amd, prefetch};
pub use exp::exp_each;
pub use isa::{Isa, IsaError, Target};
pub use pairs::{pair_columns, pair_product, pair_rows, round_to_bf16};
pub use product::{Factor, MAX_VECTORS, Update, prefetching_product, product, product_width};
pub use transpose::{transpose, transpose_square};
pub use vector::{BLOCK_BYTES, MAX_LANES, Real, Simd, Token, Vector, Widen};
