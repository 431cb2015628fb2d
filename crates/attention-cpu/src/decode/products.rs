//! The decode path's two products on one tile. Both broadcast a few rows of factors, queries or
//! weights, over a matrix in its stored type. As in a stripe, each output is one chain from zero.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use headspan_simd::{BLOCK_BYTES, Isa, Real, Simd, Vector, Widen, dispatch, round_to_bf16};
use headspan_tensor::{DType, Element};
use ndarray::ArrayView2;

use super::keys::Columns;
use super::lookahead::Lookahead;
use crate::TILE;
use crate::aligned::Aligned;
use crate::call::Call;
use crate::sight::{self, Keys};
use crate::source::{Number, Stored, Tile, VectorOf};

/// The most rows that share one load of a key or a value. More meet it again in L1. The portable set
/// does without the larger blocks, which would only lengthen the build.
const fn most_rows<S: Simd>() -> usize {
    if matches!(S::ISA, Isa::Portable) { 2 } else { 4 }
}

/// The most vectors of sums for each row.
pub(super) const VECTORS: usize = 4;

/// The steps along a sum that are taken together, between two checks of bounds: four, or two in f64.
pub(super) const fn quad<E: Widen>() -> usize {
    BLOCK_BYTES / size_of::<E::Real>()
}

/// Rounds queries or weights to bf16, if the call does.
pub(super) fn round_factors<R: Number>(call: &Call<R>, factors: &mut [R]) {
    if call.paired {
        let factors: &mut [f32] = cast_slice_mut(factors);
        dispatch!(call.target, |_simd| for factor in factors {
            *factor = f32::from_bits(round_to_bf16(*factor));
        });
    }
}

/// Writes the `[rows, TILE]` scores of `k`, while prefetching half of `ahead`.
pub(super) fn score<E: Stored>(
    call: &Call<E::Real>,
    queries: &[E::Real],
    k: Columns<E>,
    ahead: Lookahead,
    scores: &mut [E::Real],
) {
    let (rows, steps, columns) = (scores.len() / TILE, 0..k.steps, k.keys.clone());
    Product {
        rows,
        factors: queries,
        steps,
        columns,
        decay: None,
        out: scores,
        ahead,
        ahead_shares: 2,
    }
    .run(call, k);
}

/// A tile of values, of which only those `seen` may be read.
pub(super) struct Values<'a, 't, E: Widen> {
    pub(super) tile: Tile<'t, E>,
    pub(super) seen: Keys,
    pub(super) widened: &'a mut Aligned<E::Real>,
}

/// Adds values, by their `[rows, TILE]` weights, to `results` scaled by `decay`, while prefetching
/// `ahead`.
pub(super) fn accumulate<R: Number, E: Stored<Real = R>>(
    call: &Call<R>,
    weights: &[R],
    Values { tile, seen, widened }: Values<E>,
    ahead: Lookahead,
    decay: &[R],
    results: &mut [R],
) {
    let (Range { start, end }, dim) = (sight::span(seen), call.padded(tile.dim()));
    let steps = start / quad::<E>() * quad::<E>()..end.next_multiple_of(quad::<E>());
    let unseen = sight::between(steps.clone()) & !seen;
    let (rows, decay) = (decay.len(), Some(decay));
    let product = Product {
        rows,
        factors: weights,
        steps,
        columns: 0..dim,
        decay,
        out: results,
        ahead,
        ahead_shares: 1,
    };
    if unseen == 0 && dim == tile.dim() {
        return product.run(call, tile);
    }
    // A weight of zero would not keep a NaN out of the sum.
    let widened = widened.resize(TILE * dim);
    tile.widen(call.target, Real::from_f64(1.0), widened, dim);
    sight::runs(unseen).for_each(|keys| widened[keys.start * dim..keys.end * dim].fill(R::ZERO));
    let widened = ArrayView2::from_shape((TILE, dim), &*widened).expect("it has this size");
    product.run(call, Tile::new(widened, None));
}

/// The right side of a [`Product`].
pub(super) trait Matrix<E: Widen> {
    /// Whether its columns may be no multiple of [`VECTORS`] vectors.
    const RAGGED: bool;

    /// Loads `(step, vector)` from the [`quad`] at `step` and some whole vectors of columns.
    fn part<S: Simd>(
        &self,
        simd: S,
        step: usize,
        columns: Range<usize>,
    ) -> impl Fn(usize, usize) -> VectorOf<E, S>;
}

impl<E: Widen> Matrix<E> for Tile<'_, E> {
    const RAGGED: bool = true;

    #[inline(always)]
    fn part<S: Simd>(
        &self,
        simd: S,
        step: usize,
        columns: Range<usize>,
    ) -> impl Fn(usize, usize) -> VectorOf<E, S> {
        self.vectors(simd, step..step + quad::<E>(), columns)
    }
}

/// `out = factors × matrix`, plus the old `out` times its row's `decay` if there is one.
struct Product<'a, R> {
    rows: usize,
    factors: &'a [R],
    /// Whole [`quad`]s.
    steps: Range<usize>,
    /// Whole vectors.
    columns: Range<usize>,
    decay: Option<&'a [R]>,
    out: &'a mut [R],
    ahead: Lookahead,
    /// This product prefetches one of so many shares of `ahead`.
    ahead_shares: usize,
}

