//! Bytes times bytes: the one formula, wherever the weights come from.

use bytemuck::{cast, cast_slice};
use headspan_simd::bytes::ByteUnit;
use headspan_simd::{Isa, Simd, Token, Vector};

use super::layout::{Arithmetic, Layout};
use super::{Floats, lanes};
use crate::cpu::linear::staged::{MAX_PANELS, TILE_TOKENS, TileKernel};

/// The panels of a staged tile. Two leave AVX-512 registers for the sums in f32 beside the integer
/// ones. NEON multiplies faster than it loads, so there each input must meet more panels.
pub(super) const fn tile_panels(isa: Isa) -> usize {
    if matches!(isa, Isa::Neon) { MAX_PANELS } else { 2 }
}

/// One group of each of a few panels.
pub(super) trait Groups<U: ByteUnit> {
    const PANELS: usize;

    /// A quad, counted from the start of its slice.
    fn quad<const QUAD: usize>(&self, panel: usize) -> U::Words;
    fn scale(&self, panel: usize) -> Floats<U>;
    /// Any value, if the type has no offsets.
    fn offset(&self, panel: usize) -> Floats<U>;
}

/// The sums of `M` tokens, for each panel.
pub(super) type Sums<U, const M: usize> = [[Floats<U>; MAX_PANELS]; M];

/// Multiplies by groups of any type with the arithmetic of `TYPE`.
#[derive(Clone, Copy)]
pub(super) struct Multiplier<U, const TYPE: usize>(pub(super) U);

impl<U: ByteUnit, const TYPE: usize> Multiplier<U, TYPE> {
    const ARITHMETIC: Arithmetic = Layout::ALL[TYPE].arithmetic;
    /// Those of a group.
    pub(super) const QUADS: usize = Self::ARITHMETIC.quads;
    /// Whether a group's sum must be widened after every two quads.
    const IN_RUNS: bool = Self::ARITHMETIC.runs(U::PRODUCTS) > 1;

    /// Adds the products of a group, which starts at quad `FIRST` of its slice, and `M` inputs.
    #[inline(always)]
    pub(super) fn add_group<G: Groups<U>, const FIRST: usize, const M: usize>(
        self,
        groups: &G,
        inputs: &[u32],
        sums: &mut Sums<U, M>,
    ) {
        let (unit, simd) = (self.0, self.0.base());
        let integers = if const { Self::IN_RUNS } {
            self.sum_in_runs::<G, M>(groups, inputs)
        } else {
            self.sum_at_once::<G, FIRST, M>(groups, inputs)
        };
        // All the rounding of a product is here.
        for i in 0..M {
            let factors = &inputs[i * Self::INPUT_WORDS + Self::QUADS..];
            for j in 0..G::PANELS {
                let whole = if Self::IN_RUNS { integers[i][j] } else { unit.widen(integers[i][j]) };
                let mut term = unit.to_floats(whole) * groups.scale(j);
                if Self::ARITHMETIC.offsets {
                    term = groups.offset(j).mul_add(Vector::splat(simd, cast(factors[1])), term);
                }
                sums[i][j] = term.mul_add(Vector::splat(simd, cast(factors[0])), sums[i][j]);
            }
        }
    }

    /// What the integer sum of a run of one input starts from.
    #[inline(always)]
    fn start(self, input: &[u32], run: usize) -> U::Words {
        let at = const { Self::ARITHMETIC.corrections_at() } + run;
        self.0.repeat(if Self::ARITHMETIC.centred { input[at] } else { 0 })
    }

    #[inline(always)]
    fn quads<G: Groups<U>, const QUAD: usize>(self, groups: &G) -> [U::Words; MAX_PANELS] {
        let mut codes = [self.0.repeat(0); MAX_PANELS];
        for j in 0..G::PANELS {
            codes[j] = groups.quad::<QUAD>(j);
        }
        codes
    }

