//! Bytes times bytes: the one formula, for one token and for tiles of them.

use std::array::from_fn;

use bytemuck::{cast, cast_slice};
use headspan_simd::bytes::{ByteUnit, Products};
use headspan_simd::{Token, Vector};

use super::layout::{Layout, SLICE_QUADS};
use super::unpack::Reader;
use super::{Floats, lanes};
use crate::cpu::linear::staged::{MAX_PANELS, TILE_TOKENS, TileKernel};

/// The panels that one token reads side by side, to keep enough misses in flight.
pub(in crate::cpu) const STREAMS: usize = 4;
/// How far ahead of each stream to prefetch: enough to cover memory's latency.
const PREFETCH_WORDS: usize = 256;

/// What a run's integer sum starts from.
#[inline(always)]
fn start<U: ByteUnit, const TYPE: usize>(unit: U, input: &[u32], run: usize) -> U::Words {
    let arithmetic = const { Layout::ALL[TYPE].arithmetic };
    unit.repeat(if arithmetic.centred { input[arithmetic.corrections_at() + run] } else { 0 })
}

/// A group's exact integer sums, and the factors of its weights.
struct Term<U: ByteUnit> {
    integers: U::Words,
    scale: Floats<U>,
    offset: Floats<U>,
}

impl<U: ByteUnit> Term<U> {
    /// All the rounding of a product is here.
    #[inline(always)]
    fn add_to<const TYPE: usize>(self, unit: U, input: &[u32], sum: Floats<U>) -> Floats<U> {
        let (simd, arithmetic) = (unit.base(), const { Layout::ALL[TYPE].arithmetic });
        let mut term = unit.to_floats(self.integers) * self.scale;
        if arithmetic.offsets {
            term =
                self.offset.mul_add(Vector::splat(simd, cast(input[arithmetic.quads + 1])), term);
        }
        term.mul_add(Vector::splat(simd, cast(input[arithmetic.quads])), sum)
    }
}

/// Writes the products of one token and whole panels to `sums`, unpacking in registers. `sums` has
/// room for a multiple of [`STREAMS`] panels.
///
/// Memory sets the pace, so the panels are read as a few long streams that take turns, two by two.
pub(super) fn one_token<U: ByteUnit, const TYPE: usize>(
    unit: U,
    panels: &[u32],
    input: &[u32],
    sums: &mut [f32],
) {
    unit.enter(
        #[inline(always)]
        || {
            let (simd, lanes, block_words) =
                (unit.base(), lanes::<U>(), Reader::<U, TYPE>::BLOCK_WORDS);
            let block_inputs =
                const { Layout::ALL[TYPE].groups } * ByteTiles::<U, TYPE>::INPUT_WORDS;
            let panel_words = input.len() / block_inputs * block_words;
            let (rounds, last_panel) = (sums.len() / lanes / STREAMS, panels.len() - panel_words);
            let zero = Vector::splat(simd, 0.0);
            let [first_factors, second_factors] = &mut [[zero; _]; 2];
            for round in 0..rounds {
                // Each stream moves on to its neighbour in the next round. Past the last panel,
                // it repeats that.
                let places: [usize; STREAMS] = from_fn(|stream| stream * rounds + round);
                let mut rests = places.map(|panel| &panels[last_panel.min(panel * panel_words)..]);
                let mut totals = [zero; STREAMS];
                for input in input.chunks_exact(block_inputs) {
                    let pairs = rests.as_chunks_mut().0.iter_mut().zip(totals.as_chunks_mut().0);
                    for ([first, second], totals) in pairs {
                        let readers = [
                            Reader::<U, TYPE>::new(unit, first, first_factors),
                            Reader::<U, TYPE>::new(unit, second, second_factors),
                        ];
                        add_blocks(unit, &readers, input, totals);
                        (*first, *second) = (&first[block_words..], &second[block_words..]);
                    }
                }
                for stream in 0..STREAMS {
                    totals[stream].store(&mut sums[places[stream] * lanes..]);
                }
            }
        },
    );
}

/// Adds a block of each of two panels. One alone would leave the core waiting on its chain of sums.
#[inline(always)]
fn add_blocks<U: ByteUnit, const TYPE: usize>(
    unit: U,
    readers: &[Reader<U, TYPE>; 2],
    input: &[u32],
    sums: &mut [Floats<U>; 2],
) {
    let (quads, words) = (ByteTiles::<U, TYPE>::QUADS, ByteTiles::<U, TYPE>::INPUT_WORDS);
    for slice in 0..Reader::<U, TYPE>::SLICES {
        readers[0].prefetch(slice, PREFETCH_WORDS);
        readers[1].prefetch(slice, PREFETCH_WORDS);
        let (mut partial, mut integers) = ([unit.repeat(0); 2], [unit.repeat(0); 2]);
        each_quad!(quad < SLICE_QUADS, {
            let group = slice * (SLICE_QUADS / quads) + quad / quads;
            let input = &input[group * words..][..words];
            let run =
                const { quad % ByteTiles::<U, TYPE>::QUADS / ByteTiles::<U, TYPE>::RUN_QUADS };
            if const { quad.is_multiple_of(ByteTiles::<U, TYPE>::RUN_QUADS) } {
                partial = [start::<U, TYPE>(unit, input, run); 2];
            }
            let bytes = unit.repeat(input[quad % quads]);
            for j in 0..2 {
                partial[j] = unit.dot(partial[j], readers[j].quad::<quad>(slice), bytes);
                if const { (quad + 1).is_multiple_of(ByteTiles::<U, TYPE>::RUN_QUADS) } {
                    let wide = unit.widen(partial[j]);
                    integers[j] = if run == 0 { wide } else { unit.add(integers[j], wide) };
                }
            }
            if const { (quad + 1).is_multiple_of(ByteTiles::<U, TYPE>::QUADS) } {
                for j in 0..2 {
                    let (scale, offset) = (readers[j].scale(group), readers[j].offset(group, true));
                    let term = Term { integers: integers[j], scale, offset };
                    sums[j] = term.add_to::<TYPE>(unit, input, sums[j]);
                }
            }
        });
    }
}

