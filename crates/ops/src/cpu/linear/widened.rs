//! The staged product in f32: for decoded blocks, and for 16-bit weights where registers are too
//! few to widen them on the fly. It gives the bits of the direct kernels.

// Register tiles are indexed arrays: the loops unroll, and iterators' closures might not inline.
#![allow(clippy::needless_range_loop)]

use bytemuck::{cast, cast_slice};
use headspan_simd::panel::Format;
use headspan_simd::{Simd, Target, Token, Vector, dispatch, prefetch, round_to_bf16};

use super::staged::{MAX_PANELS, Step, TILE_TOKENS, TileKernel};

/// Long enough that an input's steps are copied as vectors.
const COLUMNS: usize = 8;

pub(super) const STEP: Step =
    Step { columns: COLUMNS, input_words: COLUMNS, weight_vectors: COLUMNS };

#[derive(Clone, Copy)]
pub(super) struct FloatTiles<S>(pub(super) S);

impl<S: Simd> TileKernel for FloatTiles<S> {
    type Simd = S;
    const INPUT_WORDS: usize = STEP.input_words;
    const SUMS_IN_MEMORY: bool = false;
    const WEIGHT_VECTORS: usize = STEP.weight_vectors;
    const PANELS: usize = if S::REGISTERS >= 32 { MAX_PANELS } else { MAX_PANELS / 2 };

    #[inline(always)]
    fn token(self) -> impl Token {
        self.0
    }

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn add<const M: usize>(
        self,
        weights: [&[u32]; MAX_PANELS],
        inputs: &[u32],
        sums: &mut [[S::F32; MAX_PANELS]; M],
    ) {
        for column in 0..COLUMNS {
            let mut vectors = sums[0];
            for j in 0..Self::PANELS {
                vectors[j] =
                    Vector::load(self.0, &cast_slice(weights[j])[column * S::F32::LANES..]);
            }
            for i in 0..M {
                let input = S::F32::splat(self.0, cast(inputs[i * COLUMNS + column]));
                for j in 0..Self::PANELS {
                    sums[i][j] = vectors[j].mul_add(input, sums[i][j]);
                }
            }
        }
    }
}

pub(super) fn tile_panels(target: Target) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        FloatTiles::<S>::PANELS
    }
    dispatch!(target, |simd| of(simd))
}

/// Writes the steps of one token, each a tile's step after the last. If it `swaps`, the second of
/// each pair of columns comes first, as [`Format::Bf16Rounded`] adds them.
#[inline(always)]
pub(super) fn prepare(token: &[f32], rounds: bool, swaps: bool, out: &mut [u32]) {
    let places = out.as_chunks_mut::<COLUMNS>().0.iter_mut().step_by(TILE_TOKENS);
    for (&step, to) in token.as_chunks::<COLUMNS>().0.iter().zip(places) {
        let step = if swaps { std::array::from_fn(|column| step[column ^ 1]) } else { step };
        *to = if rounds { step.map(round_to_bf16) } else { cast(step) };
    }
}

/// Widens some steps of a panel of f16 or bf16, in the order in which its format adds them, and prefetches as
/// many after them.
#[inline(always)]
pub(super) fn widen<S: Simd>(simd: S, format: Format, packed: &[u32], out: &mut [f32]) {
    let lanes = S::F32::LANES;
    for (pair, out) in packed.chunks_exact(lanes).zip(out.chunks_exact_mut(2 * lanes)) {
        prefetch(pair.as_ptr().wrapping_add(packed.len()));
        let words = S::F32::load(simd, cast_slice(pair));
        let (first, second) = match format {
            Format::F16 => {
                (simd.load_f16(cast_slice(pair)), simd.load_f16(&cast_slice(pair)[lanes..]))
            }
            Format::Bf16 => (S::low_bf16(words), S::high_bf16(words)),
            Format::Bf16Rounded => (S::high_bf16(words), S::low_bf16(words)),
            Format::F32 | Format::Bf16Dot | Format::Q8 => unreachable!("only multiplied directly"),
        };
        first.store(out);
        second.store(&mut out[lanes..]);
    }
}
