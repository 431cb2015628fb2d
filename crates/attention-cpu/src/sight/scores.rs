//! The arithmetic on one tile's scores: soft-capping, biases, ALiBi and hiding.
//!
//! Each step is a scalar formula without fused operations, in loops that the compiler turns into
//! vector instructions. So a score gets the same bits in both layouts, on every instruction set.

use std::ops::Range;

use headspan_simd::{MAX_LANES, Real, Vector, transpose_square};

use super::Keys;
use crate::TILE;

/// What runs across the lanes of the scores' vectors.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Lanes {
    /// The scores are `[keys, width]`, where `width` is the rows in whole vectors.
    Rows { width: usize },
    /// The scores are `[rows, stride]`, with each row's keys side by side.
    Keys { stride: usize },
}

/// The scores of some rows on some keys of a tile.
pub(super) struct Scores<'a, V: Vector> {
    pub(super) simd: V::Simd,
    /// Starts at the first of `keys`.
    pub(super) values: &'a mut [V::Scalar],
    pub(super) rows: usize,
    pub(super) keys: Range<usize>,
    pub(super) lanes: Lanes,
}

/// Selects for a hidden key, whose score may be NaN, and adds for any other.
#[inline(always)]
fn biased<R: Real>(score: R, bias: R) -> R {
    if bias == R::NEG_INFINITY { bias } else { score + bias }
}

