//! The online softmax on `[keys, width]` scores. `width` is the length of the first per-row slice.

use headspan_simd::{Real, Vector};

/// What to subtract from scores under `max`. A row that has seen no key has a maximum of −∞, and
/// −∞ − −∞ is NaN; any finite value gives its hidden scores their weight of zero.
#[inline(always)]
fn offset<V: Vector>(max: V) -> V {
    V::splat(max.simd(), Real::MIN).max(max)
}

#[inline(always)]
pub(super) fn raise_max<V: Vector>(
    simd: V::Simd,
    scores: &[V::Scalar],
    max: &mut [V::Scalar],
    sum: &mut [V::Scalar],
    decay: &mut [V::Scalar],
) {
    /// Independent chains, to cover the latency of a maximum.
    const CHAINS: usize = 4;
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
        let factor = (old - offset(new)).exp();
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
        let offset = offset(V::load(simd, &max[lane..]));
        let mut total = V::splat(simd, Real::ZERO);
        for key in scores.chunks_exact_mut(width) {
            let weight = (V::load(simd, &key[lane..]) - offset).exp();
            weight.store(&mut key[lane..]);
            total = total + weight;
        }
        (V::load(simd, &sum[lane..]) + total).store(&mut sum[lane..]);
    }
}

#[inline(always)]
pub(super) fn normalise<V: Vector>(simd: V::Simd, results: &mut [V::Scalar], sum: &[V::Scalar]) {
    let width = sum.len();
    for lane in (0..width).step_by(V::LANES) {
        let inverse = V::splat(simd, Real::from_f64(1.0)) / V::load(simd, &sum[lane..]);
        // Adding zero turns −0 into 0: hidden keys in a neighbour's tile can flip that sign.
        let zero = V::splat(simd, Real::ZERO);
        for column in results.chunks_exact_mut(width) {
            V::load(simd, &column[lane..]).mul_add(inverse, zero).store(&mut column[lane..]);
        }
    }
}
