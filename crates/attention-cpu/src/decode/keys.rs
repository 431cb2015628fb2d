//! A tile of keys, transposed in the type that it is stored in: the narrower the elements, the fewer
//! the shuffles.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_simd::{BLOCK_BYTES, Simd, Vector, dispatch};
use ndarray::ArrayView2;

use super::lookahead::Lookahead;
use super::products::{VECTORS, quad};
use crate::TILE;
use crate::aligned::Aligned;
use crate::call::Call;
use crate::source::{Stored, Tile};

/// Scratch for [`Columns`]. Its elements are of whatever type the keys are.
#[derive(Default)]
pub(super) struct Transposed {
    columns: Aligned<f32>,
    scales: Vec<[f32; TILE]>,
    /// A copy of keys that are too few or too narrow to be read in whole blocks.
    padded: Aligned<f32>,
}

/// Keys with one step along the head to a row.
pub(super) struct Columns<'a, E> {
    /// `[key_dim, TILE]`, with rows of zeros up to a whole [`quad`].
    pub(super) values: &'a [[E; TILE]],
    /// For i8, `[blocks, TILE]`.
    pub(super) scales: &'a [[f32; TILE]],
    /// Shifting a step right by this gives its block.
    pub(super) block_shift: u32,
    /// The keys that are there: a multiple of [`VECTORS`] vectors.
    pub(super) keys: Range<usize>,
}

impl Transposed {
    /// Transposes at least `keys`, while prefetching half of `ahead`.
    pub(super) fn load<E: Stored>(
        &mut self,
        call: &Call<E::Real>,
        tile: &Tile<E>,
        keys: Range<usize>,
        ahead: &mut Lookahead,
    ) -> Columns<'_, E> {
        // Also a whole number of the vectors of stored elements that come out of a transpose.
        let grain = VECTORS * call.lanes;
        let keys = keys.start / grain * grain..keys.end.next_multiple_of(grain);
        let dim = tile.dim().next_multiple_of(BLOCK_BYTES / size_of::<E>());
        let words = TILE * dim * size_of::<E>() / size_of::<f32>();

        let columns = self.columns.resize(words);
        ahead.pace(
            2,
            keys.len() * dim * size_of::<E>().pow(2)
                / (BLOCK_BYTES * call.lanes * size_of::<E::Real>()),
        );
        let mut transpose_from = |rows: Tile<E>| {
            dispatch!(call.target, |simd| transpose(simd, rows, keys.clone(), ahead, columns));
        };
        if tile.len() < keys.end || tile.dim() < dim {
            let padded: &mut [E] = cast_slice_mut(self.padded.resize(words));
            for (key, to) in
                padded.chunks_exact_mut(dim).enumerate().take(keys.end).skip(keys.start)
            {
                let from = if key < tile.len() { tile.row(key).stored() } else { &[] };
                to[..from.len()].copy_from_slice(from);
                to[from.len()..].fill(E::zeroed());
            }
            let padded = ArrayView2::from_shape((TILE, dim), &*padded);
            // Only the stored values are read here.
            let scales = ndarray::aview2(&[[1.0]; TILE]);
            transpose_from(Tile::new(padded.expect("it was sized for this shape"), Some(scales)));
        } else {
            transpose_from(*tile);
        }

        self.scales.resize(tile.row(0).scales().len(), [0.0; TILE]);
        if !self.scales.is_empty() {
            for key in keys.start..keys.end.min(tile.len()) {
                let blocks = self.scales.iter_mut().zip(tile.row(key).scales());
                blocks.for_each(|(to, &scale)| to[key] = scale);
            }
        }
        let steps = tile.dim().next_multiple_of(quad::<E>());
        let values = &cast_slice(columns).as_chunks().0[..steps];
        Columns { values, scales: &self.scales, block_shift: tile.block_shift(), keys }
    }

    pub(super) fn bytes(&self) -> usize {
        self.columns.bytes() + size_of_val(&*self.scales) + self.padded.bytes()
    }
}

/// Each 16-byte block of a vector transposes a square of its own, and the squares lie one below
/// another, so a vector comes out with one column of them all.
#[inline(always)]
fn transpose<E: Stored, S: Simd>(
    simd: S,
    rows: Tile<E>,
    keys: Range<usize>,
    lookahead: &mut Lookahead,
    to: &mut [f32],
) {
    let side = BLOCK_BYTES / size_of::<E>();
    let height = size_of::<S::F32>() / size_of::<E>();
    let column_words = TILE * size_of::<E>() / size_of::<f32>();
    let mut ahead = *lookahead;
    for (block, to) in to.chunks_exact_mut(side * column_words).enumerate() {
        for first in keys.clone().step_by(height) {
            ahead.beat();
            let blocks = rows.blocks(first..first + height, block);
            let mut square = [S::F32::splat(simd, 0.0); BLOCK_BYTES];
            for i in 0..side {
                square[i] = simd.load_blocks(
                    #[inline(always)]
                    |below| blocks(below * side + i),
                );
            }
            // A perfect shuffle rotates each element's (row, column) index by one bit.
            for _ in 0..side.ilog2() {
                let before = square;
                for i in 0..side / 2 {
                    (square[2 * i], square[2 * i + 1]) =
                        S::interleave_blocks(before[i], before[i + side / 2], size_of::<E>());
                }
            }
            let at = first % TILE / height * S::F32::LANES;
            for i in 0..side {
                square[i].store(&mut to[i * column_words + at..]);
            }
        }
    }
    *lookahead = ahead;
}
