//! Attention on a GPU as one call.

use headspan_attention::{Attention, Call, Options, Result, Storage, Tensors};
use headspan_cuda::Cuda;
use headspan_tensor::Tensor;

use crate::CudaAttention;

impl CudaAttention {
    /// Computes `softmax(scale · Q Kᵀ + mask) V` on tensors in this GPU's memory: f64 from f64, and
    /// f32 from every other type. The [crate's front page](crate) has an example.
    ///
    /// It plans each call anew. The [`Attention`] trait reuses a plan, and has the KV cache.
    ///
    /// # Errors
    /// If the shapes and the options do not go together, or the GPU fails.
    pub fn compute<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        tensors: &Tensors<Cuda, Q, K>,
        options: &Options,
    ) -> Result<Tensor<Cuda, Q::Accumulator>> {
        let shapes = tensors.shapes()?;
        let problem = options.problem(shapes)?;
        options.check_exact_mask(shapes)?;
        let (gpu, plan) = (self.device().clone(), self.plan(&problem)?);
        tensors
            .attend_with(&gpu, &problem, |Call { q, k, v, out }| self.attend(&plan, q, k, v, out))
    }
}
