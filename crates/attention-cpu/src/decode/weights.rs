//! The online softmax on `[rows, TILE]` scores.

use headspan_simd::{MAX_LANES, Real, Vector, exp_each};

use super::streams::Running;
use crate::TILE;
use crate::softmax::{self, CHAINS, first_lane};

/// The vectors whose exponentials overlap. A tile has a multiple of this on every instruction set.
const TOGETHER: usize = 4;

/// Turns scores into weights, and brings each row's maximum and sum up to date. `decay` becomes what
/// that leaves of the row's values.
#[inline(always)]
pub(super) fn exponentiate<V: Vector>(
    simd: V::Simd,
    scores: &mut [V::Scalar],
    running: &mut Running<V::Scalar>,
    decay: &mut [V::Scalar],
) {
    for (row, scores) in scores.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
        let old = V::splat(simd, running.max[row]);
        let mut largest = old;
        for scores in scores.chunks_exact(V::LANES) {
            largest = largest.max(V::load(simd, scores));
        }
        let mut lanes = [Real::ZERO; MAX_LANES];
        largest.store(&mut lanes);
        for level in (0..V::LANES.ilog2()).rev() {
            for i in 0..1 << level {
                let other = lanes[i + (1 << level)];
                lanes[i] = if other > lanes[i] { other } else { lanes[i] };
            }
        }
        let max = lanes[0];

        let new = V::splat(simd, max);
        for scores in scores.chunks_exact_mut(TOGETHER * V::LANES) {
            let mut exponents = [new; TOGETHER];
            for i in 0..TOGETHER {
                exponents[i] = V::load(simd, &scores[i * V::LANES..]) - softmax::offset(new);
            }
            let weights = exp_each(exponents);
            for i in 0..TOGETHER {
                weights[i].store(&mut scores[i * V::LANES..]);
            }
        }
        let mut chains = [Real::ZERO; CHAINS];
        for weights in scores.as_chunks::<CHAINS>().0 {
            for i in 0..CHAINS {
                chains[i] = chains[i] + weights[i];
            }
        }
        (running.max[row], decay[row]) = (max, first_lane(softmax::decay(old, new)));
        running.sum[row] = running.sum[row] * decay[row] + softmax::total(chains);
    }
}
