//! Attention over `ndarray` arrays.

use std::ops::Range;

use headspan_attention::{
    Accumulator, Attention, Error, Heads, Layout, Mask, Operand, Order, Output, Problem, Result,
    Rows, Scales,
};
use headspan_tensor::{Cpu, DType, Device, Element};
use ndarray::{
    Array, Array4, ArrayBase, ArrayView, ArrayView4, Axis, CowArray, Data, Dimension, Ix4,
    RemoveAxis, s,
};

use crate::source::{Source, Stored, Tile};
use crate::{Algorithm, CpuAttention};

/// What to compute, beyond the arrays.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Which keys each query sees.
    pub mask: Mask,
    /// What each score is multiplied by; `1/√dk` by default.
    pub scale: Option<f64>,
    /// For a ragged batch, the `(queries, keys)` that each sequence uses from the start of its
    /// arrays. The rest is never read, and gives rows that see no key.
    pub lengths: Option<Vec<(usize, usize)>>,
    /// For keys that are part of a longer run, the position of their first and the length of the
    /// whole, which is what the mask refers to.
    pub key_part: Option<(usize, usize)>,
}

impl Options {
    /// The defaults, with this mask.
    pub fn new(mask: Mask) -> Self {
        Self { mask, ..Self::default() }
    }

    /// Sets [`scale`](Self::scale).
    pub fn with_scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Sets [`lengths`](Self::lengths).
    pub fn with_lengths(self, lengths: impl IntoIterator<Item = (usize, usize)>) -> Self {
        Self { lengths: Some(lengths.into_iter().collect()), ..self }
    }

    /// Sets [`key_part`](Self::key_part).
    pub fn with_key_part(self, first: usize, total_keys: usize) -> Self {
        Self { key_part: Some((first, total_keys)), ..self }
    }

    fn problem(&self, q: &[usize], k: &[usize], v: &[usize]) -> Result<Problem> {
        Error::check_eq("the batch size of k", k[0], q[0])?;
        Error::check_eq("the width of k", k[3], q[3])?;
        Error::check_eq("the batch size of v", v[0], q[0])?;
        Error::check_eq("the number of heads of v", v[1], k[1])?;
        Error::check_eq("the number of tokens of v", v[2], k[2])?;
        let lengths = self.lengths.clone().unwrap_or_else(|| vec![(q[2], k[2]); q[0]]);
        Error::check_eq("the number of lengths", lengths.len(), q[0])?;
        for &(queries, keys) in &lengths {
            Error::check_eq("the number of tokens of q", q[2].min(queries), queries)?;
            Error::check_eq("the number of tokens of k", k[2].min(keys), keys)?;
        }
        let heads = Heads { query: q[1], kv: k[1], key_dim: q[3], value_dim: v[3] };
        let mut problem = Problem::new(heads, lengths).with_mask(self.mask.clone());
        problem.scale = self.scale.unwrap_or(problem.scale);
        if let Some((first, total_keys)) = self.key_part {
            for sequence in &mut problem.sequences {
                sequence.keys = (first..first.saturating_add(sequence.total_keys)).into();
                sequence.total_keys = total_keys;
            }
        }
        problem.validate()?;
        Ok(problem)
    }
}

/// Queries, keys or values: a view or a borrowed array, shaped `[tokens, dim]`,
/// `[heads, tokens, dim]` or `[batch, heads, tokens, dim]`. It is read in place if its last axis
/// is contiguous, and otherwise copied first.
#[derive(Debug, Clone)]
pub struct Input<'a, T, D: Dimension> {
    values: ArrayView<'a, T, D>,
    scales: Option<ArrayView<'a, f32, D>>,
}

impl<'a, D: Dimension> Input<'a, i8, D> {
    /// int8 keys or values. `scales` has the same shape but for its last axis, which is 1, or cuts
    /// each row into blocks of a power of two from 16 up.
    pub fn int8(values: ArrayView<'a, i8, D>, scales: ArrayView<'a, f32, D>) -> Self {
        Self { values, scales: Some(scales) }
    }
}

impl<'a, T, D: Dimension> From<ArrayView<'a, T, D>> for Input<'a, T, D> {
    fn from(values: ArrayView<'a, T, D>) -> Self {
        Self { values, scales: None }
    }
}

impl<'a, S: Data, D: Dimension> From<&'a ArrayBase<S, D>> for Input<'a, S::Elem, D> {
    fn from(values: &'a ArrayBase<S, D>) -> Self {
        values.view().into()
    }
}

/// Quantises keys or values for [`Input::int8`], with one scale per row.
pub fn quantise<D: Dimension>(values: ArrayView<f32, D>) -> (Array<i8, D>, Array<f32, D>) {
    use headspan_tensor::quantise;
    let mut shape = values.raw_dim();
    let dim = shape.slice_mut().last_mut().map_or(1, |last| std::mem::replace(last, 1));
    let (mut bytes, mut scales) = (Array::zeros(values.raw_dim()), Array::zeros(shape));
    let values = values.as_standard_layout();
    if let (Some(from), Some(to), 1..) = (values.as_slice(), bytes.as_slice_mut(), dim) {
        for ((from, to), scale) in from.chunks(dim).zip(to.chunks_mut(dim)).zip(&mut scales) {
            *scale = quantise::scale(from);
            quantise::round(from, *scale, to);
        }
    }
    (bytes, scales)
}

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

/// An [`Input`] with four axes and contiguous rows.
struct Batch<'a, T> {
    values: CowArray<'a, T, Ix4>,
    scales: Option<CowArray<'a, f32, Ix4>>,
}

