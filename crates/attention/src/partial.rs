use std::fmt;

use headspan_tensor::{Device, Error as DeviceError, Slice};

use crate::{Accumulator, Error, Order, Output, Result};

/// Attention on some of the keys, before the softmax's division: a row's result would be
/// `values / sum`, and its log-sum-exp `max + ln(sum)`. Unlike a log-sum-exp, that loses nothing
/// beside a huge score.
///
/// Only the kind of kernel that wrote it can [join](crate::Attention::join_partials) or
/// [finish](crate::Attention::finish_partial) it: a kernel with no partial results of its own keeps
/// its log-sum-exp in `max`, and never touches `sum`.
#[non_exhaustive]
pub struct PartialResult<'a, D: Device, A: Accumulator> {
    /// Dense rows of `value_dim`.
    pub values: &'a mut D::Slice<A>,
    /// Each row's largest score: −∞ if it saw no key.
    pub max: &'a mut D::Slice<A>,
    /// Each row's sum of weights, `exp(score − max)`.
    pub sum: &'a mut D::Slice<A>,
    /// The order of the rows in all three.
    pub order: Order,
}

/// The elements of a buffer that holds a [`PartialResult`] of so many rows.
pub const fn partial_len(rows: usize, value_dim: usize) -> usize {
    rows.saturating_mul(value_dim.saturating_add(2))
}

impl<'a, D: Device, A: Accumulator> PartialResult<'a, D, A> {
    /// A token-major partial result in one buffer of [`partial_len`], as it travels between ranks.
    pub fn within(buffer: &'a mut D::Slice<A>, value_dim: usize) -> Self {
        let rows = buffer.len() / partial_len(1, value_dim);
        let (values, rest) = buffer.split_at_mut(rows * value_dim);
        let (max, sum) = rest.split_at_mut(rows);
        Self { values, max, sum, order: Order::TokenMajor }
    }

    /// Replaces the order.
    pub fn in_order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Its values, with `max` in the place of a log-sum-exp. Fails unless `sum` is as long as `max`.
    pub fn as_output(&mut self) -> Result<Output<'_, D, A>> {
        self.value_dim()?;
        Ok(Output::partial(self.values, self.max).in_order(self.order))
    }

    /// Fails unless `other` has the same rows in the same order. Returns their width.
    pub fn check_joined(&self, other: &PartialResult<D, A>) -> Result<usize> {
        other.value_dim()?;
        self.check_rows(other.values.len(), other.max.len(), other.order)
    }

    /// Fails unless `out` has the same rows in the same order. Returns their width.
    pub fn check_finished(&self, out: &Output<D, A>) -> Result<usize> {
        let rows = out.log_sum_exp.as_ref().map_or(self.max.len(), |rows| rows.len());
        self.check_rows(out.values.len(), rows, out.order)
    }

    fn check_rows(&self, values: usize, rows: usize, order: Order) -> Result<usize> {
        Error::check_eq("the number of a partial result's values", self.values.len(), values)?;
        Error::check_eq("the number of a partial result's rows", self.max.len(), rows)?;
        if order != self.order {
            return Err(Error::Unsupported("partial results in two orders".into()));
        }
        self.value_dim()
    }

    fn value_dim(&self) -> Result<usize> {
        let rows = self.max.len();
        let dim = self.values.len().checked_div(rows).unwrap_or(1).max(1);
        DeviceError::check_len("a partial result's values", self.values.len(), rows * dim)?;
        DeviceError::check_len("a partial result's sums", self.sum.len(), rows)?;
        Ok(dim)
    }
}

impl<D: Device, A: Accumulator> fmt::Debug for PartialResult<'_, D, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PartialResult({} rows of {}, {:?})", self.max.len(), A::DTYPE, self.order)
    }
}
