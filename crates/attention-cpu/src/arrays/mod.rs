//! Attention over `ndarray` arrays.

mod cache;
mod input;
mod output;

use headspan_attention::{
    Accumulator, Attention, Error, Options, Order, Output, Problem, Result, Shapes, Storage,
};
use headspan_tensor::{Cpu, DType, Device};
use ndarray::{Array, ArrayRef, Axis, Dimension, RemoveAxis};

pub use self::cache::KvCache;
use self::input::Batch;
pub use self::input::{Input, quantise};
use crate::sight::{Dense, MaskView};
use crate::source::Stored;
use crate::{Algorithm, CpuAttention};

/// A result on some of the keys, which can be merged with the results on the others.
#[derive(Debug, Clone, PartialEq)]
pub struct Partial<A, D: Dimension> {
    /// Shaped like the queries, with the values' width last.
    pub values: Array<A, D>,
    /// For each row, the natural logarithm of its softmax's denominator: −∞ if it saw no key.
    pub log_sum_exp: Array<A, D::Smaller>,
}

impl<A: Accumulator, D: Dimension> Partial<A, D> {
    /// Merges in the same queries' result on other keys.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        fn standard<A: Clone, D: Dimension>(array: &mut Array<A, D>) -> &mut [A] {
            if !array.is_standard_layout() {
                *array = array.as_standard_layout().into_owned();
            }
            array.as_slice_mut().unwrap_or_default()
        }
        for (&actual, &expected) in other.values.shape().iter().zip(self.values.shape()) {
            Error::check_eq("an axis of the other partial result", actual, expected)?;
        }
        headspan_attention::merge(
            standard(&mut self.values),
            standard(&mut self.log_sum_exp),
            other.values.as_standard_layout().as_slice().unwrap_or_default(),
            other.log_sum_exp.as_standard_layout().as_slice().unwrap_or_default(),
        )
    }
}

/// The arguments of one call, checked against each other.
struct Checked<'a, Q, K> {
    q: Batch<'a, Q>,
    k: Batch<'a, K>,
    v: Batch<'a, K>,
    /// The mask that the caller has lent, unless the problem has a copy of it.
    lent: Option<Dense<'a>>,
    shapes: Shapes,
    problem: Problem,
}

