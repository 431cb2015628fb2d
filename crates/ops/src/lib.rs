#![doc = include_str!("../README.md")]

mod cpu;
mod encoded;
mod error;
mod ops;
mod precision;
mod routes;

pub use cpu::{CpuOps, CpuWeight};
pub use encoded::EncodedMatrix;
pub use error::{Error, Result};
pub use headspan_gguf::Encoding;
pub use headspan_simd::{Isa, IsaError};
pub use ops::{Matrix, Norm, Ops, Rotation, top_k_order};
pub use precision::{Activations, WeightFormat};
pub use routes::{ExpertProduct, Routes};
