//! Partial results that lie row by row: the decode path's, and those that ranks exchange.

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_attention::{Accumulator, Mass, Output, PartialResult, Result};
use headspan_simd::{Real, Target, Vector, dispatch};
use headspan_tensor::{Cpu, DType, SharedSlice};

use crate::softmax::{Join, first_lane};
use crate::source::Number;

/// The values in a task: fewer are done faster than another thread could be told about them.
const TASK_VALUES: usize = 16 << 10;

/// Dense rows of values, with the maximum and the sum of each.
#[derive(Clone, Copy)]
pub(crate) struct Rows<S> {
    pub(crate) values: S,
    pub(crate) max: S,
    pub(crate) sum: S,
}

/// One of them.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a, R> {
    pub(crate) values: &'a [R],
    pub(crate) max: R,
    pub(crate) sum: R,
}

impl<S> Rows<S> {
    fn map<T>(self, mut part: impl FnMut(S) -> T) -> Rows<T> {
        Rows { values: part(self.values), max: part(self.max), sum: part(self.sum) }
    }
}

impl<'a, R: Number> Rows<&'a [R]> {
    #[inline(always)]
    pub(crate) fn row(self, index: usize, dim: usize) -> Row<'a, R> {
        Row {
            values: &self.values[index * dim..][..dim],
            max: self.max[index],
            sum: self.sum[index],
        }
    }
}

impl<R: Number> Rows<&mut [R]> {
    /// Joins in the rows of `other` from `first` on.
    pub(crate) fn join(self, target: Target, other: Rows<&[R]>, first: usize) {
        dispatch!(target, |simd| self.join_with::<R::Vector<_>>(simd, other, first));
    }

    #[inline(always)]
    fn join_with<V: Vector<Scalar = R>>(self, simd: V::Simd, other: Rows<&[R]>, first: usize) {
        let (dim, zero) = (self.values.len() / self.max.len(), V::splat(simd, R::ZERO));
        for (index, ours) in self.values.chunks_mut(dim).enumerate() {
            let theirs = other.row(first + index, dim);
            let join = Join::new(V::splat(simd, self.max[index]), V::splat(simd, theirs.max));
            let sum = join.of(V::splat(simd, self.sum[index]), V::splat(simd, theirs.sum));
            (self.max[index], self.sum[index]) = (first_lane(join.max), first_lane(sum));
            // Zero is added as in `Row::scale`.
            let whole = dim / V::LANES * V::LANES;
            let (ours, rest) = ours.split_at_mut(whole);
            for (ours, theirs) in
                ours.chunks_exact_mut(V::LANES).zip(theirs.values.chunks_exact(V::LANES))
            {
                (join.of(V::load(simd, ours), V::load(simd, theirs)) + zero).store(ours);
            }
            if whole < dim {
                let theirs = V::load_padded(simd, &theirs.values[whole..]);
                (join.of(V::load_padded(simd, rest), theirs) + zero).store_clipped(rest);
            }
        }
    }
}

impl<R: Number> Row<'_, R> {
    /// Writes the values times `factor`, or zeros if the row saw no key.
    pub(crate) fn scale(self, factor: R, to: &mut [R]) {
        if self.sum == R::ZERO {
            return to.fill(R::ZERO);
        }
        // Adding zero turns −0 into 0: hidden keys and empty streams can flip that sign.
        to.iter_mut().zip(self.values).for_each(|(to, &value)| *to = value * factor + R::ZERO);
    }

    /// Writes the result.
    pub(crate) fn finish(self, to: &mut [R]) {
        self.scale(<R as Real>::from_f64(1.0) / self.sum, to);
    }

    pub(crate) fn log_sum_exp(self) -> R {
        Real::from_f64(Mass { max: self.max.to_f64(), sum: self.sum.to_f64() }.log())
    }
}

fn bytes<'a, A: Accumulator>(partial: &'a PartialResult<Cpu, A>) -> Rows<&'a [u8]> {
    Rows { values: &*partial.values, max: partial.max, sum: partial.sum }.map(cast_slice)
}

/// See [`Attention::join_partials`](headspan_attention::Attention::join_partials).
pub(crate) fn join<A: Accumulator>(
    cpu: &Cpu,
    target: Target,
    partial: &mut PartialResult<Cpu, A>,
    other: &PartialResult<Cpu, A>,
) -> Result<()> {
    let dim = partial.check_joined(other)?;
    let ours = Rows { values: &mut *partial.values, max: partial.max, sum: partial.sum };
    join_bytes(cpu, target, A::DTYPE, ours.map(cast_slice_mut), bytes(other), dim);
    Ok(())
}

/// Not generic, so that it is compiled with this crate's optimisation and not the caller's.
fn join_bytes(
    cpu: &Cpu,
    target: Target,
    dtype: DType,
    ours: Rows<&mut [u8]>,
    other: Rows<&[u8]>,
    dim: usize,
) {
    fn run<R: Number>(
        cpu: &Cpu,
        target: Target,
        ours: Rows<&mut [u8]>,
        other: Rows<&[u8]>,
        dim: usize,
    ) {
        let (ours, other) = (ours.map(cast_slice_mut::<_, R>), other.map(cast_slice));
        let (step, max, sum) =
            (TASK_VALUES.div_ceil(dim), SharedSlice::new(ours.max), SharedSlice::new(ours.sum));
        cpu.for_each_chunk(ours.values, step * dim, |task, values| {
            let rows = task * step..task * step + values.len() / dim;
            // SAFETY: each task has rows of its own.
            let (max, sum) = unsafe { (max.part(rows.clone()), sum.part(rows.clone())) };
            Rows { values, max, sum }.join(target, other, rows.start);
        });
    }
    let run = if dtype == DType::F64 { run::<f64> } else { run::<f32> };
    run(cpu, target, ours, other, dim);
}

/// See [`Attention::finish_partial`](headspan_attention::Attention::finish_partial).
pub(crate) fn finish<A: Accumulator>(
    cpu: &Cpu,
    partial: &PartialResult<Cpu, A>,
    out: Output<Cpu, A>,
) -> Result<()> {
    let dim = partial.check_finished(&out)?;
    let (values, log_sum_exp) = (cast_slice_mut(out.values), out.log_sum_exp.map(cast_slice_mut));
    finish_bytes(cpu, A::DTYPE, bytes(partial), dim, values, log_sum_exp);
    Ok(())
}

/// Not generic, like [`join_bytes`].
fn finish_bytes(
    cpu: &Cpu,
    dtype: DType,
    partial: Rows<&[u8]>,
    dim: usize,
    values: &mut [u8],
    log_sum_exp: Option<&mut [u8]>,
) {
    fn run<R: Number>(
        cpu: &Cpu,
        partial: Rows<&[u8]>,
        dim: usize,
        values: &mut [u8],
        logs: Option<&mut [u8]>,
    ) {
        let (partial, step) = (partial.map(cast_slice::<_, R>), TASK_VALUES.div_ceil(dim));
        cpu.for_each_chunk(cast_slice_mut(values), step * dim, |task, values| {
            for (row, to) in (task * step..).zip(values.chunks_mut(dim)) {
                partial.row(row, dim).finish(to);
            }
        });
        for (row, to) in logs.into_iter().flat_map(cast_slice_mut).enumerate() {
            *to = partial.row(row, dim).log_sum_exp();
        }
    }
    let run = if dtype == DType::F64 { run::<f64> } else { run::<f32> };
    run(cpu, partial, dim, values, log_sum_exp);
}
