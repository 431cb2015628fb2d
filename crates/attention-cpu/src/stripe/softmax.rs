//! The online softmax on `[keys, width]` scores. `width` is the length of the first per-row slice.

use headspan_simd::{Real, Vector};

use super::Running;
use crate::softmax::{self, CHAINS, Join};

#[inline(always)]
pub(super) fn raise_max<V: Vector>(
    simd: V::Simd,
    scores: &[V::Scalar],
    max: &mut [V::Scalar],
    sum: &mut [V::Scalar],
    decay: &mut [V::Scalar],
) {
    let width = max.len();
    for lane in (0..width).step_by(V::LANES) {
        let old = V::load(simd, &max[lane..]);
        let mut chains = [old; CHAINS];
        let mut keys = scores.chunks_exact(CHAINS * width);
        for keys in &mut keys {
            for i in 0..CHAINS {
                chains[i] = chains[i].max(V::load(simd, &keys[i * width + lane..]));
            }
        }
        let mut new = chains[0].max(chains[1]).max(chains[2].max(chains[3]));
        for key in keys.remainder().chunks_exact(width) {
            new = new.max(V::load(simd, &key[lane..]));
        }
        let factor = softmax::decay(old, new);
        (V::load(simd, &sum[lane..]) * factor).store(&mut sum[lane..]);
        factor.store(&mut decay[lane..]);
        new.store(&mut max[lane..]);
    }
}

#[inline(always)]
pub(super) fn exponentiate<V: Vector>(
    simd: V::Simd,
    scores: &mut [V::Scalar],
    max: &[V::Scalar],
    sum: &mut [V::Scalar],
) {
    let width = max.len();
    for lane in (0..width).step_by(V::LANES) {
        let offset = softmax::offset(V::load(simd, &max[lane..]));
        let mut chains = [V::splat(simd, Real::ZERO); CHAINS];
        let mut keys = scores.chunks_exact_mut(CHAINS * width);
        for keys in &mut keys {
            for i in 0..CHAINS {
                chains[i] = chains[i] + weigh(&mut keys[i * width + lane..], offset);
            }
        }
        let rest = keys.into_remainder();
        for i in 0..CHAINS - 1 {
            if i * width < rest.len() {
                chains[i] = chains[i] + weigh(&mut rest[i * width + lane..], offset);
            }
        }
        (V::load(simd, &sum[lane..]) + softmax::total(chains)).store(&mut sum[lane..]);
    }
}

/// Replaces a vector of scores by their weights, and returns those.
#[inline(always)]
fn weigh<V: Vector>(scores: &mut [V::Scalar], offset: V) -> V {
    let weights = (V::load(offset.simd(), scores) - offset).exp();
    weights.store(scores);
    weights
}

#[inline(always)]
pub(super) fn join<V: Vector>(
    simd: V::Simd,
    ours: &mut Running<V::Scalar>,
    theirs: &Running<V::Scalar>,
    width: usize,
) {
    for lane in (0..width).step_by(V::LANES) {
        let (max, sum) = (&mut ours.max.0[lane..], &mut ours.sum.0[lane..]);
        let join = Join::new(V::load(simd, max), V::load(simd, &theirs.max.0[lane..]));
        join.max.store(max);
        join.of(V::load(simd, sum), V::load(simd, &theirs.sum.0[lane..])).store(sum);
        let columns = ours.results.chunks_exact_mut(width).zip(theirs.results.chunks_exact(width));
        for (ours, theirs) in columns {
            let (ours, theirs) = (&mut ours[lane..], &theirs[lane..]);
            join.of(V::load(simd, ours), V::load(simd, theirs)).store(ours);
        }
    }
}
