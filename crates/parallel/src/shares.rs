use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::{Error, Result};

/// The relative amount of work for each of some parts, written `2,1,1`. A share may be zero.
#[derive(Debug, Clone, PartialEq)]
pub struct Shares {
    weights: Vec<f64>,
    /// The sum of the weights before each part, and then of all.
    bounds: Vec<f64>,
}

const EXPECTED: &str = "a list of shares such as 2,1,1: none negative, and not all zero";

impl Shares {
    /// Fails unless the weights are finite, none is negative, and one is positive.
    pub fn new(weights: impl Into<Vec<f64>>) -> Result<Self> {
        let shares = Self::of(weights.into());
        if shares.weights.iter().all(|&weight| weight >= 0.0) && shares.total().is_normal() {
            return Ok(shares);
        }
        Err(Error::Parse { text: shares.to_string(), expected: EXPECTED })
    }

    /// Equal shares for at least one part.
    pub fn equal(parts: usize) -> Self {
        Self::of(vec![1.0; parts.max(1)])
    }

    pub(crate) fn of(weights: Vec<f64>) -> Self {
        let mut sum = 0.0;
        let after_each = weights.iter().map(|weight| {
            sum += weight;
            sum
        });
        Self { bounds: [0.0].into_iter().chain(after_each).collect(), weights }
    }

    pub(crate) fn total(&self) -> f64 {
        self.bounds[self.weights.len()]
    }

    /// Each part's weight.
    pub fn weights(&self) -> &[f64] {
        &self.weights
    }

    /// Whether all parts have the same share.
    pub fn are_equal(&self) -> bool {
        self.weights.iter().all(|&weight| weight == self.weights[0])
    }

    /// One part's run of `0..total`, in whole `unit`s but for the end. The parts' runs follow one
    /// another, each within one unit of its share, and part 0 is the last to go without.
    pub fn cut(&self, part: usize, total: usize, unit: usize) -> Range<usize> {
        let units = total.div_ceil(unit.max(1));
        let bound = |index: usize| match self.bounds.get(index) {
            Some(&before) if before < self.total() => {
                let whole = (units as f64 * before / self.total()).ceil() as usize;
                whole.saturating_mul(unit.max(1)).min(total)
            }
            _ => total,
        };
        bound(part)..bound(part + 1)
    }

    /// The part that the `index`th of an endless run of equal jobs goes to. Equal shares take turns.
    pub fn deal(&self, index: usize) -> usize {
        /// Stepping by the golden ratio spreads any number of jobs most evenly.
        const STEP: f64 = 0.618_033_988_749_894_9;
        if self.are_equal() {
            return index % self.weights.len();
        }
        let point = (index as f64 * STEP).fract() * self.total();
        self.bounds[1..self.weights.len()].partition_point(|&bound| bound <= point)
    }
}

impl fmt::Display for Shares {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.weights.iter().map(f64::to_string).collect::<Vec<_>>().join(","))
    }
}

impl FromStr for Shares {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let weights: Option<Vec<f64>> =
            text.split(',').map(|weight| weight.trim().parse().ok()).collect();
        let shares = weights.and_then(|weights| Self::new(weights).ok());
        shares.ok_or_else(|| Error::Parse { text: text.to_owned(), expected: EXPECTED })
    }
}
