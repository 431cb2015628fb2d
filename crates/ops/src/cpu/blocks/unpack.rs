//! From a panel to bytes, and from bytes to floats.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use headspan_gguf::block::MAX_GROUPS;
use headspan_simd::bytes::ByteUnit;
use headspan_simd::{Simd, Vector, prefetch};

use super::layout::{Field, Layout, SLICE, SLICE_QUADS};
use super::{Floats, lanes};
use crate::cpu::linear::LINE_WORDS;

#[inline(always)]
fn extract<U: ByteUnit>(unit: U, field: Field, run: &[u32]) -> U::Words {
    let word = unit.load(&run[field.word * lanes::<U>()..]);
    let moved = if field.stored_at >= field.used_at {
        unit.shift_right(word, field.stored_at - field.used_at)
    } else {
        unit.shift_left(word, field.used_at - field.stored_at)
    };
    unit.and(moved, unit.repeat(field.mask))
}

#[inline(always)]
fn read_quad<U: ByteUnit>(unit: U, [low, high]: [Field; 2], run: &[u32]) -> U::Words {
    let bytes = extract(unit, low, run);
    if high.mask == 0 { bytes } else { unit.xor(bytes, extract(unit, high, run)) }
}

/// One byte of each lane, as a number from 0 to 255.
#[inline(always)]
fn byte_to_floats<U: ByteUnit>(unit: U, quad: U::Words, byte: usize) -> Floats<U> {
    unit.to_floats(unit.and(unit.shift_right(quad, 8 * byte as u32), unit.repeat(0xff)))
}

/// Reads the blocks of one panel.
pub(super) struct Reader<'a, U: ByteUnit, const TYPE: usize> {
    unit: U,
    block: &'a [u32],
    /// The scales of the block's groups, and then their offsets.
    factors: &'a mut Factors<U>,
}

/// A [`Reader`]'s memory, which is kept from block to block so that it is cleared only once.
pub(super) type Factors<U> = [Floats<U>; 2 * MAX_GROUPS];

impl<'a, U: ByteUnit, const TYPE: usize> Reader<'a, U, TYPE> {
    const LAYOUT: Layout = Layout::ALL[TYPE];
    pub(super) const SLICES: usize = Self::LAYOUT.scheme.len / SLICE;
    pub(super) const BLOCK_WORDS: usize = Self::LAYOUT.block_words(lanes::<U>());

    /// Starts on the block at the start of `words`.
    #[inline(always)]
    pub(super) fn new(unit: U, words: &'a [u32], factors: &'a mut Factors<U>) -> Self {
        let (simd, lanes, block) = (unit.base(), lanes::<U>(), &words[..Self::BLOCK_WORDS]);
        let scale = simd.load_f16(cast_slice(block));
        let offset = simd.load_f16(&cast_slice(block)[lanes..]);
        (factors[0], factors[1]) = (scale, offset);
        if const { Self::LAYOUT.scales.words() > 0 } {
            let zero = Floats::<U>::splat(simd, Self::LAYOUT.scheme.scale_zero.into());
            let run = &block[Self::LAYOUT.scales_at(lanes)..];
            each_quad!(quad < Self::LAYOUT.scales.quads, {
                let bytes = read_quad(unit, const { Self::LAYOUT.scales.fields(quad) }, run);
                let of_scales = 4 * quad < Self::LAYOUT.groups;
                for byte in 0..4 {
                    let value = byte_to_floats(unit, bytes, byte);
                    factors[4 * quad + byte] =
                        if of_scales { scale * (value - zero) } else { offset * value };
                }
            });
        }
        Self { unit, block, factors }
    }

    /// Prefetches a slice's share of the block that lies `ahead` words further on.
    #[inline(always)]
    pub(super) fn prefetch(&self, slice: usize, ahead: usize) {
        let share = const { Self::BLOCK_WORDS.div_ceil(Self::SLICES) };
        for line in 0..const { Self::BLOCK_WORDS.div_ceil(Self::SLICES * LINE_WORDS) } {
            prefetch(self.block.as_ptr().wrapping_add(ahead + slice * share + line * LINE_WORDS));
        }
    }

