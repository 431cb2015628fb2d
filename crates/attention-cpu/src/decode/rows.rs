//! The decode path's loops over one tile. Scores are `[rows, TILE]`, and the rows of queries and
//! results are padded to whole vectors.

use std::ops::Range;

use headspan_attention::Mass;
use headspan_simd::{MAX_LANES, Real, Simd, Vector, Widen};
use headspan_tensor::Element;

use crate::TILE;
use crate::source::{Number, Row, Tile, VectorOf};

/// The most rows that share one load of a key or a value. More meet it again in L1.
const ROWS: usize = 4;

/// Scores `keys` against every query, while prefetching as many rows of `ahead`.
#[inline(always)]
pub(super) fn score<E: Widen, S: Simd>(
    simd: S,
    queries: &[E::Real],
    k: &Tile<E>,
    keys: Range<usize>,
    ahead: &Tile<E>,
    scores: &mut [E::Real],
) {
    let dim = queries.len() / (scores.len() / TILE);
    for (queries, scores) in queries.chunks(ROWS * dim).zip(scores.chunks_mut(ROWS * TILE)) {
        match scores.len() / TILE {
            1 => score_rows::<E, S, 1>(simd, queries, k, keys.clone(), ahead, scores),
            2 => score_rows::<E, S, 2>(simd, queries, k, keys.clone(), ahead, scores),
            3 => score_rows::<E, S, 3>(simd, queries, k, keys.clone(), ahead, scores),
            _ => score_rows::<E, S, ROWS>(simd, queries, k, keys.clone(), ahead, scores),
        }
    }
}

#[inline(always)]
fn score_rows<E: Widen, S: Simd, const N: usize>(
    simd: S,
    queries: &[E::Real],
    k: &Tile<E>,
    keys: Range<usize>,
    ahead: &Tile<E>,
    scores: &mut [E::Real],
) {
    let lanes = VectorOf::<E, S>::LANES;
    let whole = k.dim() / lanes * lanes;
    let mut rows = [queries; N];
    for i in 0..N {
        rows[i] = &queries[i * (queries.len() / N)..][..k.dim().next_multiple_of(lanes)];
    }
    // Two keys share each load of a query. An odd last key is its own partner.
    for key in keys.clone().step_by(2) {
        let pair = [key, (key + 1).min(keys.end - 1)];
        let keys = [k.row(pair[0]), k.row(pair[1])];
        ahead.prefetch(pair[0], 0..ahead.dim());
        ahead.prefetch(pair[1], 0..ahead.dim());
        let mut sums = [[Vector::splat(simd, Real::ZERO); 2]; N];
        for vector in 0..whole / lanes {
            add_products::<E, S, N, true>(simd, &rows, &keys, vector * lanes, &mut sums);
        }
        if whole < k.dim() {
            add_products::<E, S, N, false>(simd, &rows, &keys, whole, &mut sums);
        }
        for i in 0..N {
            scores[i * TILE + pair[0]] = sums[i][0].sum();
            scores[i * TILE + pair[1]] = sums[i][1].sum();
        }
    }
}

#[inline(always)]
fn add_products<E: Widen, S: Simd, const N: usize, const WHOLE: bool>(
    simd: S,
    queries: &[&[E::Real]; N],
    keys: &[Row<E>; 2],
    column: usize,
    sums: &mut [[VectorOf<E, S>; 2]; N],
) {
    let keys = [keys[0].load::<S, WHOLE>(simd, column), keys[1].load::<S, WHOLE>(simd, column)];
    for i in 0..N {
        let query = VectorOf::<E, S>::load(simd, &queries[i][column..]);
        sums[i] = [query.mul_add(keys[0], sums[i][0]), query.mul_add(keys[1], sums[i][1])];
    }
}

