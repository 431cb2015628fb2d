//! The micro-kernels of linear layers, over weights packed in panels.
//!
//! A *panel* is as many output rows as a vector has lanes, one row to a lane. Its 32-bit words are
//! a run of *steps* along the depth, each a whole number of vectors. An *input* is one token's
//! activations, a run of the same steps. The [`Format`] says what a step holds.
//!
//! Each output is one chain of operations in order of depth. Its bits therefore do not depend on
//! the number of tokens, on the tile, or on which thread or rank computes it.

mod step;

use step::Step;

use crate::arch;
#[cfg(target_arch = "x86_64")]
use crate::{arch::ByteDot, pairs::PairDot};

use crate::{Simd, Target, Token, Vector, dispatch, prefetch};

/// How far ahead of each panel's stream to prefetch, in words: enough to cover memory's latency.
const PREFETCH_WORDS: usize = 256;

/// The most outputs that one call of [`Kernel::multiply`] writes.
pub const MAX_TILE: usize = 8 * 48;

/// The number of weights, or of activations, that share a scale in [`Format::Q8`].
pub const Q8_BLOCK: usize = 32;

/// The words of one block of a [`Format::Q8`] input.
pub const Q8_INPUT_WORDS: usize = 2 + Q8_BLOCK / 4;

/// What one step of a panel and of an input holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Depth 1. Panel: a vector of f32. Input: an f32.
    F32,
    /// Depth 2. Panel: the lanes' f16 at the first depth, then at the second. Input: two f32.
    F16,
    /// Depth 2. Panel: a pair of bf16 in each lane, the first in the low half. Input: two f32.
    Bf16,
    /// As [`Bf16`](Self::Bf16), for inputs rounded to bf16. The second of each pair is added first,
    /// as the dot product of [`Bf16Dot`](Self::Bf16Dot) does.
    Bf16Rounded,
    /// Depth 2. Panel: as [`Bf16`](Self::Bf16). Input: one such pair. Needs a bf16 dot product.
    Bf16Dot,
    /// Depth 64: two blocks. Panel: a pair of bf16 scales in each lane, then 16 vectors with four
    /// bytes in each lane. Input, per block: its f32 scale, −128 times the sum of its bytes as an
    /// i32, and its bytes. No byte is −128, and an input's bytes, taken two by two, sum to at most
    /// 128 in magnitude: AVX2 adds their products in 16 bits. See [`Kernel::byte_bias`].
    ///
    /// The inputs of a [`Tile`] are interleaved block by block, with room for all its tokens.
    Q8,
}

impl Format {
    /// The depth that a step covers.
    pub const fn step_depth(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::F16 | Self::Bf16 | Self::Bf16Rounded | Self::Bf16Dot => 2,
            Self::Q8 => 2 * Q8_BLOCK,
        }
    }

    /// The vectors in a step of a panel.
    pub const fn step_vectors(self) -> usize {
        match self {
            Self::Q8 => 1 + 2 * Q8_BLOCK / 4,
            Self::F32 | Self::F16 | Self::Bf16 | Self::Bf16Rounded | Self::Bf16Dot => 1,
        }
    }

    /// The words in a step of an input.
    pub const fn step_input_words(self) -> usize {
        match self {
            Self::F32 | Self::Bf16Dot => 1,
            Self::F16 | Self::Bf16 | Self::Bf16Rounded => 2,
            Self::Q8 => 2 * Q8_INPUT_WORDS,
        }
    }
}

/// The tokens and panels that a micro-kernel holds in registers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tile {
    /// Inputs.
    pub tokens: usize,
    /// Panels.
    pub panels: usize,
}

/// The panels of one call: the first of `words`, and every `spacing`th after it.
#[derive(Debug, Clone, Copy)]
pub struct Panels<'a> {
    /// Whole panels, back to back.
    pub words: &'a [u32],
    /// At least 1.
    pub spacing: usize,
}

/// The micro-kernels of one format on one instruction set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kernel {
    format: Format,
    unit: Unit,
}

/// The instructions that do the multiplying.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Unit {
    Base(Target),
    #[cfg(target_arch = "x86_64")]
    Bf16(arch::Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Vnni(arch::Avx512Vnni),
}

