//! Dense masks, read where they lie: in any type, with any strides, one row of a tile at a time.

use bytemuck::Pod;
use headspan_attention::{DenseMask, DenseValues, Error, Positions, Problem, Result};
use headspan_simd::{Real, Simd, Target, Vector, Widen, dispatch};
use headspan_tensor::{DType, Element, bf16, f16};
use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayView4, Axis, Data, Dimension, Ix4, ViewRepr};

use super::Keys;
use crate::TILE;
use crate::aligned::LINE;
use crate::source::{Number, VectorOf};

/// A borrowed dense mask with up to four axes, which broadcasts to `[batch, heads, queries, keys]`
/// as in NumPy. It is read in place, whatever its strides.
///
/// Any array or view of `bool`, `f16`, `bf16`, `f32` or `f64` converts into one. `true` is visible.
/// Numbers are added to the scaled scores, and −∞ hides the key.
#[derive(Debug, Clone, Copy)]
pub struct MaskView<'a> {
    /// Or the number of its axes, if that is more than four.
    values: Result<Values<'a>, usize>,
}

/// An `ArrayView4` whose lifetime can shrink: the alias of that name hides its element type.
type View<'a, T> = ArrayBase<ViewRepr<&'a T>, Ix4, T>;

/// The axes are `[batch, heads, queries, keys]`, and one of length 1 is broadcast.
#[derive(Debug, Clone, Copy)]
pub enum Values<'a> {
    /// Any byte but 0 is visible.
    Flags(View<'a, u8>),
    F16(View<'a, f16>),
    Bf16(View<'a, bf16>),
    F32(View<'a, f32>),
    F64(View<'a, f64>),
}

/// Evaluates an expression with the view inside [`Values`], whatever its type.
macro_rules! with_view {
    ($values:expr, |$view:ident| $body:expr) => {
        match $values {
            Values::Flags($view) => $body,
            Values::F16($view) => $body,
            Values::Bf16($view) => $body,
            Values::F32($view) => $body,
            Values::F64($view) => $body,
        }
    };
}

/// A type that a [`MaskView`] holds: `bool`, `f16`, `bf16`, `f32` or `f64`.
pub trait MaskElement: Sized {
    #[doc(hidden)]
    fn erase(view: ArrayView4<'_, Self>) -> Values<'_>;
}

impl MaskElement for bool {
    fn erase(view: ArrayView4<'_, bool>) -> Values<'_> {
        // SAFETY: every `bool` is a valid `u8`, and the new view borrows for as long as the old.
        Values::Flags(unsafe { view.raw_view().cast::<u8>().deref_into_view() })
    }
}

macro_rules! mask_elements {
    ($($variant:ident: $type:ty),*) => {$(
        impl MaskElement for $type {
            fn erase(view: ArrayView4<'_, Self>) -> Values<'_> {
                Values::$variant(view)
            }
        }
    )*};
}

mask_elements!(F16: f16, Bf16: bf16, F32: f32, F64: f64);

/// Puts axes of length 1 in front until there are four. Gives the number of axes if there are more.
pub(crate) fn with_four_axes<T, D: Dimension>(
    view: ArrayView<'_, T, D>,
) -> Result<ArrayView4<'_, T>, usize> {
    let (axes, mut view) = (view.ndim(), view.into_dyn());
    (axes..4).for_each(|_| view.insert_axis_inplace(Axis(0)));
    view.into_dimensionality().map_err(|_| axes)
}

impl<'a, T: MaskElement, D: Dimension> From<ArrayView<'a, T, D>> for MaskView<'a> {
    fn from(view: ArrayView<'a, T, D>) -> Self {
        Self { values: with_four_axes(view).map(T::erase) }
    }
}

impl<'a, T: MaskElement, D: Dimension> From<&'a ArrayRef<T, D>> for MaskView<'a> {
    fn from(array: &'a ArrayRef<T, D>) -> Self {
        array.view().into()
    }
}

impl<'a, S: Data<Elem: MaskElement>, D: Dimension> From<&'a ArrayBase<S, D>> for MaskView<'a> {
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        array.view().into()
    }
}

impl<'a> MaskView<'a> {
    /// A mask of bytes, as from a tokenizer or from C: 0 is hidden, and any other is visible.
    pub fn from_flags<D: Dimension>(flags: ArrayView<'a, u8, D>) -> Self {
        Self { values: with_four_axes(flags).map(Values::Flags) }
    }

    /// Copies it into a mask that a [`Mask`](crate::Mask) can own, as other devices and ranks need.
    ///
    /// # Errors
    /// If it has more than four axes.
    pub fn to_dense(self) -> Result<DenseMask> {
        fn copy<T: Copy, U>(mut view: ArrayView4<T>, convert: fn(T) -> U) -> ([usize; 4], Vec<U>) {
            for axis in (0..4).map(Axis) {
                if view.stride_of(axis) == 0 && view.len_of(axis) > 1 {
                    view.collapse_axis(axis, 0);
                }
            }
            (view.dim().into(), view.iter().copied().map(convert).collect())
        }
        let single = |(shape, biases)| (shape, DenseValues::F32(biases));
        let (shape, values) = match self.values()? {
            Values::Flags(view) => {
                let (shape, visible) = copy(view, |flag| flag != 0);
                (shape, DenseValues::Boolean(visible))
            }
            Values::F16(view) => single(copy(view, f32::from)),
            Values::Bf16(view) => single(copy(view, f32::from)),
            Values::F32(view) => single(copy(view, f32::from)),
            Values::F64(view) => {
                let (shape, biases) = copy(view, f64::from);
                (shape, DenseValues::F64(biases))
            }
        };
        DenseMask::new(shape, values)
    }

    fn values(self) -> Result<Values<'a>> {
        let what = "the number of axes of the mask";
        self.values.map_err(|actual| Error::TooLarge { what, most: 4, actual })
    }

    /// Fails unless it broadcasts to the shape of the scores.
    pub(crate) fn check(self, scores: [usize; 4]) -> Result<Dense<'a>> {
        let values = self.values()?;
        Error::check_broadcast(with_view!(values, |view| view.dim().into()), scores)?;
        Ok(Dense::new(values))
    }
}

