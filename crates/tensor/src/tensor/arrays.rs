//! To and from `ndarray`: by a copy on any device, and without one on the CPU.

use std::ops::{Deref, DerefMut};

use ndarray::{
    Array, ArrayD, ArrayRef, ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Axis, Dimension,
    IxDyn, ShapeBuilder, StrideShape,
};

use super::{Tensor, TensorView, TensorViewMut, refuse};
use crate::{Cpu, Device, Element, Error, Result};

const IN_BOUNDS: &str = "a tensor's elements lie inside its buffer";

impl<D: Device, T: Element> Tensor<D, T> {
    /// Copies an array with any strides to `device`, in row-major order.
    pub fn from_array<I: Dimension>(device: &D, array: &ArrayRef<T, I>) -> Result<Self> {
        let dense = array.as_standard_layout();
        Self::new(device.buffer(dense.as_slice().unwrap_or_default())?, array.shape())
    }
}

impl<D: Device, T: Element, S: Deref<Target = D::Slice<T>>> Tensor<D, T, S> {
    /// Waits for the device's stream, and copies the elements into a new array.
    pub fn to_array(&self, device: &D) -> Result<ArrayD<T>> {
        let storage = device.to_vec::<T>(self.storage())?;
        let on_host = Tensor::<Cpu, T>::with_strides(storage, self.shape(), self.strides())?;
        Ok(on_host.into_array())
    }
}

impl<T: Element, S: Deref<Target = [T]>> Tensor<Cpu, T, S> {
    /// The same memory as an array.
    pub fn as_array(&self) -> ArrayViewD<'_, T> {
        ArrayView::from_shape(self.stride_shape(), self.storage()).expect(IN_BOUNDS)
    }

    /// An axis with no second element may have any stride here, but not in `ndarray`.
    fn stride_shape(&self) -> StrideShape<IxDyn> {
        let mut strides = self.strides.clone();
        for (stride, &len) in strides.slice_mut().iter_mut().zip(self.shape()) {
            *stride = if len == 1 || self.is_empty() { 0 } else { *stride };
        }
        if self.is_contiguous() {
            self.shape.clone().into()
        } else {
            self.shape.clone().strides(strides)
        }
    }
}

impl<T: Element, S: DerefMut<Target = [T]>> Tensor<Cpu, T, S> {
    /// The same memory as an array that may be written.
    ///
    /// # Errors
    /// If elements may overlap, as those of a broadcast axis do.
    pub fn as_array_mut(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        ArrayViewMut::from_shape(self.stride_shape(), self.storage_mut())
            .or_else(|_| refuse("a tensor whose elements overlap cannot be written".into()))
    }
}

impl<T: Element> Tensor<Cpu, T> {
    /// Hands the buffer over to an array. Only a tensor that has lost the start of its buffer to
    /// slicing, or whose elements overlap, is copied.
    pub fn into_array(mut self) -> ArrayD<T> {
        if self.first > 0 || self.as_array_mut().is_err() {
            return self.as_array().as_standard_layout().into_owned();
        }
        self.buffer.truncate(self.extent().end);
        Array::from_shape_vec(self.stride_shape(), self.buffer).expect(IN_BOUNDS)
    }
}

/// An array's strides, unless it runs backwards along an axis.
fn forward_strides<T, I: Dimension>(array: &ArrayRef<T, I>) -> Option<Vec<usize>> {
    let forward = |(&len, &stride): (&usize, &isize)| {
        if len > 1 { usize::try_from(stride).ok() } else { Some(stride.unsigned_abs()) }
    };
    array.shape().iter().zip(array.strides()).map(forward).collect()
}

/// Takes over the array's buffer. Only an array with a negative stride is copied.
impl<T: Element, I: Dimension> From<Array<T, I>> for Tensor<Cpu, T> {
    fn from(array: Array<T, I>) -> Self {
        let Some(strides) = forward_strides(&array) else {
            return array.as_standard_layout().into_owned().into();
        };
        let shape = array.raw_dim();
        let (buffer, first) = array.into_raw_vec_and_offset();
        let tensor = Self::with_strides(buffer, shape.slice(), &strides).expect(IN_BOUNDS);
        Self { first: first.unwrap_or(0), ..tensor }
    }
}

/// A slice would also borrow the gaps between the view's elements, which others may be writing.
fn not_borrowable<T>() -> Result<T> {
    let reason = "a view with gaps or a negative stride cannot be borrowed as a tensor: slice the \
                  tensor instead of the array, or copy with `Tensor::from_array`";
    refuse(reason.into())
}

/// Borrows a view that is contiguous in some order of its axes, apart from those that it broadcasts.
impl<'a, T: Element, I: Dimension> TryFrom<ArrayView<'a, T, I>> for TensorView<'a, Cpu, T> {
    type Error = Error;

    fn try_from(mut array: ArrayView<'a, T, I>) -> Result<Self> {
        let (shape, strides) = (array.raw_dim(), forward_strides(&array));
        for axis in (0..array.ndim()).map(Axis) {
            if array.stride_of(axis) == 0 && array.len_of(axis) > 1 {
                array.collapse_axis(axis, 0);
            }
        }
        let buffer = if array.is_empty() { Some(&[][..]) } else { array.to_slice_memory_order() };
        let (Some(buffer), Some(strides)) = (buffer, strides) else { return not_borrowable() };
        Self::with_strides(buffer, shape.slice(), &strides)
    }
}

/// Borrows a view that is contiguous in some order of its axes.
impl<'a, T: Element, I: Dimension> TryFrom<ArrayViewMut<'a, T, I>> for TensorViewMut<'a, Cpu, T> {
    type Error = Error;

    fn try_from(array: ArrayViewMut<'a, T, I>) -> Result<Self> {
        let (shape, strides) = (array.raw_dim(), forward_strides(&array));
        let (Some(buffer), Some(strides)) = (array.into_slice_memory_order(), strides) else {
            return not_borrowable();
        };
        Self::with_strides(buffer, shape.slice(), &strides)
    }
}