/// Evaluates an expression with the [`Step`] of a kernel.
macro_rules! with_step {
    ($kernel:expr, |$step:ident| $body:expr) => {
        match ($kernel.unit, $kernel.format) {
            #[cfg(target_arch = "x86_64")]
            (Unit::Bf16(token), _) => with_step!(@bind $step = step::Bf16Dot(token), $body),
            #[cfg(target_arch = "x86_64")]
            (Unit::Vnni(token), _) => with_step!(@bind $step = step::Q8::new(token), $body),
            #[cfg(target_arch = "x86_64")]
            (Unit::Base(Target::Avx2(token)), Format::Q8) => with_step!(@bind $step = step::Q8::new(token), $body),
            #[cfg(target_arch = "aarch64")]
            (Unit::Base(Target::Neon(token)), Format::Q8) => with_step!(@bind $step = step::Q8::new(token), $body),
            (Unit::Base(_), Format::Q8) => with_step!(@bind $step = step::Q8::new(arch::Portable), $body),
            (Unit::Base(target), Format::F32) => {
                dispatch!(target, |simd| with_step!(@bind $step = step::F32(simd), $body))
            }
            (Unit::Base(target), Format::F16) => {
                dispatch!(target, |simd| with_step!(@bind $step = step::F16(simd), $body))
            }
            (Unit::Base(target), Format::Bf16Rounded | Format::Bf16Dot) => {
                dispatch!(target, |simd| with_step!(@bind $step = step::Bf16Rounded(simd), $body))
            }
            (Unit::Base(target), Format::Bf16) => {
                dispatch!(target, |simd| with_step!(@bind $step = step::Bf16(simd), $body))
            }
        }
    };
    (@bind $step:ident = $value:expr, $body:expr) => {{
        let $step = $value;
        $body
    }};
}

impl Kernel {
    /// The kernel for `format`, with the dot-product instructions that this CPU adds to `target`.
    /// Without one for bf16, [`Format::Bf16Dot`] becomes [`Format::Bf16Rounded`].
    pub fn new(target: Target, format: Format) -> Self {
        let unit = match (target, format) {
            #[cfg(target_arch = "x86_64")]
            (Target::Avx512(_), Format::Bf16Dot) => arch::Avx512Bf16::detect().map(Unit::Bf16),
            #[cfg(target_arch = "x86_64")]
            (Target::Avx512(_), Format::Q8) => {
                let narrower = || {
                    Unit::Base(
                        arch::Avx2::detect().map_or(Target::Portable(arch::Portable), Target::Avx2),
                    )
                };
                Some(arch::Avx512Vnni::detect().map_or_else(narrower, Unit::Vnni))
            }
            _ => None,
        };
        match unit {
            Some(unit) => Self { format, unit },
            None if format == Format::Bf16Dot => Self::new(target, Format::Bf16Rounded),
            None => Self { format, unit: Unit::Base(target) },
        }
    }

    /// Whether [`Format::Bf16Dot`] beats [`Format::Bf16`] here. AMD's cores issue the dot product
    /// as fast as an FMA, for twice the work; Intel's split it into several operations.
    pub fn bf16_dot_pays(target: Target) -> bool {
        Self::new(target, Format::Bf16Dot).format == Format::Bf16Dot && arch::is_amd()
    }

    /// The instruction set whose vectors are as wide as a panel.
    pub fn target(self) -> Target {
        match self.unit {
            Unit::Base(target) => target,
            #[cfg(target_arch = "x86_64")]
            Unit::Bf16(token) => Target::Avx512(token.simd()),
            #[cfg(target_arch = "x86_64")]
            Unit::Vnni(token) => Target::Avx512(token.simd()),
        }
    }

    /// The format.
    pub fn format(self) -> Format {
        self.format
    }

    /// The rows in a panel.
    pub fn lanes(self) -> usize {
        self.target().lanes::<f32>()
    }

    /// What to XOR each byte of a [`Format::Q8`] panel with: 128 where the instruction takes its
    /// weights unsigned, and otherwise 0.
    pub fn byte_bias(self) -> u8 {
        with_step!(self, |step| bias_of(step))
    }

    /// The best tile for so many tokens.
    pub fn tile(self, tokens: usize) -> Tile {
        with_step!(self, |step| tile_of(step, tokens))
    }

    /// Multiplies up to `tile.panels` whole panels by up to `tile.tokens` whole inputs, of `steps`
    /// steps each. `out` is `[tile.tokens, tile.panels × lanes]`; what lies past the given panels
    /// and inputs is unspecified.
    ///
    /// # Panics
    /// If `tile` is not from [`tile`](Self::tile), or there is not one whole panel and input.
    pub fn multiply(
        self,
        tile: Tile,
        steps: usize,
        panels: Panels,
        inputs: &[u32],
        out: &mut [f32; MAX_TILE],
    ) {
        with_step!(self, |step| multiply(step, tile, steps, panels, inputs, out));
    }
}

fn bias_of<K: Step>(_: K) -> u8 {
    if K::BIASED { 128 } else { 0 }
}

