#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

// For the kernels of `headspan-ops`, which pins this exact version.
#[doc(hidden)]
pub mod block;
mod encoding;

pub use encoding::{DecodeError, Encoding};
