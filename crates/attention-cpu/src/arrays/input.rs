//! Arrays as the kernels read them.

use std::ops::Range;

use headspan_attention::{Error, Layout, Operand, Result, Rows, Scales};
use headspan_tensor::{Cpu, DType, Error as DeviceError};
use ndarray::{Array, ArrayBase, ArrayRef, ArrayView, CowArray, Data, Dimension, Ix4, s};

use crate::sight::with_four_axes;
use crate::source::{Source, Stored, Tile};

/// Queries, keys or values: a view or a borrowed array, shaped `[tokens, dim]`,
/// `[heads, tokens, dim]` or `[batch, heads, tokens, dim]`. It is read in place if its last axis
/// is contiguous, and otherwise copied first.
#[derive(Debug, Clone)]
pub struct Input<'a, T, D: Dimension> {
    pub(super) values: ArrayView<'a, T, D>,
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

impl<'a, T, D: Dimension> From<&'a ArrayRef<T, D>> for Input<'a, T, D> {
    fn from(values: &'a ArrayRef<T, D>) -> Self {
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

/// A copy in standard layout. A broadcast view may have far more elements than memory holds.
fn copied<T: Clone>(view: &ArrayView<T, Ix4>) -> Result<Array<T, Ix4>> {
    let (mut copy, needed) = (Vec::<T>::new(), view.len().saturating_mul(size_of::<T>()));
    copy.try_reserve_exact(view.len())
        .map_err(|_| DeviceError::OutOfMemory { needed, free: None })?;
    // `ndarray` folds a row at a time, which is faster than the single steps of `extend`.
    view.iter().for_each(|value| copy.push(value.clone()));
    Ok(Array::from_shape_vec(view.raw_dim(), copy).expect("every element was copied"))
}

/// An [`Input`] with four axes and contiguous rows.
pub(super) struct Batch<'a, T> {
    values: CowArray<'a, T, Ix4>,
    scales: Option<CowArray<'a, f32, Ix4>>,
}

impl<'a, T: Stored> Batch<'a, T> {
    /// The values must have 2 to 4 axes. With `dense`, both arrays are also in standard layout.
    pub(super) fn new<D: Dimension>(input: Input<'a, T, D>, dense: bool) -> Result<Self> {
        fn widen<T: Clone, D: Dimension>(
            view: ArrayView<T, D>,
            dense: bool,
        ) -> Result<CowArray<T, Ix4>> {
            let what = "the number of axes of the scales";
            let view =
                with_four_axes(view).map_err(|actual| Error::TooLarge { what, most: 4, actual })?;
            let in_place = view.is_standard_layout() || (!dense && view.strides()[3] == 1);
            Ok(if in_place { view.into() } else { copied(&view)?.into() })
        }
        if input.scales.is_some() != (T::DTYPE == DType::I8) {
            return Err(Error::Scales);
        }
        let values = widen(input.values, dense)?;
        let scales = input.scales.map(|scales| widen(scales, dense)).transpose()?;
        if let Some(scales) = &scales {
            const AXES: [&str; 3] = [
                "the batch size of the scales",
                "the number of heads of the scales",
                "the number of tokens of the scales",
            ];
            for (axis, what) in AXES.into_iter().enumerate() {
                Error::check_eq(what, scales.shape()[axis], values.shape()[axis])?;
            }
            Scales::<Cpu>::check_blocks(scales.shape()[3], values.shape()[3])?;
        }
        Ok(Self { values, scales })
    }

    pub(super) fn operand(&self) -> Operand<'_, Cpu, T> {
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
