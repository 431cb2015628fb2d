//! Products that unpack the weights in registers.
//!
//! With one token or a few, memory sets the pace, so the panels are read as a few long streams that take turns.

use std::array::from_fn;

use headspan_simd::bytes::ByteUnit;
use headspan_simd::{Isa, Simd, Vector, is_amd};

use super::layout::{Layout, SLICE_QUADS};
use super::multiply::{Groups, Multiplier, Sums};
use super::unpack::Reader;
use super::{Floats, lanes};
use crate::cpu::linear::staged::TileKernel;

/// The most panels that are read side by side.
pub(in crate::cpu) const STREAMS: usize = 4;

/// How to keep enough misses in flight.
struct Reading {
    streams: usize,
    /// How far ahead of each stream to prefetch, in words: enough to cover memory's latency.
    ahead: usize,
}

impl Reading {
    /// Intel's cores need many streams. AMD's read about a tenth faster from fewer, longer ones.
    fn fastest() -> Self {
        if is_amd() {
            Self { streams: 2, ahead: 640 }
        } else {
            Self { streams: STREAMS, ahead: 256 }
        }
    }
}

/// The tokens of a tile, unless there is only one.
pub(in crate::cpu) const FEW_TOKENS: usize = 4;
/// The most tiles of one pass over the weights, whose sums and inputs still leave room in L1.
pub(in crate::cpu) const MOST_TILES: usize = 4;

/// Whether a set has these kernels. They are not worth compiling for the fallback.
pub(super) const fn streams_on(isa: Isa) -> bool {
    !matches!(isa, Isa::Portable)
}

/// The operands of a streamed product.
pub(in crate::cpu) struct Streamed<'a> {
    /// Whole panels, of `columns` each.
    pub(in crate::cpu) panels: &'a [u32],
    pub(in crate::cpu) columns: usize,
    /// Whole tiles, each interleaved group by group.
    pub(in crate::cpu) inputs: &'a [u32],
    /// A row of `width` for each token of those tiles.
    pub(in crate::cpu) sums: &'a mut [f32],
    /// Room for a multiple of [`STREAMS`] panels.
    pub(in crate::cpu) width: usize,
}

/// One group of two panels. One alone would leave the core waiting on its chain of sums.
struct Pair<'a, U: ByteUnit, const TYPE: usize> {
    readers: &'a [Reader<'a, U, TYPE>; 2],
    slice: usize,
    group: usize,
}

impl<U: ByteUnit, const TYPE: usize> Groups<U> for Pair<'_, U, TYPE> {
    const PANELS: usize = 2;

    #[inline(always)]
    fn quad<const QUAD: usize>(&self, panel: usize) -> U::Words {
        self.readers[panel].quad::<QUAD>(self.slice)
    }

    #[inline(always)]
    fn scale(&self, panel: usize) -> Floats<U> {
        self.readers[panel].scale(self.group)
    }

    #[inline(always)]
    fn offset(&self, panel: usize) -> Floats<U> {
        self.readers[panel].offset(self.group, true)
    }
}

/// Writes the products of up to `TILES` tiles of `M` tokens.
pub(super) fn multiply<U: ByteUnit, const TYPE: usize, const M: usize, const TILES: usize>(
    unit: U,
    product: Streamed,
) {
    if const { !streams_on(U::Simd::ISA) } {
        unreachable!("this instruction set takes the staged product");
    }
    let Reading { streams, ahead } = Reading::fastest();
    unit.enter(
        #[inline(always)]
        || {
            let Streamed { panels, columns, inputs, sums, width } = product;
            let (lanes, block_words) = (lanes::<U>(), Reader::<U, TYPE>::BLOCK_WORDS);
            let block_inputs =
                const { Layout::ALL[TYPE].groups * M * Multiplier::<U, TYPE>::INPUT_WORDS };
            let blocks = columns / const { Layout::ALL[TYPE].scheme.len };
            let (panel_words, tile_words) = (blocks * block_words, blocks * block_inputs);
            let (rounds, last_panel) = (width / lanes / streams, panels.len() - panel_words);
            let tiles = (inputs.len() / tile_words).clamp(1, TILES);
            let zero = Vector::splat(unit.base(), 0.0);
            let [first_factors, second_factors] = &mut [[zero; _]; 2];
            for round in 0..rounds {
                // Each stream moves on to its neighbour in the next round. Past the last panel,
                // it repeats that.
                let places: [usize; STREAMS] = from_fn(|stream| stream * rounds + round);
                let mut rests = places.map(|panel| &panels[last_panel.min(panel * panel_words)..]);
                let mut totals: [[Sums<U, M>; TILES]; STREAMS / 2] = [[[[zero; _]; _]; _]; _];
                for block in 0..blocks {
                    for ([first, second], totals) in
                        rests.as_chunks_mut().0.iter_mut().zip(&mut totals).take(streams / 2)
                    {
                        let readers = [
                            Reader::<U, TYPE>::new(unit, first, first_factors),
                            Reader::<U, TYPE>::new(unit, second, second_factors),
                        ];
                        for tile in 0..tiles {
                            let inputs = &inputs[tile * tile_words + block * block_inputs..];
                            add_blocks(
                                unit,
                                &readers,
                                &inputs[..block_inputs],
                                ahead,
                                &mut totals[tile],
                            );
                        }
                        (*first, *second) = (&first[block_words..], &second[block_words..]);
                    }
                }
                for (token, sums) in sums.chunks_mut(width).take(tiles * M).enumerate() {
                    for stream in 0..streams {
                        let total = totals[stream / 2][token / M][token % M][stream % 2];
                        total.store(&mut sums[places[stream] * lanes..]);
                    }
                }
            }
        },
    );
}

/// Adds the products of a block of each of two panels and a tile.
#[inline(always)]
fn add_blocks<'a, U: ByteUnit, const TYPE: usize, const M: usize>(
    unit: U,
    readers: &'a [Reader<'a, U, TYPE>; 2],
    inputs: &[u32],
    ahead: usize,
    sums: &mut Sums<U, M>,
) {
    let (multiplier, words) = (Multiplier::<U, TYPE>(unit), M * Multiplier::<U, TYPE>::INPUT_WORDS);
    for slice in 0..Reader::<U, TYPE>::SLICES {
        readers[0].prefetch(slice, ahead);
        readers[1].prefetch(slice, ahead);
        let group = slice * (SLICE_QUADS / Multiplier::<U, TYPE>::QUADS);
        let pair = Pair { readers, slice, group };
        multiplier.add_group::<_, 0, M>(&pair, &inputs[group * words..][..words], sums);
        if const { Multiplier::<U, TYPE>::QUADS < SLICE_QUADS } {
            let pair = Pair { group: group + 1, ..pair };
            let inputs = &inputs[pair.group * words..][..words];
            multiplier.add_group::<_, { SLICE_QUADS / 2 }, M>(&pair, inputs, sums);
        }
    }
}