/// One row of a mask: the global indices of its sequence, its query head and its query.
pub(super) type Row = [usize; 3];

/// A dense mask that covers the problem of its call.
#[derive(Clone, Copy)]
pub(crate) struct Dense<'a> {
    values: Values<'a>,
    /// Biases up to this count as padding: see [`padding`](super::padding).
    pub(super) floor: f64,
}

impl<'a> Dense<'a> {
    fn new(values: Values<'a>) -> Self {
        Self { values, floor: f64::NEG_INFINITY }
    }

    /// The mask that a checked problem owns.
    pub(crate) fn of(problem: &'a Problem) -> Option<Self> {
        fn view<T: MaskElement>(shape: [usize; 4], values: &[T]) -> Option<Values<'_>> {
            // A shape too large for `ndarray` has an empty axis, and so covers no score.
            ArrayView4::from_shape(shape, values).ok().map(T::erase)
        }
        let dense = problem.mask.dense.as_ref()?;
        let values = match dense.values() {
            DenseValues::Boolean(visible) => view(dense.shape(), visible),
            DenseValues::F32(biases) => view(dense.shape(), biases),
            DenseValues::F64(biases) => view(dense.shape(), biases),
        };
        values.map(Self::new)
    }

    pub(super) fn is_additive(&self) -> bool {
        !matches!(self.values, Values::Flags(_))
    }

    /// Whether all heads and queries of a sequence share one row, as they do in a padding mask.
    pub(super) fn has_one_row(&self) -> bool {
        with_view!(&self.values, |view| step(view, 1) == 0 && step(view, 2) == 0)
    }

    /// The keys of a tile that a boolean mask leaves visible.
    #[inline]
    pub(super) fn visible(&self, row: Row, keys: Positions) -> Keys {
        /// The low seven bits of each byte of a word.
        const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
        /// A product with this gathers the high bit of each byte into the top byte.
        const GATHER: u64 = 0x0002_0408_1020_4081;
        let Values::Flags(view) = &self.values else { return Keys::MAX };
        let (mut spare, mut visible) = (None, 0);
        for (index, &flags) in read(view, row, keys, &mut spare).as_chunks().0.iter().enumerate() {
            let flags = u64::from_le_bytes(flags);
            let nonzero = (((flags & LOW) + LOW) | flags) & !LOW;
            visible |= Keys::from((nonzero.wrapping_mul(GATHER) >> 56) as u8) << (8 * index);
        }
        visible
    }

    /// The biases of the keys of a tile, with zeros after the last. They are converted into `spare`
    /// unless they can be borrowed.
    #[inline(always)]
    pub(super) fn biases<'s, R: Number>(
        &'s self,
        target: Target,
        row: Row,
        keys: Positions,
        spare: &'s mut Option<[R; TILE]>,
    ) -> &'s [R; TILE] {
        let borrowed = match (&self.values, R::DTYPE) {
            (Values::F32(view), DType::F32) => borrow(view, row, keys).map(bytemuck::cast_ref),
            (Values::F64(view), DType::F64) => borrow(view, row, keys).map(bytemuck::cast_ref),
            _ => None,
        };
        match borrowed {
            Some(biases) => biases,
            None => spare.insert(self.converted(target, row, keys)),
        }
    }

    #[inline(never)]
    fn converted<R: Number>(&self, target: Target, row: Row, keys: Positions) -> [R; TILE] {
        dispatch!(target, |simd| match &self.values {
            Values::Flags(_) => [R::ZERO; TILE],
            Values::F16(view) => convert(simd, read(view, row, keys, &mut None)),
            Values::Bf16(view) => convert(simd, read(view, row, keys, &mut None)),
            Values::F32(view) => convert(simd, read(view, row, keys, &mut None)),
            Values::F64(view) => convert(simd, read(view, row, keys, &mut None)),
        })
    }

    /// Adds the addresses of the cache lines of some rows of a tile, which need not exist.
    pub(super) fn list_lines(
        &self,
        rows: impl Iterator<Item = Row>,
        first_key: usize,
        lines: &mut Vec<usize>,
    ) {
        fn of_row<T>(start: *const T) -> impl Iterator<Item = usize> {
            let count = (start.addr() % LINE + size_of::<[T; TILE]>()).div_ceil(LINE);
            (0..count).map(move |line| start.addr().wrapping_add(line * LINE))
        }
        with_view!(&self.values, |view| for row in rows {
            lines.extend(of_row(address(view, row, first_key)));
        });
    }
}

