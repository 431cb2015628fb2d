//! The steps of the online softmax that every path must round alike. A vector holds one row in each
//! lane, or the same row in all of them.

use headspan_simd::{MAX_LANES, Real, Vector};

/// A tile's weights are added up in this many chains, key `k` in chain `k mod 4`: with keys across
/// the lanes, one chain would be all latency.
pub(crate) const CHAINS: usize = 4;

/// The sum of the chains. It is the same wherever they start, so a tile may be trimmed.
#[inline(always)]
pub(crate) fn total<T: Copy + std::ops::Add<Output = T>>(chains: [T; CHAINS]) -> T {
    (chains[0] + chains[2]) + (chains[1] + chains[3])
}

/// What to subtract from scores under `max`. A row that has seen no key has a maximum of −∞, and
/// −∞ − −∞ is NaN; any finite value gives its hidden scores their weight of zero.
#[inline(always)]
pub(crate) fn offset<V: Vector>(max: V) -> V {
    V::splat(max.simd(), Real::MIN).max(max)
}

/// What a rise of the maximum leaves of earlier sums.
#[inline(always)]
pub(crate) fn decay<V: Vector>(old_max: V, new_max: V) -> V {
    (old_max - offset(new_max)).exp()
}

/// The join of two partial results.
#[derive(Clone, Copy)]
pub(crate) struct Join<V> {
    pub(crate) max: V,
    our_decay: V,
    their_decay: V,
}

impl<V: Vector> Join<V> {
    #[inline(always)]
    pub(crate) fn new(our_max: V, their_max: V) -> Self {
        let max = our_max.max(their_max);
        Self { max, our_decay: decay(our_max, max), their_decay: decay(their_max, max) }
    }

    /// Joins two sums, or two values. It is not fused, so that the sides may be swapped.
    #[inline(always)]
    pub(crate) fn of(self, ours: V, theirs: V) -> V {
        ours * self.our_decay + theirs * self.their_decay
    }
}

#[inline(always)]
pub(crate) fn first_lane<V: Vector>(vector: V) -> V::Scalar {
    let mut lanes = [Real::ZERO; MAX_LANES];
    vector.store(&mut lanes);
    lanes[0]
}
