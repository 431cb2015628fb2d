//! The kernels of block weights.
//!
//! An input is rounded to bytes with a scale per 32. Each group of weights then adds
//!
//! ```text
//! (Σ level · byte  ×  group's scale  +  Σ byte  ×  group's offset)  ×  input's scale
//! ```
//!
//! to its output, in order of depth. The two sums are exact integers, so the bits depend on neither
//! the tile, the threads nor the vector instruction set.
//!
//! Everything is written once, over a [`ByteUnit`] and a [`Layout`]. Only what packs or unpacks is
//! compiled for each type: types with the same arithmetic share the rest.

// Register tiles are indexed arrays: the loops unroll, and iterators' closures might not inline.
#![allow(clippy::needless_range_loop)]

/// A loop of at most eight rounds that is always unrolled, with its index as a constant.
macro_rules! each_quad {
    ($index:ident < $count:expr, $body:block) => {
        each_quad!(@ $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $index:ident, $count:expr, $body:block, $($value:literal)*) => {{$({
        #[allow(non_upper_case_globals)]
        const $index: usize = $value;
        if const { $index < $count } $body
    })*}};
}

mod input;
mod layout;
mod multiply;
mod pack;
pub(super) mod stream;
mod unpack;

use headspan_gguf::Encoding;
use headspan_gguf::block::MAX_LEN;
use headspan_simd::bytes::{ByteTarget, ByteUnit, Products};
use headspan_simd::{MAX_LANES, Simd, Target, Vector, with_byte_unit};

use super::linear::staged::{self, Stage, Step};
use super::rounded::Input;
pub(super) use input::input_scale;
use layout::{Layout, TYPES};
use multiply::Multiplier;
use stream::{FEW_TOKENS, MOST_TILES, Streamed};

type Floats<U> = <<U as ByteUnit>::Simd as Simd>::F32;

const fn lanes<U: ByteUnit>() -> usize {
    Floats::<U>::LANES
}

static LAYOUTS: [Layout; TYPES] = Layout::ALL;

/// From this many tokens on, unpacking once into L1 beats unpacking in registers for every tile.
const STAGING_TOKENS: usize = 33;

/// The columns that are decoded at once: whole blocks of every type.
pub(super) const DECODED_COLUMNS: usize = MAX_LEN;
/// The words that decoding them needs on the way. No group takes more than 6 vectors for 16 columns.
pub(super) const DECODING_WORDS: usize = DECODED_COLUMNS / 16 * 6 * MAX_LANES;

/// The kernels that are compiled for each type.
struct OfType<U> {
    to_bytes: fn(U, &[u32], bool, &mut [u32]),
    one_token: fn(U, Streamed),
    few_tokens: fn(U, Streamed),
}

/// The kernels that are compiled for each arithmetic.
struct Shared<U> {
    quantise: fn(U, u8, Input, usize, &mut [u32]),
    tiles: fn(U, Stage),
}

/// An array with the value of an expression for each index into [`Layout::ALL`].
macro_rules! each_type {
    (|$type:ident| $value:expr) => {
        each_type!(@ $type, $value, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    (@ $type:ident, $value:expr, $($index:literal)*) => {{
        let all: [_; TYPES] = [$({ const $type: usize = $index; $value }),*];
        all
    }};
}

/// The first type whose arithmetic is that of type `index`.
const fn first_alike(index: usize) -> usize {
    let mut first = 0;
    while !Layout::ALL[first].arithmetic.is(Layout::ALL[index].arithmetic) {
        first += 1;
    }
    first
}

/// The kernels of one quantised type on one instruction set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct BlockKernel {
    unit: ByteTarget,
    index: usize,
}

impl BlockKernel {
    /// `None` if the type is not quantised.
    pub(super) fn new(target: Target, encoding: Encoding) -> Option<Self> {
        Some(Self { unit: ByteTarget::new(target), index: Layout::index(encoding)? })
    }

    fn layout(self) -> &'static Layout {
        &LAYOUTS[self.index]
    }

    fn of_type<U: ByteUnit>(self, _: U) -> &'static OfType<U> {
        let all = const {
            &each_type!(|TYPE| OfType {
                to_bytes: unpack::to_bytes::<U, TYPE>,
                one_token: stream::multiply::<U, TYPE, 1, 1>,
                few_tokens: stream::multiply::<U, TYPE, FEW_TOKENS, MOST_TILES>,
            })
        };
        &all[self.index]
    }

    fn shared<U: ByteUnit>(self, _: U) -> &'static Shared<U> {
        fn tiles<U: ByteUnit, const TYPE: usize>(unit: U, stage: Stage) {
            staged::multiply_tiles(Multiplier::<U, TYPE>(unit), stage);
        }
        let all = const {
            &each_type!(|TYPE| Shared {
                quantise: input::quantise::<U, { first_alike(TYPE) }>,
                tiles: tiles::<U, { first_alike(TYPE) }>,
            })
        };
        &all[self.index]
    }

    fn products(self) -> Products {
        fn of<U: ByteUnit>(_: U) -> Products {
            U::PRODUCTS
        }
        with_byte_unit!(self.unit, |unit| of(unit))
    }

    /// The instruction set whose vectors are as wide as a panel.
    pub(super) fn target(self) -> Target {
        self.unit.base()
    }

    /// Whether its levels take all of a byte.
    pub(super) fn has_wide_levels(self) -> bool {
        self.layout().arithmetic.wide
    }

    /// The words that so many columns of a panel take.
    pub(super) fn packed_words(self, columns: usize) -> usize {
        let (layout, lanes) = (self.layout(), self.target().lanes::<f32>());
        columns / layout.scheme.len * layout.block_words(lanes)
    }

    /// A step of the staged product is a group.
    pub(super) fn step(self) -> Step {
        let Layout { scheme, arithmetic, .. } = self.layout();
        Step {
            columns: scheme.group,
            input_words: arithmetic.input_words(self.products()),
            weight_vectors: arithmetic.unpacked_vectors(),
        }
    }

    /// The panels of a tile of the staged product.
    pub(super) fn tile_panels(self) -> usize {
        multiply::tile_panels(self.target().isa())
    }

    /// Packs up to a panel's worth of stored rows into a panel that is all zeros.
    pub(super) fn pack(self, stored: &[u8], panel: &mut [u32]) {
        let pack = each_type!(|TYPE| pack::pack::<TYPE> as fn(&[u8], usize, &mut [u32]));
        pack[self.index](stored, self.target().lanes::<f32>(), panel);
    }

    /// Rounds a token to bytes, and writes each group `stride` groups after the last.
    pub(super) fn quantise(self, token: Input, stride: usize, out: &mut [u32]) {
        let centre = self.layout().centre - self.layout().lowered_by(self.products());
        with_byte_unit!(self.unit, |unit| {
            (self.shared(unit).quantise)(unit, centre, token, stride, out)
        });
    }

    /// The tokens of a tile, if a product of so many tokens is best [streamed](Self::stream).
    pub(super) fn streaming_tile(self, tokens: usize) -> Option<usize> {
        // Bytes need no unpacking. Staging them pays only for its larger tile, which needs more
        // registers than runs leave.
        let Layout { scheme, arithmetic, .. } = self.layout();
        let never_staged = scheme.bits == 8 && arithmetic.runs(self.products()) > 1;
        let streams =
            (tokens < STAGING_TOKENS || never_staged) && stream::streams_on(self.target().isa());
        streams.then_some(if tokens == 1 { 1 } else { FEW_TOKENS })
    }

    pub(super) fn stream(self, tile_tokens: usize, product: Streamed) {
        with_byte_unit!(self.unit, |unit| {
            let OfType { one_token, few_tokens, .. } = *self.of_type(unit);
            (if tile_tokens == 1 { one_token } else { few_tokens })(unit, product)
        });
    }

    /// Unpacks whole blocks of a panel for [`multiply_tiles`](Self::multiply_tiles).
    pub(super) fn unpack(self, blocks: &[u32], out: &mut [u32]) {
        with_byte_unit!(self.unit, |unit| (self.of_type(unit).to_bytes)(unit, blocks, true, out));
    }

    pub(super) fn multiply_tiles(self, stage: Stage) {
        with_byte_unit!(self.unit, |unit| (self.shared(unit).tiles)(unit, stage));
    }

    /// Decodes up to [`DECODED_COLUMNS`] of a panel, to a vector for each.
    pub(super) fn decode(self, blocks: &[u32], scratch: &mut [u32], out: &mut [f32]) {
        with_byte_unit!(self.unit, |unit| {
            (self.of_type(unit).to_bytes)(unit, blocks, false, scratch);
            unpack::to_floats(unit, self.layout(), scratch, out);
        });
    }
}
