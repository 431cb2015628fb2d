//! Comparing a result with the expected one.

use std::fmt;

/// Where a result is furthest from the expected one.
#[derive(Default)]
pub(super) struct Worst {
    /// NaN if either side is NaN anywhere, which no tolerance passes.
    pub(super) error: f64,
    position: Vec<usize>,
    actual: f64,
    expected: f64,
}

impl Worst {
    pub(super) fn of(actual: &[f64], expected: &[f64], shape: &[usize]) -> Self {
        let error = |index: usize| (actual[index] - expected[index]).abs();
        // With the sign cleared, NaN is the largest in the total order. The first of equals wins.
        let worst = (0..actual.len()).rev().max_by(|&a, &b| error(a).total_cmp(&error(b)));
        let Some(index) = worst else { return Self::default() };
        let (mut position, mut rest) = (shape.to_vec(), index);
        for axis in position.iter_mut().rev() {
            (*axis, rest) = (rest % *axis, rest / *axis);
        }
        Self { error: error(index), position, actual: actual[index], expected: expected[index] }
    }
}

impl fmt::Display for Worst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { error, position, actual, expected } = self;
        write!(
            f,
            "at {position:?} the result is {actual:?} and {expected:?} was expected, an error of {error:.3e}"
        )
    }
}