/// The distance between neighbours along an axis: 0 if it is broadcast.
#[inline(always)]
fn step<T>(view: &ArrayView4<T>, axis: usize) -> isize {
    if view.shape()[axis] == 1 { 0 } else { view.strides()[axis] }
}

/// Where an element is, or would be.
#[inline(always)]
fn address<T>(view: &ArrayView4<T>, [sequence, head, query]: Row, key: usize) -> *const T {
    let along = |axis, index: usize| step(view, axis).wrapping_mul(index as isize);
    let offsets = [along(0, sequence), along(1, head), along(2, query), along(3, key)];
    offsets.into_iter().fold(view.as_ptr(), <*const T>::wrapping_offset)
}

#[inline(always)]
fn contains<T>(view: &ArrayView4<T>, [sequence, head, query]: Row, key: usize) -> bool {
    let has = |axis: usize, index| view.shape()[axis] == 1 || index < view.shape()[axis];
    has(0, sequence) && has(1, head) && has(2, query) && has(3, key)
}

/// A row of a whole tile, if it is one run of memory.
#[inline(always)]
fn borrow<'a, T>(view: &ArrayView4<'a, T>, row: Row, keys: Positions) -> Option<&'a [T; TILE]> {
    if keys.len() != TILE || step(view, 3) != 1 {
        return None;
    }
    let (first, last) = (keys.at(0), keys.at(TILE - 1));
    assert!(contains(view, row, last));
    // SAFETY: the row has these keys, as asserted, and they are neighbours in memory.
    (last - first < TILE).then(|| unsafe { &*address(view, row, first).cast() })
}

/// A row of a tile, with zeros after the last key. It is gathered unless it can be borrowed.
#[inline(always)]
fn read<'s, T: Pod>(
    view: &'s ArrayView4<T>,
    row: Row,
    keys: Positions,
    spare: &'s mut Option<[T; TILE]>,
) -> &'s [T; TILE] {
    borrow(view, row, keys).unwrap_or_else(|| spare.insert(gather(view, row, keys)))
}

#[inline(never)]
fn gather<T: Pod>(view: &ArrayView4<T>, row: Row, keys: Positions) -> [T; TILE] {
    let (mut values, step) = ([T::zeroed(); TILE], step(view, 3));
    for (first, run) in keys.runs() {
        assert!(contains(view, row, run.end - 1));
        let start = address(view, row, run.start);
        for (to, index) in values[first..first + run.len()].iter_mut().zip(0..) {
            // SAFETY: the row has all the keys of the run, as asserted.
            *to = unsafe { *start.offset(index * step) };
        }
    }
    values
}

/// A finite f64 stays finite as an f32, so that it does not come to hide its key.
#[inline(always)]
fn convert<T: Widen<Real: Number>, R: Number, S: Simd>(simd: S, from: &[T; TILE]) -> [R; TILE] {
    let (mut wide, mut to) = ([T::Real::ZERO; TILE], [R::ZERO; TILE]);
    for key in (0..TILE).step_by(VectorOf::<T, S>::LANES) {
        T::widen(simd, &from[key..]).store(&mut wide[key..]);
    }
    for key in 0..TILE {
        let (bias, least) = (wide[key].to_f64(), R::MIN.to_f64());
        let overflows = size_of::<T>() > size_of::<R>() && bias < least && bias.is_finite();
        to[key] = Real::from_f64(if overflows { least } else { bias });
    }
    to
}
