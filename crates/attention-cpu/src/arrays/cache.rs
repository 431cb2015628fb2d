//! A KV cache behind one call on arrays.

use headspan_attention::{
    Attention, CacheShape, Error, Extension, HostCache, Options, Order, Output, Problem, Result,
    Sequence, Shapes,
};
use headspan_tensor::{Cpu, DType, Device};
use ndarray::{Array, RemoveAxis};

use super::input::{Batch, Input};
use super::output;
use crate::CpuAttention;

/// The keys and values that one layer has seen so far, for each sequence of a batch.
///
/// It takes its batch size, heads and widths from the first call of
/// [`compute_cached`](CpuAttention::compute_cached), and grows without moving what it holds.
#[derive(Debug)]
pub struct KvCache {
    dtype: DType,
    lengths: Vec<usize>,
    pages: Option<HostCache>,
}

impl KvCache {
    /// An empty cache that stores f32, f16, bf16, or i8 with scales.
    pub const fn new(dtype: DType) -> Self {
        Self { dtype, lengths: Vec::new(), pages: None }
    }

    /// The number of tokens that each sequence holds.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// Keeps at most the first `tokens` of a sequence. With 0, its place is free for a new one.
    pub fn truncate(&mut self, sequence: usize, tokens: usize) {
        if let (Some(pages), Some(length)) = (&mut self.pages, self.lengths.get_mut(sequence)) {
            *length = tokens.min(*length);
            pages.truncate(sequence, *length);
        }
    }

    /// The new tokens' queries on the cached keys and their own.
    fn problem(&self, shapes: Shapes, options: &Options) -> Result<Problem> {
        if options.key_part.is_some() {
            return Err(Error::Unsupported("a key part together with a cache".into()));
        }
        Error::check_eq("the number of tokens of k", shapes.k[2], shapes.q[2])?;
        if self.pages.is_some() {
            Error::check_eq("the batch size of q", shapes.q[0], self.lengths.len())?;
        }
        // The mask is about all the keys, so it is checked once they are counted.
        let mut unmasked = options.clone();
        let mask = std::mem::take(&mut unmasked.mask);
        let mut problem = unmasked.problem(shapes)?.with_mask(mask);
        for sequence in &mut problem.sequences {
            let Sequence { id, total_queries: new, total_keys, .. } = *sequence;
            Error::check_eq("a number of new keys in `lengths`", total_keys, new)?;
            *sequence = Sequence::whole(id, new, self.lengths.get(id).unwrap_or(&0) + new);
        }
        let keys = problem.sequences.iter().map(|sequence| sequence.total_keys).max().unwrap_or(0);
        options.check_exact_mask(Shapes {
            k: [shapes.k[0], shapes.k[1], keys, shapes.k[3]],
            ..shapes
        })?;
        problem.validate_with(Extension::ALL)?;
        Ok(problem)
    }
}

impl CpuAttention {
    /// Appends the keys and values of some new tokens to `cache`, and computes their queries'
    /// attention on all that it then holds. [`Options::lengths`] may give each sequence its own
    /// number of new tokens.
    ///
    /// ```
    /// use headspan_attention_cpu::ndarray::Array3;
    /// use headspan_attention_cpu::{CpuAttention, DType, KvCache, Mask, Options};
    ///
    /// let (mut kernel, mut cache) = (CpuAttention::default(), KvCache::new(DType::F16));
    /// let causal = Options::new(Mask::causal());
    /// // [heads, tokens, dim]: a prompt of 5 tokens whose values are 0, then one at a time.
    /// let prompt = Array3::<f32>::zeros((2, 5, 16));
    /// kernel.compute_cached(&mut cache, &prompt, &prompt, &prompt, &causal)?;
    /// for step in 1..=3 {
    ///     let (zeros, ones) = (Array3::zeros((2, 1, 16)), Array3::ones((2, 1, 16)));
    ///     let result = kernel.compute_cached(&mut cache, &zeros, &zeros, &ones, &causal)?;
    ///     assert!((result[[0, 0, 0]] - step as f32 / (5 + step) as f32).abs() < 1e-6);
    /// }
    /// assert_eq!(cache.lengths(), [8]);
    /// # Ok::<(), headspan_attention_cpu::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the shapes do not go with each other, the options or the cache, or memory runs out. The
    /// cache then holds what it held before.
    pub fn compute_cached<'a, D: RemoveAxis>(
        &mut self,
        cache: &mut KvCache,
        q: impl Into<Input<'a, f32, D>>,
        k: impl Into<Input<'a, f32, D>>,
        v: impl Into<Input<'a, f32, D>>,
        options: &Options,
    ) -> Result<Array<f32, D>> {
        let (q, k, v) = (q.into(), k.into(), v.into());
        let shapes = Shapes::new(q.values.shape(), k.values.shape(), v.values.shape())?;
        let (problem, q_shape) = (cache.problem(shapes, options)?, q.values.raw_dim());
        let (heads, plan) = (problem.heads, self.plan(&problem)?);
        let (q, k, v) = (Batch::new(q, true)?, Batch::new(k, true)?, Batch::new(v, true)?);
        let mut rows = self.cpu.zeros(problem.rows().saturating_mul(heads.value_dim))?;

        let pages = match &mut cache.pages {
            Some(pages) => pages,
            none => {
                let pages = self.cache(CacheShape { layers: 1, heads, dtype: cache.dtype })?;
                cache.lengths = vec![0; shapes.q[0]];
                none.insert(pages)
            }
        };
        let cached = pages.shape().heads;
        Error::check_eq("the number of heads of k", heads.kv, cached.kv)?;
        Error::check_eq("the width of k", heads.key_dim, cached.key_dim)?;
        Error::check_eq("the width of v", heads.value_dim, cached.value_dim)?;
        self.reserve(pages, &plan)?;
        self.append(pages, 0, &plan, k.operand(), v.operand())?;
        let out = Output::<Cpu, f32>::new(&mut rows).in_order(Order::HeadMajor);
        self.attend_cached(pages, 0, &plan, q.operand(), out)?;

        let result = output::padded(&self.cpu, &problem, rows, q_shape, heads.value_dim, 0.0)?;
        for sequence in &problem.sequences {
            cache.lengths[sequence.id] = sequence.total_keys;
        }
        Ok(result)
    }
}