/// Multiplies tiles of tokens by unpacked groups, of any type with the arithmetic of `TYPE`.
#[derive(Clone, Copy)]
pub(super) struct ByteTiles<U, const TYPE: usize>(pub(super) U);

impl<U: ByteUnit, const TYPE: usize> TileKernel for ByteTiles<U, TYPE> {
    type Simd = U::Simd;
    const INPUT_WORDS: usize = Layout::ALL[TYPE].arithmetic.input_words(U::PRODUCTS);
    const SUMS_IN_MEMORY: bool = true;
    const WEIGHT_VECTORS: usize = Layout::ALL[TYPE].arithmetic.unpacked_vectors();
    // Runs keep two quads of weights in registers, beside the sums.
    const TOKENS: usize = match U::PRODUCTS {
        Products::Halves if Layout::ALL[TYPE].arithmetic.wide => TILE_TOKENS / 2,
        Products::Halves | Products::Unsigned | Products::Signed => TILE_TOKENS,
    };

    #[inline(always)]
    fn token(self) -> impl Token {
        self.0
    }

    #[inline(always)]
    fn simd(self) -> U::Simd {
        self.0.base()
    }

    #[inline(always)]
    fn add<const M: usize>(
        self,
        weights: [&[u32]; MAX_PANELS],
        inputs: &[u32],
        sums: &mut [[Floats<U>; MAX_PANELS]; M],
    ) {
        let (unit, lanes) = (self.0, lanes::<U>());
        let one_run = const { Self::RUN_QUADS == Self::QUADS };
        let mut integers = [[unit.repeat(0); MAX_PANELS]; M];
        if const { Self::RUN_QUADS == Self::QUADS } {
            each_quad!(quad < Self::QUADS, {
                let codes = Self::load_quad(unit, weights, quad);
                for i in 0..M {
                    let input = &inputs[i * Self::INPUT_WORDS..];
                    let (start, bytes) =
                        (start::<U, TYPE>(unit, input, 0), unit.repeat(input[quad]));
                    for j in 0..Self::PANELS {
                        let partial = if quad == 0 { start } else { integers[i][j] };
                        integers[i][j] = unit.dot(partial, codes[j], bytes);
                    }
                }
            });
        } else {
            each_quad!(run < Self::QUADS / 2, {
                let first = Self::load_quad(unit, weights, 2 * run);
                let second = Self::load_quad(unit, weights, 2 * run + 1);
                for i in 0..M {
                    let input = &inputs[i * Self::INPUT_WORDS..];
                    let start = start::<U, TYPE>(unit, input, run);
                    let bytes = [unit.repeat(input[2 * run]), unit.repeat(input[2 * run + 1])];
                    for j in 0..Self::PANELS {
                        let partial = unit.dot(start, first[j], bytes[0]);
                        let partial = unit.widen(unit.dot(partial, second[j], bytes[1]));
                        integers[i][j] =
                            if run == 0 { partial } else { unit.add(integers[i][j], partial) };
                    }
                }
            });
        }
        for i in 0..M {
            for j in 0..Self::PANELS {
                let factors: &[f32] = cast_slice(&weights[j][Self::QUADS * lanes..]);
                let term = Term::<U> {
                    integers: if one_run { unit.widen(integers[i][j]) } else { integers[i][j] },
                    scale: Vector::load(unit.base(), factors),
                    offset: Vector::load(unit.base(), &factors[factors.len() - lanes..]),
                };
                sums[i][j] =
                    term.add_to::<TYPE>(unit, &inputs[i * Self::INPUT_WORDS..], sums[i][j]);
            }
        }
    }
}

impl<U: ByteUnit, const TYPE: usize> ByteTiles<U, TYPE> {
    /// Those of a group.
    const QUADS: usize = Layout::ALL[TYPE].arithmetic.quads;
    /// Those that are summed before the sum is widened.
    const RUN_QUADS: usize = Self::QUADS / Layout::ALL[TYPE].arithmetic.runs(U::PRODUCTS);

    #[inline(always)]
    fn load_quad(unit: U, weights: [&[u32]; MAX_PANELS], quad: usize) -> [U::Words; MAX_PANELS] {
        let mut codes = [unit.repeat(0); MAX_PANELS];
        for j in 0..Self::PANELS {
            codes[j] = unit.load(&weights[j][quad * lanes::<U>()..]);
        }
        codes
    }
}
