//! `eˣ = 2ⁿ · eʳ`, where `n` is the integer nearest `x / ln 2` and `|r| ≤ ln 2 / 2`.

use std::f64::consts::LOG2_E;

use crate::{Real, Vector};

/// What `exp` needs to know of a float type. It also seals [`Real`].
#[allow(unreachable_pub)]
pub trait Constants {
    /// An `x` whose `n` has the biased exponent 0, so that `2ⁿ` is built as exactly zero.
    const UNDERFLOW: f64;
    /// Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
    const ROUNDER: f64;
    /// `ln 2` in two parts, the first so short that its product with any `n` is exact.
    const LN_2: [f64; 2];
    /// The degree at which the Taylor series of `eʳ` is within one ε.
    const DEGREE: usize;
}

impl Constants for f32 {
    const UNDERFLOW: f64 = -88.0;
    const ROUNDER: f64 = (3 << 22) as f64 + 127.0;
    const LN_2: [f64; 2] = [0.693_359_375, -2.121_944_400_546_905_8e-4];
    const DEGREE: usize = 6;
}

impl Constants for f64 {
    const UNDERFLOW: f64 = -709.0;
    const ROUNDER: f64 = (3_u64 << 51) as f64 + 1023.0;
    const LN_2: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
    const DEGREE: usize = 12;
}

const INVERSE_FACTORIALS: [f64; 13] = {
    let mut terms = [1.0; 13];
    let mut n = 1;
    while n < terms.len() {
        terms[n] = terms[n - 1] / n as f64;
        n += 1;
    }
    terms
};

#[inline(always)]
fn constant<V: Vector>(like: V, value: f64) -> V {
    V::splat(like.simd(), V::Scalar::from_f64(value))
}

/// [`Vector::exp`] of several vectors, a step at a time: one alone is a chain too long for a core to
/// overlap well with the next.
#[inline(always)]
#[doc(hidden)]
pub fn exp_each<V: Vector, const N: usize>(all: [V; N]) -> [V; N] {
    let (mut r, mut rounded, mut series) = (all, all, all);
    let [high, low] = V::Scalar::LN_2;
    for i in 0..N {
        let x = constant(all[i], V::Scalar::UNDERFLOW).max(all[i]);
        let rounder = constant(x, V::Scalar::ROUNDER);
        rounded[i] = x.mul_add(constant(x, LOG2_E), rounder);
        let n = rounded[i] - rounder;
        r[i] = n.mul_add(constant(x, -low), n.mul_add(constant(x, -high), x));
        series[i] = constant(x, INVERSE_FACTORIALS[V::Scalar::DEGREE]);
    }
    for degree in (0..V::Scalar::DEGREE).rev() {
        for i in 0..N {
            series[i] = series[i].mul_add(r[i], constant(r[i], INVERSE_FACTORIALS[degree]));
        }
    }
    for i in 0..N {
        series[i] = series[i] * rounded[i].low_bits_to_exponent();
    }
    series
}