fn tile_of<K: Step>(_: K, tokens: usize) -> Tile {
    let wide = <K::Vector as Vector>::Simd::REGISTERS >= 32;
    // A block's integer sums need as many registers again as their scaled totals.
    let doubled = K::FORMAT == Format::Q8;
    let (tokens, panels) = match (tokens, wide, doubled) {
        // One token is bound by memory, and each panel is one more stream. Intel's cores need many
        // to keep enough reads in flight; Zen 5 reads fastest from few.
        (0..=1, true, _) if arch::is_amd() => (1, 2),
        (0..=1, ..) => (1, 8),
        (5.., true, false) => (8, 3),
        (9.., true, true) | (9.., false, false) => (6, 2),
        (_, true, _) => (4, 3),
        (_, false, _) => (4, 2),
    };
    Tile { tokens, panels }
}

#[inline(always)]
fn multiply<K: Step>(
    step: K,
    tile: Tile,
    steps: usize,
    panels: Panels,
    inputs: &[u32],
    out: &mut [f32; MAX_TILE],
) {
    let wide = <K::Vector as Vector>::Simd::REGISTERS >= 32;
    let q8 = K::FORMAT == Format::Q8;
    match (tile.tokens, tile.panels) {
        (1, 2) if wide => multiply_tile::<K, 1, 2>(step, steps, panels, inputs, out),
        (1, 8) => multiply_tile::<K, 1, 8>(step, steps, panels, inputs, out),
        (4, 2) if !wide => multiply_tile::<K, 4, 2>(step, steps, panels, inputs, out),
        (6, 2) if wide == q8 => multiply_tile::<K, 6, 2>(step, steps, panels, inputs, out),
        (4, 3) if wide => multiply_tile::<K, 4, 3>(step, steps, panels, inputs, out),
        (8, 3) if wide && !q8 => multiply_tile::<K, 8, 3>(step, steps, panels, inputs, out),
        _ => panic!("this kernel has no {tile:?}"),
    }
}

/// Where every `spacing`th of the runs of `len` words starts. Past the last whole run, it repeats.
#[inline(always)]
fn starts<const N: usize>(words: &[u32], len: usize, spacing: usize) -> [*const u32; N] {
    assert!(len > 0 && words.len() >= len);
    let last = words.len() / len - 1;
    let mut starts = [words.as_ptr(); N];
    for i in 0..N {
        starts[i] = words.as_ptr().wrapping_add(i.saturating_mul(spacing).min(last) * len);
    }
    starts
}

#[inline(always)]
fn multiply_tile<K: Step, const M: usize, const N: usize>(
    step: K,
    steps: usize,
    panels: Panels,
    inputs: &[u32],
    out: &mut [f32; MAX_TILE],
) {
    step.token().enter(
        #[inline(always)]
        || {
            let lanes = K::Vector::LANES;
            let panel_words = K::FORMAT.step_vectors() * lanes;
            let mut input_words = K::FORMAT.step_input_words();
            let panels =
                starts::<N>(panels.words, steps.saturating_mul(panel_words), panels.spacing);
            let sums = &mut [[K::Vector::splat(step.simd(), 0.0); N]; M];
            let inputs = if K::FORMAT == Format::Q8 {
                input_words *= M;
                assert!(inputs.len() >= steps.saturating_mul(input_words));

                [inputs.as_ptr(); M]
            } else {
                starts::<M>(inputs, steps.saturating_mul(input_words), 1)
            };
            for index in 0..steps {
                let (mut panels, mut inputs) = (panels, inputs);
                for j in 0..N {
                    panels[j] = panels[j].wrapping_add(index * panel_words);
                }
                for i in 0..M {
                    inputs[i] = inputs[i].wrapping_add(index * input_words);
                }
                // SAFETY: each run was checked to hold `steps` whole steps, and this is one of those.
                unsafe { step.add(panels, inputs, sums) };
            }
            for i in 0..M {
                for j in 0..N {
                    sums[i][j].store(&mut out[(i * N + j) * lanes..]);
                }
            }
        },
    );
}

#[inline(always)]
fn prefetch_ahead<S: Simd>(stream: *const u32) {
    if S::PREFETCHES_STREAMS {
        prefetch(stream.wrapping_add(PREFETCH_WORDS));
    }
}

/// Loads the `vector`th vector of a step from each panel, and prefetches further along each.
///
/// # Safety
/// That vector must be readable in every panel.
#[inline(always)]
unsafe fn read_panels<V: Vector<Scalar = f32>, const N: usize>(
    simd: V::Simd,
    panels: [*const u32; N],
    vector: usize,
) -> [V; N] {
    let mut vectors = [V::splat(simd, 0.0); N];
    for j in 0..N {
        let words = panels[j].wrapping_add(vector * V::LANES);
        prefetch_ahead::<V::Simd>(words);
        // SAFETY: the caller vouches for the bounds.
        vectors[j] = unsafe { V::read(simd, words.cast()) };
    }
    vectors
}