impl CpuAttention {
    /// Computes `softmax(scale · Q Kᵀ + mask) V`: f64 from f64, and f32 from every other type.
    ///
    /// Arrays are `[batch, heads, tokens, dim]`, and the first two axes may be left out. Any other
    /// order is a view away. Here the tokens come first, and the second sequence is padded:
    ///
    /// ```
    /// use headspan_attention_cpu::ndarray::{Array4, s};
    /// use headspan_attention_cpu::{CpuAttention, Mask, Options};
    ///
    /// // [batch, tokens, heads, dim]
    /// let mut x = Array4::<f32>::ones((2, 10, 4, 8));
    /// x.slice_mut(s![1, 6.., .., ..]).fill(f32::NAN);
    /// let x = x.view().permuted_axes([0, 2, 1, 3]);
    ///
    /// let padded = Options::new(Mask::none().with_key_lengths([10, 6]));
    /// let result = CpuAttention::default().compute(x, x, x, &padded)?;
    /// let result = result.permuted_axes([0, 2, 1, 3]);
    /// assert!(result.slice(s![1, ..6, .., ..]).iter().all(|mean| (mean - 1.0).abs() < 1e-6));
    /// # Ok::<(), headspan_attention_cpu::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the shapes and the options do not go together, or the result does not fit in memory. A
    /// dense mask that is too large is an error only with [`Options::exact_mask`].
    pub fn compute<'a, Q: Stored, K: Stored<Accumulator = Q::Accumulator>, D: RemoveAxis>(
        &mut self,
        q: impl Into<Input<'a, Q, D>>,
        k: impl Into<Input<'a, K, D>>,
        v: impl Into<Input<'a, K, D>>,
        options: &Options,
    ) -> Result<Array<Q::Accumulator, D>> {
        self.compute_new(q.into(), [k.into(), v.into()], None, options)
    }

    /// Like [`compute`](Self::compute), with a dense mask or a bias that is borrowed, not copied.
    ///
    /// ```
    /// use headspan_attention_cpu::ndarray::{Array3, Array4};
    /// use headspan_attention_cpu::{CpuAttention, Options, f16};
    ///
    /// let (q, k) = (Array4::<f32>::zeros((2, 3, 5, 8)), Array4::<f32>::zeros((2, 3, 5, 8)));
    /// let v = Array4::from_shape_fn((2, 3, 5, 8), |(_, _, token, _)| token as f32);
    /// // [heads, queries, keys], for the whole batch: head `h` prefers key `h`.
    /// let bias = Array3::from_shape_fn((3, 5, 5), |(head, _, key)| {
    ///     f16::from_f32(if key == head { 30.0 } else { 0.0 })
    /// });
    ///
    /// let result = CpuAttention::default().compute_masked(&q, &k, &v, &bias, &Options::default())?;
    /// assert!((result[[1, 2, 0, 0]] - 2.0).abs() < 1e-6);
    /// # Ok::<(), headspan_attention_cpu::Error>(())
    /// ```
    ///
    /// # Errors
    /// Also if the mask does not broadcast to the scores, or `options` has a dense mask too.
    pub fn compute_masked<
        'a,
        'm: 'a,
        Q: Stored,
        K: Stored<Accumulator = Q::Accumulator>,
        D: RemoveAxis,
    >(
        &mut self,
        q: impl Into<Input<'a, Q, D>>,
        k: impl Into<Input<'a, K, D>>,
        v: impl Into<Input<'a, K, D>>,
        mask: impl Into<MaskView<'m>>,
        options: &Options,
    ) -> Result<Array<Q::Accumulator, D>> {
        self.compute_new(q.into(), [k.into(), v.into()], Some(mask.into()), options)
    }

    /// Like [`compute_masked`](Self::compute_masked), but the mask is optional, and the result is
    /// rounded into `out`, which may have any floating-point type and any strides.
    ///
    /// The kernel writes straight to an `out` of the type that `compute` returns, if that is dense
    /// with either heads or tokens first, and no sequence is short of queries.
    ///
    /// ```
    /// use headspan_attention_cpu::ndarray::Array3;
    /// use headspan_attention_cpu::{CpuAttention, Options, bf16};
    ///
    /// let x = Array3::from_elem((4, 10, 8), bf16::ONE);
    /// let mut result = Array3::from_elem((4, 10, 8), bf16::NAN);
    /// CpuAttention::default().compute_into(&x, &x, &x, None, &Options::default(), &mut result)?;
    /// assert_eq!(result, x);
    /// # Ok::<(), headspan_attention_cpu::Error>(())
    /// ```
    ///
    /// # Errors
    /// Also if `out` does not have the result's shape, or a dense mask in `options` does not
    /// broadcast to the scores. `out` is then unchanged.
    pub fn compute_into<'a, Q, K, O, D>(
        &mut self,
        q: impl Into<Input<'a, Q, D>>,
        k: impl Into<Input<'a, K, D>>,
        v: impl Into<Input<'a, K, D>>,
        mask: Option<MaskView<'a>>,
        options: &Options,
        out: &mut ArrayRef<O, D>,
    ) -> Result<()>
    where
        Q: Stored,
        K: Stored<Accumulator = Q::Accumulator>,
        O: Storage,
        D: RemoveAxis,
    {
        if O::DTYPE == DType::I8 {
            return Err(Error::Type { role: "the result", dtype: O::DTYPE });
        }
        let q = q.into();
        Error::check_eq("the number of axes of the output", out.ndim(), q.values.ndim())?;
        let call = self.check(q, [k.into(), v.into()], mask, options)?;
        options.check_exact_mask(call.shapes)?;
        let (cpu, out) = (self.cpu.clone(), output::check(out.view_mut(), call.shapes.result())?);
        output::write(&cpu, &call.problem, out, |out| self.attend_checked(&call, out))
    }

    /// Like [`compute`](Self::compute), with each row's log-sum-exp.
    pub fn compute_partial<
        'a,
        Q: Stored,
        K: Stored<Accumulator = Q::Accumulator>,
        D: RemoveAxis,
    >(
        &mut self,
        q: impl Into<Input<'a, Q, D>>,
        k: impl Into<Input<'a, K, D>>,
        v: impl Into<Input<'a, K, D>>,
        options: &Options,
    ) -> Result<Partial<Q::Accumulator, D>> {
        let q = q.into();
        let q_shape = q.values.raw_dim();
        let call = self.check(q, [k.into(), v.into()], None, options)?;
        let (cpu, problem) = (self.cpu.clone(), &call.problem);
        let mut rows = cpu.zeros(problem.rows().saturating_mul(problem.heads.value_dim))?;
        let mut logs = cpu.zeros(problem.rows())?;
        let out = Output::<Cpu, _>::partial(&mut rows[..], &mut logs[..]);
        self.attend_checked(&call, out.in_order(Order::HeadMajor))?;

        let logs = output::padded(&cpu, problem, logs, q_shape.clone(), 1, f64::NEG_INFINITY)?;
        let last = Axis(logs.ndim() - 1);
        Ok(Partial {
            values: output::padded(&cpu, problem, rows, q_shape, problem.heads.value_dim, 0.0)?,
            log_sum_exp: logs.remove_axis(last),
        })
    }

    fn compute_new<'a, Q: Stored, K: Stored<Accumulator = Q::Accumulator>, D: Dimension>(
        &mut self,
        q: Input<'a, Q, D>,
        keys_and_values: [Input<'a, K, D>; 2],
        mask: Option<MaskView<'a>>,
        options: &Options,
    ) -> Result<Array<Q::Accumulator, D>> {
        let q_shape = q.values.raw_dim();
        let call = self.check(q, keys_and_values, mask, options)?;
        let (problem, dim) = (&call.problem, call.problem.heads.value_dim);
        let mut rows = self.cpu.zeros(problem.rows().saturating_mul(dim))?;
        self.attend_checked(
            &call,
            Output::<Cpu, _>::new(&mut rows[..]).in_order(Order::HeadMajor),
        )?;
        output::padded(&self.cpu, problem, rows, q_shape, dim, 0.0)
    }

    fn check<'a, Q: Stored, K: Stored, D: Dimension>(
        &self,
        q: Input<'a, Q, D>,
        [k, v]: [Input<'a, K, D>; 2],
        mask: Option<MaskView<'a>>,
        options: &Options,
    ) -> Result<Checked<'a, Q, K>> {
        let shapes = Shapes::new(q.values.shape(), k.values.shape(), v.values.shape())?;
        let (mut problem, serial) = (options.problem(shapes)?, self.algorithm == Algorithm::Serial);
        let mut lent = mask.map(|mask| mask.check(options.score_shape(shapes))).transpose()?;
        if lent.is_some() && problem.mask.dense.is_some() {
            let both = "two dense masks, one borrowed and one in the options";
            return Err(Error::Unsupported(both.into()));
        }
        if let Some(mask) = mask.filter(|_| serial) {
            (problem.mask.dense, lent) = (Some(mask.to_dense()?), None);
        }
        let (q, k, v) = (Batch::new(q, serial)?, Batch::new(k, serial)?, Batch::new(v, serial)?);
        Ok(Checked { q, k, v, lent, shapes, problem })
    }

    fn attend_checked<Q: Stored, K: Stored<Accumulator = Q::Accumulator>>(
        &mut self,
        Checked { q, k, v, lent, problem, .. }: &Checked<Q, K>,
        out: Output<Cpu, Q::Accumulator>,
    ) -> Result<()> {
        if self.algorithm == Algorithm::Serial {
            return self.serial().attend(problem, q.operand(), k.operand(), v.operand(), out);
        }
        match *lent {
            Some(_) => self.run_masked(problem, *lent, Q::erase([q]), K::erase([k, v]), out.into()),
            None => self.run(problem, Q::erase([q]), K::erase([k, v]), out.into()),
        }
    }
}
