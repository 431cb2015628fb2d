//! A shape and strides over a device's buffer.

mod arrays;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use ndarray::{Dimension, IxDyn};

use crate::{Block, Device, Element, Error, Result, Slice};

/// An array on any [`Device`]: a shape and strides over a buffer that it owns, or over one that it
/// borrows as a [`TensorView`] or a [`TensorViewMut`].
///
/// Permuting, slicing and reshaping move no element. There is no algebra: on the CPU,
/// [`as_array`](Self::as_array) lends the same memory to `ndarray`, which has that.
///
/// ```
/// use headspan_tensor::ndarray::array;
/// use headspan_tensor::{Cpu, Tensor};
///
/// let cpu = Cpu::default();
/// let tensor = Tensor::from_array(&cpu, &array![[1, 2, 3], [4, 5, 6]])?;
/// let columns = tensor.view().permute(&[1, 0])?.slice(0, 1..3)?;
/// assert_eq!(columns.to_array(&cpu)?, array![[2, 5], [3, 6]].into_dyn());
/// # Ok::<(), headspan_tensor::Error>(())
/// ```
pub struct Tensor<D: Device, T: Element, S = <D as Device>::Buffer<T>> {
    /// Holds every element that `first`, `shape` and `strides` reach.
    buffer: S,
    first: usize,
    shape: IxDyn,
    strides: IxDyn,
    kind: PhantomData<fn() -> (D, T)>,
}

/// A [`Tensor`] that borrows its elements.
pub type TensorView<'a, D, T> = Tensor<D, T, &'a <D as Device>::Slice<T>>;

/// A [`Tensor`] that borrows its elements, and may write them.
pub type TensorViewMut<'a, D, T> = Tensor<D, T, &'a mut <D as Device>::Slice<T>>;

fn refuse<T>(reason: String) -> Result<T> {
    Err(Error::Shape { reason })
}

/// The elements in a shape. The limit is `ndarray`'s, which leaves empty axes out of the product.
fn count(shape: &[usize]) -> Result<usize> {
    let product = shape.iter().try_fold(1_usize, |product, &len| product.checked_mul(len.max(1)));
    match product {
        Some(product) if isize::try_from(product).is_ok() => Ok(shape.iter().product()),
        _ => refuse(format!("the shape {shape:?} has too many elements")),
    }
}

fn row_major(shape: &[usize]) -> IxDyn {
    let (mut strides, mut stride) = (IxDyn(shape), 1);
    for axis in (0..shape.len()).rev() {
        strides[axis] = stride;
        stride *= shape[axis];
    }
    strides
}

impl<D: Device, T: Element> Tensor<D, T> {
    /// Allocates zeros, in row-major order.
    pub fn zeros(device: &D, shape: &[usize]) -> Result<Self> {
        Self::new(device.zeros(count(shape)?)?, shape)
    }
}

impl<D: Device, T: Element, S: Deref<Target = D::Slice<T>>> Tensor<D, T, S> {
    /// Reads a buffer, or a borrowed slice of one, in row-major order.
    ///
    /// # Errors
    /// If the shape does not have exactly the buffer's number of elements.
    pub fn new(buffer: S, shape: &[usize]) -> Result<Self> {
        Error::check_len("the tensor's buffer", buffer.len(), count(shape)?)?;
        Self::with_strides(buffer, shape, row_major(shape).slice())
    }

    /// Reads a buffer with these strides, which count elements. A stride of 0 broadcasts its axis.
    ///
    /// # Errors
    /// Unless there is one stride for each axis, and every element lies inside the buffer.
    pub fn with_strides(buffer: S, shape: &[usize], strides: &[usize]) -> Result<Self> {
        if shape.len() != strides.len() {
            return refuse(format!("the shape {shape:?} does not go with the strides {strides:?}"));
        }
        count(shape)?;
        let (shape, strides) = (IxDyn(shape), IxDyn(strides));
        let tensor = Self { buffer, first: 0, shape, strides, kind: PhantomData };
        Error::check_room("the tensor's buffer", tensor.buffer.len(), tensor.extent().end)?;
        Ok(tensor)
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.shape.slice()
    }

