#![doc = include_str!("../README.md")]

mod arguments;
mod attention;
mod cache;
mod kernels;
mod ladder;
mod launch;
mod plan;
mod sight;
mod tensors;

pub use attention::CudaAttention;
pub use cache::CudaCache;
pub use headspan_attention::{Error, Mask, Options, Result, Tensors};
pub use headspan_cuda::Cuda;
pub use headspan_tensor::{Tensor, TensorView, bf16, f16, ndarray};
pub use ladder::Rung;
pub use plan::CudaPlan;
