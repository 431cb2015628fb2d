//! The online softmax on `[rows, TILE]` scores.

use headspan_simd::{MAX_LANES, Real, Vector};

use super::Running;
use crate::TILE;
use crate::softmax::{self, CHAINS, first_lane};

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
        let mut max = lanes[0];
        for &lane in &lanes[1..V::LANES] {
            max = if lane > max { lane } else { max };
        }

        let new = V::splat(simd, max);
        for scores in scores.chunks_exact_mut(V::LANES) {
            (V::load(simd, scores) - softmax::offset(new)).exp().store(scores);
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