impl<R: Number> Product<'_, R> {
    fn run<E: Widen<Real = R> + Element>(mut self, call: &Call<R>, matrix: impl Matrix<E>) {
        if const { !matches!(E::DTYPE, DType::F64) } && call.paired {
            dispatch!(call.target, |simd| self.by_rows::<E, _, true>(simd, matrix));
        } else {
            dispatch!(call.target, |simd| self.by_rows::<E, _, false>(simd, matrix));
        }
    }

    #[inline(always)]
    fn by_rows<E: Widen<Real = R> + Element, S: Simd, const PAIRED: bool>(
        &mut self,
        simd: S,
        matrix: impl Matrix<E>,
    ) {
        let (most, vectors) = (most_rows::<S>(), self.columns.len() / VectorOf::<E, S>::LANES);
        let passes = |rows: usize| match rows {
            0 => 0,
            3.. if S::REGISTERS < 32 => vectors / 2 + vectors % 2,
            _ => vectors / VECTORS + vectors % VECTORS,
        };
        let passes = self.rows / most * passes(most) + passes(self.rows % most);
        self.ahead.pace(self.ahead_shares, passes * self.steps.len() / quad::<E>());
        for first in (0..self.rows).step_by(most) {
            // As many columns as leave registers for the factors.
            let rows = most.min(self.rows - first);
            if rows == 1 {
                self.by_columns::<E, S, _, 1, VECTORS, PAIRED>(simd, &matrix, first);
            } else if const { most_rows::<S>() == 2 } || rows == 2 {
                self.by_columns::<E, S, _, 2, VECTORS, PAIRED>(simd, &matrix, first);
            } else if const { S::REGISTERS < 32 } {
                match rows {
                    3 => self.by_columns::<E, S, _, 3, 2, PAIRED>(simd, &matrix, first),
                    _ => self.by_columns::<E, S, _, 4, 2, PAIRED>(simd, &matrix, first),
                }
            } else {
                match rows {
                    3 => self.by_columns::<E, S, _, 3, VECTORS, PAIRED>(simd, &matrix, first),
                    _ => self.by_columns::<E, S, _, 4, VECTORS, PAIRED>(simd, &matrix, first),
                }
            }
        }
    }

    #[inline(always)]
    fn by_columns<
        E: Widen<Real = R> + Element,
        S: Simd,
        M: Matrix<E>,
        const N: usize,
        const W: usize,
        const PAIRED: bool,
    >(
        &mut self,
        simd: S,
        matrix: &M,
        first: usize,
    ) {
        let (lanes, mut column) = (VectorOf::<E, S>::LANES, self.columns.start);
        while column + W * lanes <= self.columns.end {
            self.block::<E, S, N, W, PAIRED>(simd, matrix, first, column);
            column += W * lanes;
        }
        while M::RAGGED && column < self.columns.end {
            self.block::<E, S, N, 1, PAIRED>(simd, matrix, first, column);
            column += lanes;
        }
    }

    /// Does `N` rows from `first`, by `W` vectors from `column`.
    #[inline(always)]
    fn block<
        E: Widen<Real = R> + Element,
        S: Simd,
        const N: usize,
        const W: usize,
        const PAIRED: bool,
    >(
        &mut self,
        simd: S,
        matrix: &impl Matrix<E>,
        first: usize,
        column: usize,
    ) {
        let (lanes, depth) = (VectorOf::<E, S>::LANES, self.factors.len() / self.rows);
        let (mut rows, mut ahead) = ([self.factors; N], self.ahead);
        for i in 0..N {
            rows[i] = &self.factors[(first + i) * depth..][..self.steps.end];
        }
        let mut sums = [[VectorOf::<E, S>::splat(simd, R::ZERO); W]; N];
        let mut step = self.steps.start;
        while step < self.steps.end {
            ahead.beat(quad::<E>() * W * lanes * size_of::<E>());
            let (load, mut factors) = (matrix.part(simd, step, column..column + W * lanes), rows);
            for i in 0..N {
                factors[i] = &rows[i][step..step + quad::<E>()];
            }
            for turn in 0..quad::<E>() {
                // The bf16 dot product adds the second of a pair before the first.
                let turn = turn ^ usize::from(PAIRED);
                for j in 0..W {
                    let mut loaded = load(turn, j);
                    if PAIRED && E::DTYPE != DType::Bf16 {
                        loaded = loaded.round_to_bf16();
                    }
                    for i in 0..N {
                        sums[i][j] =
                            loaded.mul_add(Vector::splat(simd, factors[i][turn]), sums[i][j]);
                    }
                }
            }
            step += quad::<E>();
        }
        self.ahead = ahead;
        let stride = self.out.len() / self.rows;
        for i in 0..N {
            let out = &mut self.out[(first + i) * stride + column..][..W * lanes];
            for j in 0..W {
                if let Some(decay) = self.decay {
                    let old = VectorOf::<E, S>::load(simd, &out[j * lanes..]);
                    sums[i][j] = old.mul_add(Vector::splat(simd, decay[first + i]), sums[i][j]);
                }
                sums[i][j].store(&mut out[j * lanes..]);
            }
        }
    }
}