    /// The distance between neighbours along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        self.strides.slice()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.size()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the elements lie in row-major order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let dense = row_major(self.shape());
        let is_dense = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == dense[axis];
        self.is_empty() || (0..self.shape.ndim()).all(is_dense)
    }

    /// The memory from the first element to the last, which the [strides](Self::strides) index.
    pub fn storage(&self) -> &D::Slice<T> {
        &self.buffer[self.extent()]
    }

    /// Borrows the elements.
    pub fn view(&self) -> TensorView<'_, D, T> {
        let (shape, strides) = (self.shape.clone(), self.strides.clone());
        Tensor { buffer: self.storage(), first: 0, shape, strides, kind: PhantomData }
    }

    /// Reorders the axes: the new axis `i` is the old axis `order[i]`.
    ///
    /// # Errors
    /// Unless `order` names each axis once.
    pub fn permute(mut self, order: &[usize]) -> Result<Self> {
        let axes = self.shape.ndim();
        if order.len() != axes || !(0..axes).all(|axis| order.contains(&axis)) {
            return refuse(format!("{order:?} does not name each of {axes} axes once"));
        }
        for numbers in [&mut self.shape, &mut self.strides] {
            let old = numbers.clone();
            order.iter().enumerate().for_each(|(axis, &from)| numbers[axis] = old[from]);
        }
        Ok(self)
    }

    /// Keeps a range of one axis.
    ///
    /// # Errors
    /// If there is no such axis, or the range does not lie inside it.
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        let shape = self.shape();
        if shape.get(axis).is_none_or(|&len| range.start > range.end || range.end > len) {
            return refuse(format!("the shape {shape:?} has no range {range:?} on axis {axis}"));
        }
        self.shape[axis] = range.len();
        if !self.is_empty() {
            self.first += range.start * self.strides[axis];
        }
        Ok(self)
    }

    /// Reads the same elements, in row-major order, with another shape.
    ///
    /// # Errors
    /// If the number of elements differs, or the tensor is not [contiguous](Self::is_contiguous).
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        if count(shape)? != self.len() {
            return refuse(format!("the shape {:?} cannot become {shape:?}", self.shape()));
        }
        if !self.is_contiguous() {
            return refuse(format!("{self:?} is not contiguous: call `to_contiguous` first"));
        }
        Ok(Self { shape: IxDyn(shape), strides: row_major(shape), ..self })
    }

    /// Copies the elements into a new buffer on `device`, in row-major order.
    pub fn to_contiguous(&self, device: &D) -> Result<Tensor<D, T>> {
        let (mut copy, from) = (Tensor::<D, T>::zeros(device, self.shape())?, self.storage());
        if self.is_contiguous() {
            device.copy::<T>(from, &mut copy.buffer, Block::run(self.len()))?;
            return Ok(copy);
        }
        // A block is the last axis, or the last two where the last is dense.
        let last = self.shape.ndim() - 1;
        let (axis, width) =
            if self.strides[last] == 1 { (last - 1, self.shape[last]) } else { (last, 1) };
        let (rows, from_stride) = (self.shape[axis], self.strides[axis]);
        let block = Block { rows, width, from_stride, to_stride: width };
        for (count, index) in ndarray::indices(&self.shape()[..axis]).into_iter().enumerate() {
            let start =
                index.slice().iter().zip(self.strides()).map(|(i, stride)| i * stride).sum();
            let to = &mut copy.buffer[count * rows * width..(count + 1) * rows * width];
            device.copy::<T>(&from[start..from.len()], to, block)?;
        }
        Ok(copy)
    }

    /// Saturates, so that a bounds check catches absurd strides.
    fn extent(&self) -> Range<usize> {
        if self.is_empty() {
            return 0..0;
        }
        let axes = self.shape().iter().zip(self.strides());
        let steps = axes.map(|(len, &stride)| (len - 1).saturating_mul(stride));
        self.first..steps.fold(self.first + 1, usize::saturating_add)
    }
}

impl<D: Device, T: Element, S: DerefMut<Target = D::Slice<T>>> Tensor<D, T, S> {
    /// Like [`storage`](Self::storage), for writing.
    pub fn storage_mut(&mut self) -> &mut D::Slice<T> {
        let extent = self.extent();
        &mut self.buffer[extent]
    }

    /// Borrows the elements for writing.
    pub fn view_mut(&mut self) -> TensorViewMut<'_, D, T> {
        let (shape, strides) = (self.shape.clone(), self.strides.clone());
        Tensor { buffer: self.storage_mut(), first: 0, shape, strides, kind: PhantomData }
    }
}

impl<D: Device, T: Element, S: Clone> Clone for Tensor<D, T, S> {
    fn clone(&self) -> Self {
        let (shape, strides) = (self.shape.clone(), self.strides.clone());
        Self { buffer: self.buffer.clone(), shape, strides, ..*self }
    }
}

impl<D: Device, T: Element, S> fmt::Debug for Tensor<D, T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, strides) = (self.shape.slice(), self.strides.slice());
        write!(f, "Tensor({shape:?} of {}, strides {strides:?})", T::DTYPE)
    }
}
