use std::sync::Arc;

use crate::{Error, Result};

/// A mask with a value for each score, shaped `[batch, heads, queries, keys]`.
///
/// An axis of length 1 is broadcast. A longer axis must cover the problem, and a short sequence of
/// a ragged batch uses its top-left corner.
#[derive(Debug, Clone)]
pub struct DenseMask {
    shape: [usize; 4],
    values: Arc<DenseValues>,
}

/// The row-major values of a [`DenseMask`].
#[derive(Debug, Clone, PartialEq)]
pub enum DenseValues {
    /// `true` is visible.
    Boolean(Vec<bool>),
    /// Added to the scaled scores. −∞ hides the key.
    F32(Vec<f32>),
    /// Added to the scaled scores. −∞ hides the key.
    F64(Vec<f64>),
}

/// One query's row of a [`DenseMask`].
#[derive(Debug, Clone, Copy)]
pub struct DenseRow<'a> {
    values: &'a DenseValues,
    start: usize,
    stride: usize,
}

impl DenseRow<'_> {
    /// What is added to the score of the key at this global position, or `None` if it is hidden.
    #[inline]
    pub fn bias(self, key: usize) -> Option<f64> {
        let index = self.start + key * self.stride;
        let bias = match self.values {
            DenseValues::Boolean(visible) => return visible.get(index)?.then_some(0.0),
            DenseValues::F32(biases) => f64::from(*biases.get(index)?),
            DenseValues::F64(biases) => *biases.get(index)?,
        };
        (bias != f64::NEG_INFINITY).then_some(bias)
    }
}

impl DenseMask {
    /// Fails unless there are as many values as the shape says.
    pub fn new(shape: [usize; 4], values: DenseValues) -> Result<Self> {
        let len = match &values {
            DenseValues::Boolean(values) => values.len(),
            DenseValues::F32(values) => values.len(),
            DenseValues::F64(values) => values.len(),
        };
        let expected = shape.into_iter().fold(1, usize::saturating_mul);
        Error::check_eq("the number of values in the mask", len, expected)?;
        Ok(Self { shape, values: Arc::new(values) })
    }

    /// `[batch, heads, queries, keys]`
    pub const fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The distance between neighbours along each axis: 0 where it is broadcast.
    #[inline]
    pub fn strides(&self) -> [usize; 4] {
        let (mut strides, mut stride) = ([0; 4], 1_usize);
        for (axis, &len) in self.shape.iter().enumerate().rev() {
            strides[axis] = if len == 1 { 0 } else { stride };
            stride = stride.saturating_mul(len);
        }
        strides
    }

    /// The values.
    pub fn values(&self) -> &DenseValues {
        &self.values
    }

    /// Whether it adds to scores, besides hiding keys.
    pub fn is_additive(&self) -> bool {
        !matches!(*self.values, DenseValues::Boolean(_))
    }

    /// The row at these global indices.
    #[inline]
    pub fn row(&self, sequence: usize, head: usize, query: usize) -> DenseRow<'_> {
        let strides = self.strides();
        let start = sequence * strides[0] + head * strides[1] + query * strides[2];
        DenseRow { values: &self.values, start, stride: strides[3] }
    }

    pub(crate) fn check_covers(&self, needed: [usize; 4]) -> Result<()> {
        const AXES: [&str; 4] = [
            "the mask's batch size",
            "the mask's number of heads",
            "the mask's number of queries",
            "the mask's number of keys",
        ];
        for ((what, actual), expected) in AXES.into_iter().zip(self.shape).zip(needed) {
            if actual != 1 && actual < expected {
                return Err(Error::Mismatch { what, expected, actual });
            }
        }
        Ok(())
    }
}
