//! A tile of keys, transposed in the type that it is stored in: the narrower the elements, the fewer
//! the shuffles.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_simd::{BLOCK_BYTES, Simd, Vector, Widen, dispatch};
use ndarray::ArrayView2;

use super::lookahead::Lookahead;
use super::products::{Matrix, VECTORS, quad};
use crate::TILE;
use crate::aligned::Aligned;
use crate::call::Call;
use crate::source::{Stored, Tile, VectorOf};

/// Scratch for [`Columns`]. Its elements are of whatever type the keys are.
#[derive(Default)]
pub(super) struct Transposed {
    columns: Aligned<f32>,
    scales: Vec<[f32; TILE]>,
    /// A copy of keys that are too few or too narrow to be read in whole blocks.
    padded: Aligned<f32>,
}

/// How keys are transposed and then lie, for one type on one instruction set.
///
/// Shuffles are cheap only inside a vector's 16-byte blocks, so each block transposes a square of
/// its own, `side` keys by `side` steps along the head. The squares of a vector make a *patch*: as
/// many below one another as give a vector of keys once they are widened, and the rest side by side.
/// The `side` vectors of each patch are stored as they come out.
#[derive(Clone, Copy)]
struct Patch {
    side: usize,
    keys: usize,
    steps: usize,
}

impl Patch {
    #[inline(always)]
    const fn new<E: Widen>(lanes: usize) -> Self {
        let side = BLOCK_BYTES / size_of::<E>();
        let keys = if lanes > side { lanes } else { side };
        Self { side, keys, steps: side * lanes * size_of::<E::Real>() / size_of::<E>() / keys }
    }

    /// Where an element lies. That is the sum of the places of any aligned parts of its indices.
    #[inline(always)]
    const fn place(self, step: usize, key: usize) -> usize {
        let Self { side, keys, steps } = self;
        let vector = keys * steps / side;
        let patch = step / steps * steps * TILE + key / keys * keys * steps;
        patch + step % side * vector + step % steps / side * keys + key % keys
    }
}

/// Transposed keys.
pub(super) struct Columns<'a, E> {
    /// In [`Patch`]es.
    values: &'a [E],
    /// For i8, `[blocks, TILE]`.
    scales: &'a [[f32; TILE]],
    /// Shifting a step right by this gives its block.
    block_shift: u32,
    /// The width of a key, with zeros up to a whole [`quad`].
    pub(super) steps: usize,
    /// The keys that are there: a multiple of [`VECTORS`] vectors.
    pub(super) keys: Range<usize>,
}

impl<E: Widen> Matrix<E> for Columns<'_, E> {
    const RAGGED: bool = false;

    #[inline(always)]
    fn part<S: Simd>(
        &self,
        simd: S,
        step: usize,
        keys: Range<usize>,
    ) -> impl Fn(usize, usize) -> VectorOf<E, S> {
        let lanes = VectorOf::<E, S>::LANES;
        let patch = Patch::new::<E>(lanes);
        let len = patch.place(quad::<E>() - 1, keys.len() - lanes) + lanes;
        let values = &self.values[patch.place(step, keys.start)..][..len];
        let scales: &[E::Real] = match Tile::<E>::SCALED {
            true => cast_slice(&self.scales[step >> self.block_shift][keys]),
            false => &[],
        };
        #[inline(always)]
        move |step, vector| {
            let wide = E::widen(simd, &values[patch.place(step, vector * lanes)..]);
            if Tile::<E>::SCALED {
                wide * Vector::load(simd, &scales[vector * lanes..])
            } else {
                wide
            }
        }
    }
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
        let patch = Patch::new::<E>(call.lanes);
        // That is also whole patches.
        let grain = VECTORS * call.lanes;
        let keys = keys.start / grain * grain..keys.end.next_multiple_of(grain);
        let dim = tile.dim().next_multiple_of(patch.steps);
        let words = TILE * dim * size_of::<E>() / size_of::<f32>();

        let columns = self.columns.resize(words);
        ahead.pace(2, keys.len() * dim / (patch.keys * patch.steps));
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
        let (values, block_shift) = (cast_slice(columns), tile.block_shift());
        Columns { values, scales: &self.scales, block_shift, steps, keys }
    }

    pub(super) fn bytes(&self) -> usize {
        self.columns.bytes() + size_of_val(&*self.scales) + self.padded.bytes()
    }
}

#[inline(always)]
fn transpose<E: Stored, S: Simd>(
    simd: S,
    rows: Tile<E>,
    keys: Range<usize>,
    lookahead: &mut Lookahead,
    to: &mut [f32],
) {
    let Patch { side, keys: height, steps } = Patch::new::<E>(VectorOf::<E, S>::LANES);
    let (down, across, words) = (height / side, steps / side, side * S::F32::LANES);
    let mut ahead = *lookahead;
    for first in keys.step_by(height) {
        for (index, to) in to.chunks_exact_mut(TILE / height * words).enumerate() {
            ahead.beat(words * size_of::<f32>() / 2);
            let blocks = rows.blocks(first..first + height, index * across..(index + 1) * across);
            let mut square = [S::F32::splat(simd, 0.0); BLOCK_BYTES];
            for i in 0..side {
                square[i] = simd.load_blocks(
                    #[inline(always)]
                    |block| blocks(block % down * side + i, block / down),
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
            let to = &mut to[first % TILE / height * words..][..words];
            for i in 0..side {
                square[i].store(&mut to[i * S::F32::LANES..]);
            }
        }
    }
    *lookahead = ahead;
}
