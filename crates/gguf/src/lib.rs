#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

// For the kernels of `headspan-ops`, which pins this exact version.
#[doc(hidden)]
pub mod block;
mod container;
mod encoding;
mod error;
mod header;
mod input;
mod metadata;

pub use container::Gguf;
pub use encoding::{DecodeError, Encoding};
pub use error::{Error, Fault};
pub use header::TensorInfo;
pub use metadata::Metadata;