    /// The integer sums, not yet widened.
    #[inline(always)]
    fn sum_at_once<G: Groups<U>, const FIRST: usize, const M: usize>(
        self,
        groups: &G,
        inputs: &[u32],
    ) -> [[U::Words; MAX_PANELS]; M] {
        let mut sums = [[self.0.repeat(0); MAX_PANELS]; M];
        each_quad!(quad < FIRST + Self::QUADS, {
            if const { (quad + 1) > FIRST } {
                let codes = self.quads::<G, quad>(groups);
                for i in 0..M {
                    let input = &inputs[i * Self::INPUT_WORDS..];
                    if quad == FIRST {
                        sums[i] = [self.start(input, 0); MAX_PANELS];
                    }
                    let bytes = self.0.repeat(input[quad % Self::QUADS]);
                    for j in 0..G::PANELS {
                        sums[i][j] = self.0.dot(sums[i][j], codes[j], bytes);
                    }
                }
            }
        });
        sums
    }

    /// The widened integer sums of a group that is a whole slice.
    #[inline(always)]
    fn sum_in_runs<G: Groups<U>, const M: usize>(
        self,
        groups: &G,
        inputs: &[u32],
    ) -> [[U::Words; MAX_PANELS]; M] {
        let unit = self.0;
        let mut sums = [[unit.repeat(0); MAX_PANELS]; M];
        each_quad!(run < Self::QUADS / 2, {
            let first = self.quads::<G, { 2 * run }>(groups);
            let second = self.quads::<G, { 2 * run + 1 }>(groups);
            for i in 0..M {
                let input = &inputs[i * Self::INPUT_WORDS..];
                let start = self.start(input, run);
                let bytes = [unit.repeat(input[2 * run]), unit.repeat(input[2 * run + 1])];
                for j in 0..G::PANELS {
                    let partial = unit.dot(start, first[j], bytes[0]);
                    let partial = unit.widen(unit.dot(partial, second[j], bytes[1]));
                    sums[i][j] = if run == 0 { partial } else { unit.add(sums[i][j], partial) };
                }
            }
        });
        sums
    }
}

/// Groups that the first stage has unpacked.
struct Unpacked<'a, U, const TYPE: usize> {
    unit: U,
    panels: [&'a [u32]; MAX_PANELS],
}

impl<U: ByteUnit, const TYPE: usize> Groups<U> for Unpacked<'_, U, TYPE> {
    const PANELS: usize = tile_panels(U::Simd::ISA);

    #[inline(always)]
    fn quad<const QUAD: usize>(&self, panel: usize) -> U::Words {
        self.unit.load(&self.panels[panel][QUAD * lanes::<U>()..])
    }

    #[inline(always)]
    fn scale(&self, panel: usize) -> Floats<U> {
        let at = Multiplier::<U, TYPE>::QUADS * lanes::<U>();
        Vector::load(self.unit.base(), cast_slice(&self.panels[panel][at..]))
    }

    #[inline(always)]
    fn offset(&self, panel: usize) -> Floats<U> {
        let at = (Multiplier::<U, TYPE>::WEIGHT_VECTORS - 1) * lanes::<U>();
        Vector::load(self.unit.base(), cast_slice(&self.panels[panel][at..]))
    }
}

impl<U: ByteUnit, const TYPE: usize> TileKernel for Multiplier<U, TYPE> {
    type Simd = U::Simd;
    const INPUT_WORDS: usize = Self::ARITHMETIC.input_words(U::PRODUCTS);
    const WEIGHT_VECTORS: usize = Self::ARITHMETIC.unpacked_vectors();
    const PANELS: usize = tile_panels(U::Simd::ISA);
    const SUMS_IN_MEMORY: bool = 2 * TILE_TOKENS * Self::PANELS >= U::Simd::REGISTERS;
    // Runs keep two quads of weights in registers, beside the sums.
    const HALF_TILES: bool = Self::IN_RUNS;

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
        panels: [&[u32]; MAX_PANELS],
        inputs: &[u32],
        sums: &mut Sums<U, M>,
    ) {
        self.add_group::<_, 0, M>(&Unpacked::<U, TYPE> { unit: self.0, panels }, inputs, sums);
    }
}
