//! The online softmax on `[keys, width]` scores, where the keys are whole pairs. `width` is the length
//! of the first per-row slice.

use headspan_simd::{MAX_VECTORS, Real, Vector, exp_each};

use super::Running;
use crate::softmax::{self, CHAINS, Join};

/// Calls `work` with the width as a constant, which unrolls its loops and spares their bounds checks.
#[inline(always)]
fn with_width<V: Vector>(width: usize, work: impl FnOnce(usize)) {
    match width / V::LANES {
        1 => work(V::LANES),
        2 => work(2 * V::LANES),
        _ => work(MAX_VECTORS * V::LANES),
    }
}

#[inline(always)]
pub(super) fn raise_max<V: Vector>(
    simd: V::Simd,
    scores: &[V::Scalar],
    max: &mut [V::Scalar],
    sum: &mut [V::Scalar],
    decay: &mut [V::Scalar],
) {
    with_width::<V>(
        max.len(),
        #[inline(always)]
        |width| {
            let vectors = width / V::LANES;
            let mut old = [V::splat(simd, Real::ZERO); MAX_VECTORS];
            for j in 0..vectors {
                old[j] = V::load(simd, &max[j * V::LANES..]);
            }
            // Keys come in pairs, and two chains cover the latency of a maximum.
            let mut chains = [old; 2];
            for pair in scores.chunks_exact(2 * width) {
                for i in 0..2 {
                    for j in 0..vectors {
                        chains[i][j] =
                            chains[i][j].max(V::load(simd, &pair[i * width + j * V::LANES..]));
                    }
                }
            }
            for j in 0..vectors {
                let (new, lane) = (chains[0][j].max(chains[1][j]), j * V::LANES);
                let factor = softmax::decay(old[j], new);
                (V::load(simd, &sum[lane..]) * factor).store(&mut sum[lane..]);
                factor.store(&mut decay[lane..]);
                new.store(&mut max[lane..]);
            }
        },
    );
}

#[inline(always)]
pub(super) fn exponentiate<V: Vector>(
    simd: V::Simd,
    scores: &mut [V::Scalar],
    max: &[V::Scalar],
    sum: &mut [V::Scalar],
) {
    with_width::<V>(
        max.len(),
        #[inline(always)]
        |width| {
            for j in 0..width / V::LANES {
                let lane = j * V::LANES;
                let offset = softmax::offset(V::load(simd, &max[lane..]));
                let mut chains = [V::splat(simd, Real::ZERO); CHAINS];
                let mut keys = scores.chunks_exact_mut(CHAINS * width);
                for keys in &mut keys {
                    weigh::<V, CHAINS>(&mut keys[lane..], width, offset, &mut chains);
                }
                if let pair @ [_, ..] = keys.into_remainder() {
                    weigh::<V, 2>(&mut pair[lane..], width, offset, &mut chains);
                }
                (V::load(simd, &sum[lane..]) + softmax::total(chains)).store(&mut sum[lane..]);
            }
        },
    );
}

/// Replaces a vector of scores on each of `N` keys by their weights, and adds those to `chains`.
#[inline(always)]
fn weigh<V: Vector, const N: usize>(
    scores: &mut [V::Scalar],
    width: usize,
    offset: V,
    chains: &mut [V; CHAINS],
) {
    let mut exponents = [offset; N];
    for i in 0..N {
        exponents[i] = V::load(offset.simd(), &scores[i * width..]) - offset;
    }
    let weights = exp_each(exponents);
    for i in 0..N {
        weights[i].store(&mut scores[i * width..]);
        chains[i] = chains[i] + weights[i];
    }
}

#[inline(always)]
pub(super) fn join<V: Vector>(
    simd: V::Simd,
    ours: &mut Running<V::Scalar>,
    theirs: &Running<V::Scalar>,
    width: usize,
) {
    with_width::<V>(
        width,
        #[inline(always)]
        |width| {
            let mut joins =
                [Join::new(V::load(simd, &ours.max.0), V::load(simd, &theirs.max.0)); MAX_VECTORS];
            for j in 0..width / V::LANES {
                let lane = j * V::LANES;
                let (max, sum) = (&mut ours.max.0[lane..], &mut ours.sum.0[lane..]);
                joins[j] = Join::new(V::load(simd, max), V::load(simd, &theirs.max.0[lane..]));
                joins[j].max.store(max);
                joins[j].of(V::load(simd, sum), V::load(simd, &theirs.sum.0[lane..])).store(sum);
            }
            let columns =
                ours.results.chunks_exact_mut(width).zip(theirs.results.chunks_exact(width));
            for (ours, theirs) in columns {
                for j in 0..width / V::LANES {
                    let (ours, theirs) = (&mut ours[j * V::LANES..], &theirs[j * V::LANES..]);
                    joins[j].of(V::load(simd, ours), V::load(simd, theirs)).store(ours);
                }
            }
        },
    );
}
