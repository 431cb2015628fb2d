#![doc = include_str!("../README.md")]

mod arguments;
mod attention;
mod cache;
mod kernels;
mod ladder;
mod launch;
mod plan;
mod sight;

pub use attention::CudaAttention;
pub use cache::CudaCache;
pub use ladder::Rung;
pub use plan::CudaPlan;