/// Turns one row's scores into weights, and brings its mass and its result up to the new maximum.
#[inline(always)]
pub(super) fn softmax<V: Vector<Scalar: Number>>(
    simd: V::Simd,
    scores: &mut [V::Scalar],
    result: &mut [V::Scalar],
    mass: &mut Mass,
) {
    let mut largest = V::splat(simd, Real::MIN);
    for scores in scores.chunks_exact(V::LANES) {
        largest = largest.max(V::load(simd, scores));
    }
    let mut lanes = [Real::MIN; MAX_LANES];
    largest.store(&mut lanes);
    let max = lanes[..V::LANES].iter().fold(mass.max, |max, lane| max.max(lane.to_f64()));
    if max > mass.max {
        let decay = (mass.max - max).exp();
        *mass = Mass { max, sum: mass.sum * decay };
        for result in result.chunks_exact_mut(V::LANES) {
            (V::load(simd, result) * V::splat(simd, Real::from_f64(decay))).store(result);
        }
    }
    let (offset, mut sum) = (V::splat(simd, Real::from_f64(max)), V::splat(simd, Real::ZERO));
    for scores in scores.chunks_exact_mut(V::LANES) {
        let weights = (V::load(simd, scores) - offset).exp();
        weights.store(scores);
        sum = sum + weights;
    }
    mass.sum += Element::to_f64(sum.sum());
}

/// Adds the values of `keys`, by their weights, while prefetching as many rows of `ahead`.
#[inline(always)]
pub(super) fn accumulate<'t, E: Widen, S: Simd>(
    simd: S,
    weights: &[E::Real],
    v: &Tile<'t, E>,
    keys: Range<usize>,
    ahead: &Tile<'t, E>,
    results: &mut [E::Real],
) {
    let dim = results.len() / (weights.len() / TILE);
    for (weights, results) in weights.chunks(ROWS * TILE).zip(results.chunks_mut(ROWS * dim)) {
        let pass = Pass { simd, weights, v, keys: keys.clone(), ahead };
        // As many columns as leave half of the registers for sums.
        match (weights.len() / TILE, S::REGISTERS >= 32) {
            (1, _) => pass.all_columns::<1, 8>(results),
            (2, true) => pass.all_columns::<2, 8>(results),
            (2, false) => pass.all_columns::<2, 4>(results),
            (3, true) => pass.all_columns::<3, 4>(results),
            (3, false) => pass.all_columns::<3, 2>(results),
            (_, true) => pass.all_columns::<ROWS, 4>(results),
            (_, false) => pass.all_columns::<ROWS, 2>(results),
        }
    }
}

struct Pass<'a, 't, E: Widen, S> {
    simd: S,
    weights: &'a [E::Real],
    v: &'a Tile<'t, E>,
    keys: Range<usize>,
    ahead: &'a Tile<'t, E>,
}

impl<E: Widen, S: Simd> Pass<'_, '_, E, S> {
    const LANES: usize = VectorOf::<E, S>::LANES;

    #[inline(always)]
    fn all_columns<const N: usize, const VECTORS: usize>(&self, results: &mut [E::Real]) {
        let mut column = 0;
        while column + VECTORS * Self::LANES <= self.v.dim() {
            column += self.columns::<N, VECTORS, true>(column, results);
        }
        while VECTORS > 4 && column + 4 * Self::LANES <= self.v.dim() {
            column += self.columns::<N, 4, true>(column, results);
        }
        while column < self.v.dim() {
            column += self.columns::<N, 1, false>(column, results);
        }
    }

    /// Does `VECTORS` vectors of columns from `first`, and returns how many columns that is.
    #[inline(always)]
    fn columns<const N: usize, const VECTORS: usize, const WHOLE: bool>(
        &self,
        first: usize,
        results: &mut [E::Real],
    ) -> usize {
        let (simd, weights) = (self.simd, &self.weights[..N * TILE]);
        let mut sums = [[VectorOf::<E, S>::splat(simd, Real::ZERO); VECTORS]; N];
        for key in self.keys.start..self.keys.end.min(TILE) {
            self.ahead.prefetch(key, first..first + VECTORS * Self::LANES);
            let row = self.v.row(key);
            for j in 0..VECTORS {
                let values = row.load::<S, WHOLE>(simd, first + j * Self::LANES);
                for i in 0..N {
                    sums[i][j] =
                        values.mul_add(Vector::splat(simd, weights[i * TILE + key]), sums[i][j]);
                }
            }
        }
        let dim = results.len() / N;
        for i in 0..N {
            for j in 0..VECTORS {
                let result = &mut results[i * dim + first + j * Self::LANES..];
                (sums[i][j] + Vector::load(simd, result)).store(result);
            }
        }
        VECTORS * Self::LANES
    }
}