impl<'a, T: Stored> Batch<'a, T> {
    /// With `dense`, both arrays are also in standard layout.
    fn new<D: Dimension>(input: Input<'a, T, D>, dense: bool) -> Result<Self> {
        fn widen<T: Clone, D: Dimension>(
            view: ArrayView<T, D>,
            dense: bool,
        ) -> Result<CowArray<T, Ix4>> {
            let (mut view, axes) = (view.clone().into_dyn(), view.ndim());
            while (2..4).contains(&view.ndim()) {
                view.insert_axis_inplace(Axis(0));
            }
            let wrong = Error::Mismatch {
                what: "the number of axes",
                expected: axes.clamp(2, 4),
                actual: axes,
            };
            let view: ArrayView4<T> = view.into_dimensionality().map_err(|_| wrong)?;
            let in_place = view.is_standard_layout() || (!dense && view.strides()[3] == 1);
            Ok(if in_place { view.into() } else { view.as_standard_layout().into_owned().into() })
        }
        if input.scales.is_some() != (T::DTYPE == DType::I8) {
            return Err(Error::Scales);
        }
        let values = widen(input.values, dense)?;
        let scales = input.scales.map(|scales| widen(scales, dense)).transpose()?;
        if let Some(scales) = &scales {
            for axis in 0..3 {
                Error::check_eq(
                    "an axis of the scales",
                    scales.shape()[axis],
                    values.shape()[axis],
                )?;
            }
            Scales::<Cpu>::check_blocks(scales.shape()[3], values.shape()[3])?;
        }
        Ok(Self { values, scales })
    }

    fn operand(&self) -> Operand<'_, Cpu, T> {
        let layout = |shape: &[usize]| Layout::batched(shape[1], shape[2], shape[3]);
        Operand {
            values: self.values.as_slice().unwrap_or_default(),
            layout: layout(self.values.shape()),
            scales: self.scales.as_ref().map(|scales| Scales {
                values: scales.as_slice().unwrap_or_default(),
                layout: layout(scales.shape()),
                per_row: scales.shape()[3],
            }),
        }
    }
}

impl<T: Stored> Source<T> for Batch<'_, T> {
    fn tile(&self, rows: Rows, head: usize, tokens: Range<usize>) -> Tile<'_, T> {
        let part = s![rows.sequence, head, tokens, ..];
        Tile::new(self.values.slice(part), self.scales.as_ref().map(|scales| scales.slice(part)))
    }
}

/// Lays head-major rows of `dim` out in `shape`, with `filler` past each sequence's queries.
fn pad<A: Element, D: Dimension>(
    problem: &Problem,
    rows: Vec<A>,
    (tokens, dim): (usize, usize),
    filler: f64,
    shape: D,
) -> Array<A, D> {
    const WHOLE: &str = "the shape has one element for each that was computed or filled";
    let heads = problem.heads.query;
    if rows.len() == shape.size() {
        return Array::from_shape_vec(shape, rows).expect(WHOLE);
    }
    let mut padded =
        Array4::from_elem((problem.sequences.len(), heads, tokens, dim), A::from_f64(filler));
    for (_, queries, _) in problem.placed() {
        let part = padded.slice_mut(s![queries.sequence, .., ..queries.len, ..]);
        part.into_iter()
            .zip(&rows[queries.first * heads * dim..])
            .for_each(|(to, &from)| *to = from);
    }
    padded.into_shape_with_order(shape).expect(WHOLE)
}

impl CpuAttention {
    /// Computes `softmax(scale · Q Kᵀ + mask) V`: f64 from f64, and f32 from every other type.
    pub fn compute<'a, Q: Stored, K: Stored<Accumulator = Q::Accumulator>, D: RemoveAxis>(
        &mut self,
        q: impl Into<Input<'a, Q, D>>,
        k: impl Into<Input<'a, K, D>>,
        v: impl Into<Input<'a, K, D>>,
        options: &Options,
    ) -> Result<Array<Q::Accumulator, D>> {
        Ok(self.compute_partial(q, k, v, options)?.values)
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
        let (q, serial) = (q.into(), self.algorithm == Algorithm::Serial);
        let mut shape = q.values.raw_dim();
        let (q, k, v) =
            (Batch::new(q, serial)?, Batch::new(k.into(), serial)?, Batch::new(v.into(), serial)?);
        let problem = options.problem(q.values.shape(), k.values.shape(), v.values.shape())?;

        let (tokens, dim) = (q.values.shape()[2], problem.heads.value_dim);
        let mut values = self.cpu.zeros(problem.rows().saturating_mul(dim))?;
        let mut log_sum_exp = self.cpu.zeros(problem.rows())?;
        let out = Output::<Cpu, _>::partial(&mut values[..], &mut log_sum_exp[..])
            .in_order(Order::HeadMajor);
        if serial {
            self.serial().attend(&problem, q.operand(), k.operand(), v.operand(), out)?;
        } else {
            self.run(&problem, Q::erase([&q]), K::erase([&k, &v]), out.into())?;
        }

        let last = shape.ndim() - 1;
        shape[last] = dim;
        Ok(Partial {
            log_sum_exp: pad(
                &problem,
                log_sum_exp,
                (tokens, 1),
                f64::NEG_INFINITY,
                shape.remove_axis(Axis(last)),
            ),
            values: pad(&problem, values, (tokens, dim), 0.0, shape),
        })
    }
}