    /// A quad of a slice, as the unit multiplies it.
    #[inline(always)]
    pub(super) fn quad<const QUAD: usize>(&self, slice: usize) -> U::Words {
        let (unit, words) = (self.unit, const { Self::LAYOUT.codes.words() * lanes::<U>() });
        let codes = &self.block[const { Self::LAYOUT.codes_at(lanes::<U>()) }..];
        let run = &codes[slice * words..][..words];
        let bytes = read_quad(unit, const { Self::LAYOUT.codes.fields(QUAD) }, run);
        match const { Self::LAYOUT.table(U::PRODUCTS) } {
            Some(table) => unit.look_up(&table, bytes),
            None if const { Self::LAYOUT.lowered_by(U::PRODUCTS) == 0 } => bytes,
            None => unit.xor(bytes, unit.repeat(0x8080_8080)),
        }
    }

    #[inline(always)]
    pub(super) fn scale(&self, group: usize) -> Floats<U> {
        self.factors[group]
    }

    /// The offset for levels that are counted from the layout's `centre`, or else from its `zero`.
    #[inline(always)]
    pub(super) fn offset(&self, group: usize, centred: bool) -> Floats<U> {
        let shift = const { Self::LAYOUT.centre - Self::LAYOUT.zero };
        let offset = self.factors[Self::LAYOUT.groups + group];
        if shift == 0 || !centred {
            return offset;
        }
        self.scale(group).mul_add(Vector::splat(self.unit.base(), shift.into()), offset)
    }
}

/// Unpacks whole blocks of a panel, and prefetches as many after them.
pub(super) fn to_bytes<U: ByteUnit, const TYPE: usize>(
    unit: U,
    blocks: &[u32],
    centred: bool,
    unpacked: &mut [u32],
) {
    unit.enter(
        #[inline(always)]
        || {
            let (lanes, quads) = (lanes::<U>(), const { Layout::ALL[TYPE].arithmetic.quads });
            let words = const { Layout::ALL[TYPE].arithmetic.unpacked_vectors() } * lanes;
            let mut factors = [Vector::splat(unit.base(), 0.0); _];
            let mut places = unpacked.chunks_exact_mut(SLICE_QUADS / quads * words);
            for block in blocks.chunks_exact(Reader::<U, TYPE>::BLOCK_WORDS) {
                let reader = Reader::<U, TYPE>::new(unit, block, &mut factors);
                for (slice, to) in (0..Reader::<U, TYPE>::SLICES).zip(&mut places) {
                    reader.prefetch(slice, blocks.len());
                    each_quad!(quad < SLICE_QUADS, {
                        let at = quad / quads * words + quad % quads * lanes;
                        unit.store(reader.quad::<quad>(slice), &mut to[at..]);
                    });
                    for part in 0..SLICE_QUADS / quads {
                        let group = slice * SLICE_QUADS / quads + part;
                        let to = cast_slice_mut(&mut to[part * words + quads * lanes..]);
                        reader.scale(group).store(to);
                        if const { Layout::ALL[TYPE].scheme.offsets } {
                            reader.offset(group, centred).store(&mut to[lanes..]);
                        }
                    }
                }
            }
        },
    );
}

/// Turns groups that are unpacked but not centred into the plain decoder's values, a vector for
/// each column.
pub(super) fn to_floats<U: ByteUnit>(unit: U, layout: &Layout, groups: &[u32], out: &mut [f32]) {
    unit.enter(
        #[inline(always)]
        || {
            let (simd, lanes, arithmetic) = (unit.base(), lanes::<U>(), layout.arithmetic);
            let lowered_by = unit.repeat(cast([layout.lowered_by(U::PRODUCTS); 4]));
            let zero = Floats::<U>::splat(simd, layout.zero.into());
            let groups = groups.chunks_exact(arithmetic.unpacked_vectors() * lanes);
            for (group, out) in groups.zip(out.chunks_exact_mut(layout.scheme.group * lanes)) {
                let (quads, factors) = group.split_at(arithmetic.quads * lanes);
                let scale = Floats::<U>::load(simd, cast_slice(factors));
                let offset = Floats::<U>::load_padded(simd, cast_slice(&factors[lanes..]));
                for (quad, out) in quads.chunks_exact(lanes).zip(out.chunks_exact_mut(4 * lanes)) {
                    let bytes = unit.xor(unit.load(quad), lowered_by);
                    for byte in 0..4 {
                        let level = byte_to_floats(unit, bytes, byte) - zero;
                        level.mul_add(scale, offset).store(&mut out[byte * lanes..]);
                    }
                }
            }
        },
    );
}
