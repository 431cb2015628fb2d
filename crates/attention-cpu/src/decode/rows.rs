//! The decode path's loops over one tile. Scores are `[rows, TILE]`, and the rows of queries and
//! results are padded to whole vectors.

use std::ops::Range;

use headspan_attention::Mass;
use headspan_simd::{MAX_LANES, Real, Simd, Vector, Widen};
use headspan_tensor::Element;

use crate::TILE;
use crate::source::{Number, Row, STREAMS, Tile, VectorOf};

/// The most rows that share one load of a key or a value. More meet it again in L1.
const ROWS: usize = 4;

/// The columns of a key between two bounds checks: whole vectors on every instruction set.
const BLOCK: usize = 32;

/// Prefetches a row of the next tile for each row's worth of columns that a pass has read. Whole
/// rows at an even pace come far faster than the same lines in bursts, or column by column.
struct Lookahead<'t, E> {
    next: Tile<'t, E>,
    turn: usize,
    /// The width of the tile being read, and the columns read since the last prefetch.
    dim: usize,
    read: usize,
}

impl<'t, E: Widen> Lookahead<'t, E> {
    #[inline(always)]
    fn new(next: Tile<'t, E>, dim: usize, turn: usize) -> Self {
        Self { next, turn, dim, read: 0 }
    }

    #[inline(always)]
    fn advance<S: Simd>(&mut self, columns: usize) {
        // Long streams give the CPU's own prefetcher time to take over.
        let streams = if S::PREFETCHES_STREAMS { STREAMS } else { 2 };
        self.read += columns;
        while self.read >= self.dim {
            self.next.prefetch(self.turn, streams);
            (self.turn, self.read) = (self.turn + 1, self.read - self.dim);
        }
    }
}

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
        let (keys, k, ahead) = (keys.clone(), *k, *ahead);
        // As many keys as leave half of the registers for sums.
        match (scores.len() / TILE, S::REGISTERS >= 32) {
            (1, _) => score_rows::<E, S, 1, 4>(simd, queries, k, keys, ahead, scores),
            (2, _) => score_rows::<E, S, 2, 4>(simd, queries, k, keys, ahead, scores),
            (3, true) => score_rows::<E, S, 3, 4>(simd, queries, k, keys, ahead, scores),
            (3, false) => score_rows::<E, S, 3, 2>(simd, queries, k, keys, ahead, scores),
            (_, true) => score_rows::<E, S, ROWS, 4>(simd, queries, k, keys, ahead, scores),
            (_, false) => score_rows::<E, S, ROWS, 2>(simd, queries, k, keys, ahead, scores),
        }
    }
}

/// `KEYS` keys at a time share each load of `N` queries.
#[inline(always)]
fn score_rows<E: Widen, S: Simd, const N: usize, const KEYS: usize>(
    simd: S,
    queries: &[E::Real],
    k: Tile<E>,
    keys: Range<usize>,
    ahead: Tile<E>,
    scores: &mut [E::Real],
) {
    let (lanes, dim) = (VectorOf::<E, S>::LANES, k.dim());
    let mut ahead = Lookahead::new(ahead, dim, keys.start);
    let mut rows = [queries; N];
    for i in 0..N {
        rows[i] = &queries[i * (queries.len() / N)..][..dim.next_multiple_of(lanes)];
    }
    for first in keys.clone().step_by(KEYS) {
        // A short last group repeats the last key.
        let key = |j: usize| (first + j).min(keys.end - 1);
        let mut group = [k.row(first); KEYS];
        for j in 0..KEYS {
            group[j] = k.row(key(j));
        }
        let mut sums = [[Vector::splat(simd, Real::ZERO); KEYS]; N];
        let mut column = 0;
        while column + BLOCK <= dim {
            ahead.advance::<S>(KEYS * BLOCK);
            let (mut rows, mut group) = (rows, group);
            for i in 0..N {
                rows[i] = &rows[i][column..][..BLOCK];
            }
            for j in 0..KEYS {
                group[j] = group[j].part(column, BLOCK);
            }
            for vector in 0..BLOCK / lanes {
                add_products::<E, S, N, KEYS, true>(simd, &rows, &group, vector * lanes, &mut sums);
            }
            column += BLOCK;
        }
        ahead.advance::<S>(KEYS * (dim - column));
        for column in (column..dim).step_by(lanes) {
            add_products::<E, S, N, KEYS, false>(simd, &rows, &group, column, &mut sums);
        }
        for i in 0..N {
            for j in 0..KEYS {
                scores[i * TILE + key(j)] = sums[i][j].sum();
            }
        }
    }
}

#[inline(always)]
fn add_products<E: Widen, S: Simd, const N: usize, const KEYS: usize, const WHOLE: bool>(
    simd: S,
    queries: &[&[E::Real]; N],
    keys: &[Row<E>; KEYS],
    column: usize,
    sums: &mut [[VectorOf<E, S>; KEYS]; N],
) {
    let mut loaded = sums[0];
    for j in 0..KEYS {
        loaded[j] = keys[j].load::<S, WHOLE>(simd, column);
    }
    for i in 0..N {
        let query = VectorOf::<E, S>::load(simd, &queries[i][column..]);
        for j in 0..KEYS {
            sums[i][j] = query.mul_add(loaded[j], sums[i][j]);
        }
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
        let ahead = Lookahead::new(*ahead, v.dim(), keys.start);
        let mut pass = Pass { simd, weights, v: *v, keys: keys.clone(), ahead };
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
    v: Tile<'t, E>,
    keys: Range<usize>,
    ahead: Lookahead<'t, E>,
}

impl<E: Widen, S: Simd> Pass<'_, '_, E, S> {
    const LANES: usize = VectorOf::<E, S>::LANES;

    #[inline(always)]
    fn all_columns<const N: usize, const VECTORS: usize>(&mut self, results: &mut [E::Real]) {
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
        &mut self,
        first: usize,
        results: &mut [E::Real],
    ) -> usize {
        let (simd, weights) = (self.simd, &self.weights[..N * TILE]);
        let mut sums = [[VectorOf::<E, S>::splat(simd, Real::ZERO); VECTORS]; N];
        let len = if WHOLE { VECTORS * Self::LANES } else { Self::LANES.min(self.v.dim() - first) };
        for key in self.keys.start..self.keys.end.min(TILE) {
            self.ahead.advance::<S>(len);
            let row = self.v.row(key).part(first, len);
            for j in 0..VECTORS {
                let values = row.load::<S, WHOLE>(simd, j * Self::LANES);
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
