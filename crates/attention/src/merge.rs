use headspan_tensor::Error as Device;

use crate::{Accumulator, Result};

/// A softmax's denominator, `sum · exp(max)`, in a form that neither overflows nor loses `sum` in
/// the rounding of a huge `max`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mass {
    /// The exponent that was taken out.
    pub max: f64,
    /// What is left; 0 if no key was seen.
    pub sum: f64,
}

impl Mass {
    /// The mass of no keys.
    pub const EMPTY: Self = Self { max: f64::NEG_INFINITY, sum: 0.0 };

    /// The mass whose natural logarithm this is.
    pub fn from_log(log_sum_exp: f64) -> Self {
        if log_sum_exp == f64::NEG_INFINITY {
            Self::EMPTY
        } else {
            Self { max: log_sum_exp, sum: 1.0 }
        }
    }

    /// Its natural logarithm: −∞ if empty.
    pub fn log(self) -> f64 {
        self.max + libm::log(self.sum)
    }

    /// Merges another partial result of one row into `row`, whose mass this is. Whatever an empty
    /// side holds is ignored.
    pub fn merge<A: Accumulator>(&mut self, row: &mut [A], other: Self, other_row: &[A]) {
        if other.sum == 0.0 {
            return;
        }
        if self.sum == 0.0 {
            row.iter_mut().zip(other_row).for_each(|(ours, &theirs)| *ours = theirs);
            *self = other;
            return;
        }
        let max = self.max.max(other.max);
        let shares = [*self, other].map(|mass| mass.sum * libm::exp(mass.max - max));
        *self = Self { max, sum: shares[0] + shares[1] };
        let [our_weight, their_weight] = shares.map(|share| A::from_f64(share / self.sum));
        for (ours, &theirs) in row.iter_mut().zip(other_row) {
            *ours = *ours * our_weight + theirs * their_weight;
        }
    }
}

/// Merges a partial result on other keys into `values` and `log_sum_exp`, row by row, which gives
/// the result on both sets of keys.
pub fn merge<A: Accumulator>(
    values: &mut [A],
    log_sum_exp: &mut [A],
    other_values: &[A],
    other_log_sum_exp: &[A],
) -> Result<()> {
    let dim = values.len().checked_div(log_sum_exp.len()).unwrap_or(1).max(1);
    Device::check_len("a partial result", values.len(), dim * log_sum_exp.len())?;
    Device::check_len("the other partial result", other_values.len(), values.len())?;
    Device::check_len("the other log-sum-exp", other_log_sum_exp.len(), log_sum_exp.len())?;
    let others = other_values.chunks(dim).zip(other_log_sum_exp);
    for ((row, log), (other_row, other_log)) in values.chunks_mut(dim).zip(log_sum_exp).zip(others)
    {
        let mut mass = Mass::from_log(log.to_f64());
        mass.merge(row, Mass::from_log(other_log.to_f64()), other_row);
        *log = A::from_f64(mass.log());
    }
    Ok(())
}
