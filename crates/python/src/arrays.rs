//! Borrowing NumPy's arrays as views.

use headspan_attention_cpu::ndarray::{ArrayViewD, ArrayViewMutD};
use headspan_attention_cpu::{MaskView, bf16, f16};
use numpy::{
    PyArrayDescrMethods, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyReadwriteArrayDyn,
    PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::Array;

/// An element, with the type that carries it in NumPy.
///
/// # Safety
/// Both types must have one size and alignment, and be valid for any bits.
pub(crate) unsafe trait Carried: Sized {
    type Carrier: numpy::Element;

    fn view(carriers: ArrayViewD<'_, Self::Carrier>) -> ArrayViewD<'_, Self> {
        // SAFETY: the types are interchangeable, and the new view borrows for as long as the old.
        unsafe { carriers.raw_view().cast::<Self>().deref_into_view() }
    }

    fn view_mut(mut carriers: ArrayViewMutD<'_, Self::Carrier>) -> ArrayViewMutD<'_, Self> {
        // SAFETY: as above, and the old view is given up.
        unsafe { carriers.raw_view_mut().cast::<Self>().deref_into_view_mut() }
    }
}

macro_rules! carried {
    ($($type:ty: $carrier:ty),*) => {$(
        // SAFETY: both are plain numbers of one width.
        unsafe impl Carried for $type {
            type Carrier = $carrier;
        }
    )*};
}

// NumPy has no bf16.
carried!(f64: f64, f32: f32, f16: f16, bf16: u16);

pub(crate) fn holds<T: Carried>(array: &Array) -> bool {
    array.dtype().is_equiv_to(&numpy::dtype::<T::Carrier>(array.py()))
}

fn typed<'a, 'py, T: numpy::Element>(
    array: &'a Array<'py>,
) -> PyResult<&'a Bound<'py, PyArrayDyn<T>>> {
    if !array.is_aligned() || array.ndim() > 4 {
        return Err(PyValueError::new_err("an array must be aligned, and have at most 4 axes"));
    }
    Ok(array.cast()?)
}

pub(crate) fn read<'py, T: Carried>(
    array: &Array<'py>,
) -> PyResult<PyReadonlyArrayDyn<'py, T::Carrier>> {
    Ok(typed(array)?.try_readonly()?)
}

pub(crate) fn write<'py, T: Carried>(
    array: &Array<'py>,
) -> PyResult<PyReadwriteArrayDyn<'py, T::Carrier>> {
    if may_overlap_itself(array) {
        return Err(PyValueError::new_err("out has strides with which its elements may overlap"));
    }
    Ok(typed(array)?.try_readwrite()?)
}

/// `ndarray`'s rule for a mutable view: each axis steps over all that the finer axes span.
fn may_overlap_itself(array: &Array) -> bool {
    let strides = array.strides().iter().map(|stride| stride.unsigned_abs());
    let mut axes: Vec<(usize, usize)> = strides.zip(array.shape().iter().copied()).collect();
    axes.sort_unstable();
    let mut span = array.dtype().itemsize();
    for (stride, len) in axes.into_iter().filter(|&(_, len)| len > 1) {
        if stride < span {
            return !array.shape().contains(&0);
        }
        span = span.saturating_add(stride.saturating_mul(len - 1));
    }
    false
}

/// NumPy gives an empty array strides of zero, which `ndarray` takes for overlapping elements.
pub(crate) fn writable<'a, T: Carried>(
    lent: &'a mut PyReadwriteArrayDyn<'_, T::Carrier>,
) -> ArrayViewMutD<'a, T> {
    match ArrayViewMutD::from_shape(lent.shape(), &mut []) {
        Ok(empty) => empty,
        Err(_) => T::view_mut(lent.as_array_mut()),
    }
}

/// A mask that NumPy has lent.
pub(crate) enum LentMask<'py> {
    Boolean(PyReadonlyArrayDyn<'py, bool>),
    Bf16(PyReadonlyArrayDyn<'py, u16>),
    F16(PyReadonlyArrayDyn<'py, f16>),
    F32(PyReadonlyArrayDyn<'py, f32>),
    F64(PyReadonlyArrayDyn<'py, f64>),
}

impl<'py> LentMask<'py> {
    pub(crate) fn new(mask: &Array<'py>) -> PyResult<Self> {
        Ok(if holds::<f32>(mask) {
            Self::F32(read::<f32>(mask)?)
        } else if holds::<bf16>(mask) {
            Self::Bf16(read::<bf16>(mask)?)
        } else if holds::<f16>(mask) {
            Self::F16(read::<f16>(mask)?)
        } else if holds::<f64>(mask) {
            Self::F64(read::<f64>(mask)?)
        } else {
            Self::Boolean(typed(mask)?.try_readonly()?)
        })
    }

    pub(crate) fn view(&self) -> MaskView<'_> {
        match self {
            Self::Boolean(flags) => {
                // SAFETY: `self` holds the borrow. NumPy's `bool` may be any byte, so it is read as one.
                MaskView::from_flags(unsafe { flags.as_raw_array().cast::<u8>().deref_into_view() })
            }
            Self::Bf16(biases) => bf16::view(biases.as_array()).into(),
            Self::F16(biases) => biases.as_array().into(),
            Self::F32(biases) => biases.as_array().into(),
            Self::F64(biases) => biases.as_array().into(),
        }
    }
}