impl<R: Real, V: Vector<Scalar = R>> Scores<'_, V> {
    /// Replaces each score on `keys` by `formula(score, of_row(row), of_key(key))`.
    #[inline(always)]
    fn update<A: Copy, B: Copy>(
        &mut self,
        keys: Range<usize>,
        of_row: impl Fn(usize) -> A,
        of_key: impl Fn(usize) -> B,
        formula: impl Fn(R, A, B) -> R,
    ) {
        let skipped = keys.start - self.keys.start;
        match self.lanes {
            Lanes::Rows { width } => {
                for first in (0..self.rows).step_by(V::LANES) {
                    let mut rows = [of_row(first); MAX_LANES];
                    for lane in 0..V::LANES {
                        rows[lane] = of_row((first + lane).min(self.rows - 1));
                    }
                    let all = self.values[skipped * width..].chunks_exact_mut(width);
                    for (key, scores) in keys.clone().zip(all) {
                        let (key, scores) = (of_key(key), &mut scores[first..][..V::LANES]);
                        let mut new = [R::ZERO; MAX_LANES];
                        V::load(self.simd, scores).store(&mut new);
                        for lane in 0..V::LANES {
                            new[lane] = formula(new[lane], rows[lane], key);
                        }
                        V::load(self.simd, &new).store(scores);
                    }
                }
            }
            Lanes::Keys { stride } => {
                for row in 0..self.rows {
                    let (scores, row) = (&mut self.values[row * stride + skipped..], of_row(row));
                    for (key, score) in keys.clone().zip(scores) {
                        *score = formula(*score, row, of_key(key));
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn soft_cap(&mut self, cap: f64) {
        let (cap, inverse, keys) = (R::from_f64(cap), R::from_f64(cap.recip()), self.keys.len());
        // The rows of a stripe are one run of memory.
        let (runs, len, stride) = match self.lanes {
            Lanes::Rows { width } => (1, keys * width, 0),
            Lanes::Keys { stride } => (self.rows, keys, stride),
        };
        for run in 0..runs {
            for score in &mut self.values[run * stride..][..len] {
                *score = cap * tanh(*score * inverse);
            }
        }
    }

    /// Adds the same biases to every row.
    #[inline(always)]
    pub(super) fn add_to_all(&mut self, biases: &[R; TILE]) {
        if biases.iter().fold(false, |any, &bias| any | (bias != R::ZERO)) {
            let of_key = |key: usize| biases[key % TILE];
            self.update(self.keys.clone(), |_| (), of_key, |score, (), bias| biased(score, bias));
        }
    }

    /// Adds its own biases to each of a vector's worth of rows, from `first` on.
    #[inline(always)]
    pub(super) fn add(&mut self, first: usize, biases: &[&[R; TILE]; MAX_LANES]) {
        let Range { start, end } = self.keys;
        match self.lanes {
            Lanes::Rows { width } => {
                // Two plain loops run twice as fast as one that checks which keys are wanted.
                let zero = V::splat(self.simd, R::ZERO);
                let mut columns = [zero; TILE];
                for corner in (0..TILE / V::LANES).map(|square| square * V::LANES) {
                    let mut square = [zero; MAX_LANES];
                    for lane in 0..V::LANES {
                        square[lane] = V::load(self.simd, &biases[lane][corner..]);
                    }
                    transpose_square(&mut square);
                    columns[corner..][..V::LANES].copy_from_slice(&square[..V::LANES]);
                }
                for (scores, &column) in
                    self.values.chunks_exact_mut(width).zip(&columns[start..end])
                {
                    add_vector(&mut scores[first..][..V::LANES], column);
                }
            }
            Lanes::Keys { stride } => {
                for (row, biases) in (first..self.rows).zip(&biases[..V::LANES]) {
                    let scores = self.values[row * stride..].iter_mut();
                    for (score, &bias) in scores.zip(&biases[start..end]) {
                        *score = biased(*score, bias);
                    }
                }
            }
        }
    }

    /// Subtracts `slope · |query − key|`. `of_row` gives the slope and the query's position.
    #[inline(always)]
    pub(super) fn alibi(&mut self, of_row: impl Fn(usize) -> [R; 2], positions: &[R; TILE]) {
        let formula = |score, [slope, query]: [R; 2], key: R| {
            let (back, ahead) = (query - key, key - query);
            score - slope * if back > ahead { back } else { ahead }
        };
        self.update(self.keys.clone(), of_row, |key| positions[key % TILE], formula);
    }

    /// Sets the score of each key that its row does not see to −∞.
    #[inline(always)]
    pub(super) fn hide(&mut self, visible: &[Keys]) {
        // A word of bits is as wide as a lane.
        const WORD: usize = u32::BITS as usize;
        for first in (self.keys.start / WORD * WORD..self.keys.end).step_by(WORD) {
            self.update(
                self.keys.start.max(first)..self.keys.end.min(first + WORD),
                |row| (visible[row] >> first) as u32,
                |key| 1_u32 << (key % WORD),
                // Adding zero keeps the compiler from a masked store, which is slow on AMD's CPUs.
                |score, word, bit| if word & bit == 0 { R::NEG_INFINITY } else { score + R::ZERO },
            );
        }
    }
}

#[inline(always)]
fn add_vector<V: Vector>(scores: &mut [V::Scalar], biases: V) {
    let mut lanes = [V::Scalar::ZERO; MAX_LANES];
    biases.store(&mut lanes);
    for lane in 0..V::LANES {
        lanes[lane] = biased(scores[lane], lanes[lane]);
    }
    V::load(biases.simd(), &lanes).store(scores);
}

/// The most coefficients in either polynomial of [`lambert`].
const TERMS: usize = 15;

/// Lambert's continued fraction `tanh x = x / (1 + x² / (3 + x² / (5 + …)))`, cut off after `depth`
/// levels, as the coefficients of `[P, Q]` in `x · P(x²) / Q(x²)`. All are positive, so nothing
/// cancels, and a small `x` keeps its relative accuracy.
const fn lambert(depth: usize) -> [[f64; TERMS]; 2] {
    let (mut numerator, mut denominator) = ([0.0; TERMS], [0.0; TERMS]);
    denominator[0] = 1.0;
    let mut level = depth;
    while level > 0 {
        // 1 / (odd + x² P / Q) = (Q / odd) / (Q + x² P / odd)
        let (odd, inner, mut power) = ((2 * level - 1) as f64, numerator, 0);
        while power < TERMS {
            numerator[power] = denominator[power] / odd;
            denominator[power] += if power > 0 { inner[power - 1] / odd } else { 0.0 };
            power += 1;
        }
        level -= 1;
    }
    [numerator, denominator]
}

/// `tanh x`, with a relative error under 4 ε. It keeps NaN.
#[inline(always)]
fn tanh<R: Real>(x: R) -> R {
    // Past the limit, `tanh` rounds to 1. Up to it, the fraction at this depth is within ε / 10.
    let (limit, terms, [numerator, denominator]) = if size_of::<R>() == 4 {
        (9.0, 8, const { lambert(14) })
    } else {
        (19.0, 15, const { lambert(29) })
    };
    let (least, most) = (R::from_f64(-limit), R::from_f64(limit));
    let x = if x < least { least } else { x };
    let x = if x > most { most } else { x };
    let (mut p, mut q) = (R::from_f64(numerator[terms - 1]), R::from_f64(denominator[terms - 1]));
    for power in (0..terms - 1).rev() {
        p = p * (x * x) + R::from_f64(numerator[power]);
        q = q * (x * x) + R::from_f64(denominator[power]);
    }
    x * p / q
}

#[cfg(test)]
mod tests {
    use super::tanh;

    #[test]
    fn tanh_keeps_its_error_bound_and_its_limits() {
        let small = (0..100).map(|halvings| 0.5_f64.powi(halvings));
        for x in (-25_000..25_000).map(|step| f64::from(step) / 999.0).chain(small) {
            let (single, exact) = (f64::from(tanh(x as f32)), f64::from(x as f32).tanh());
            assert!((single - exact).abs() <= 4.0 * f64::from(f32::EPSILON) * exact.abs(), "{x}");
            assert!((tanh(x) - x.tanh()).abs() <= 4.0 * f64::EPSILON * x.tanh().abs(), "{x}");
        }
        assert!(tanh(f32::NAN).is_nan() && (tanh(f32::NEG_INFINITY) + 1.0).abs() < 1e-6);
    }
}
