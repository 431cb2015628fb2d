//! Products in two stages: some columns of a few panels are unpacked into L1, and every token is
//! then multiplied by them. The unpacking is paid once, and the multiplying kernel knows no format.
//!
//! Inputs are prepared in tiles of [`TILE_TOKENS`], interleaved step by step.

// Register tiles are indexed arrays: the loops unroll, and iterators' closures might not inline.
#![allow(clippy::needless_range_loop)]

use std::hint::black_box;
use std::ops::Range;

use headspan_simd::{Simd, Target, Token, Vector, prefetch};

use super::{LINE_WORDS, Task, aligned};

/// The tokens of a tile: with two panels their sums take 12 registers, and with four 24.
pub(in crate::cpu) const TILE_TOKENS: usize = 6;
/// The most panels of a tile.
pub(in crate::cpu) const MAX_PANELS: usize = 4;

/// What a kernel takes at once along the depth.
#[derive(Debug, Clone, Copy)]
pub(in crate::cpu) struct Step {
    pub(in crate::cpu) columns: usize,
    /// Of one token.
    pub(in crate::cpu) input_words: usize,
    /// Of one unpacked panel.
    pub(in crate::cpu) weight_vectors: usize,
}

/// The micro-kernel of a staged product.
pub(in crate::cpu) trait TileKernel: Copy {
    type Simd: Simd;
    /// As in [`Step`].
    const INPUT_WORDS: usize;
    /// As in [`Step`].
    const WEIGHT_VECTORS: usize;
    /// Whether it has registers for only half of a tile's tokens.
    const HALF_TILES: bool = false;
    /// Whether integer sums take the registers, so that those in f32 must stay in L1.
    const SUMS_IN_MEMORY: bool;
    /// Those of a tile.
    const PANELS: usize;

    fn token(self) -> impl Token;
    fn simd(self) -> Self::Simd;

    /// Adds one step of `PANELS` panels and `M` tokens to `sums`.
    fn add<const M: usize>(
        self,
        weights: [&[u32]; MAX_PANELS],
        inputs: &[u32],
        sums: &mut [[<Self::Simd as Simd>::F32; MAX_PANELS]; M],
    );
}

/// The second stage: all the tokens of a task, times some unpacked steps of a tile's panels.
pub(in crate::cpu) struct Stage<'a> {
    /// `steps` steps of each panel in turn.
    weights: &'a [u32],
    steps: usize,
    /// From the first of those steps in the first tile on.
    inputs: &'a [u32],
    /// The distance between tiles of inputs.
    tile_words: usize,
    tokens: usize,
    /// From the first panel of the first token on, with room for whole tiles.
    sums: &'a mut [f32],
    /// The distance between the sums of neighbouring tokens.
    token_stride: usize,
    /// The distance between the sums of the tile's panels.
    panel_stride: usize,
}

/// How a staged product goes through a matrix.
pub(super) struct Staging {
    pub(super) target: Target,
    pub(super) step: Step,
    /// Those of a tile.
    pub(super) panels: usize,
    /// The matrix's.
    pub(super) columns: usize,
    /// Those that are unpacked at once.
    pub(super) stage_columns: usize,
}

impl Staging {
    /// Adds a task's products to `sums`. `unpack` writes some columns of a panel.
    pub(super) fn run(
        &self,
        task: &Task,
        scratch: &mut Vec<u32>,
        sums: &mut [f32],
        mut unpack: impl FnMut(usize, Range<usize>, &mut [u32]),
        multiply: impl Fn(Stage),
    ) {
        let Self { target, step, panels, columns, stage_columns } = *self;
        let lanes = target.lanes::<f32>();
        let step_words = step.weight_vectors * lanes;
        let weights = aligned(scratch, panels * stage_columns / step.columns * step_words);
        let (all_steps, stage_steps) = (columns / step.columns, stage_columns / step.columns);
        let (rounds, stages) =
            (task.panels.len().div_ceil(panels), all_steps.div_ceil(stage_steps));
        let mut run_stage = |round: usize, stage: usize| {
            let first = stage * stage_steps;
            let steps = stage_steps.min(all_steps - first);
            for slot in 0..panels {
                // The panels of a tile lie far apart, and each moves on to its neighbour next.
                let panel = task.panels.start + slot * rounds + round;
                let out = &mut weights[slot * steps * step_words..][..steps * step_words];
                if panel < task.panels.end {
                    unpack(panel, first * step.columns..(first + steps) * step.columns, out);
                } else {
                    out.fill(0);
                }
            }
            multiply(Stage {
                weights,
                steps,
                inputs: &task.inputs[first * TILE_TOKENS * step.input_words..],
                tile_words: all_steps * TILE_TOKENS * step.input_words,
                tokens: task.tokens,
                sums: &mut sums[round * lanes..],
                token_stride: task.width,
                panel_stride: rounds * lanes,
            });
        };
        // The inputs outweigh the panels, so their share of a stage stays in L2 through the rounds.
        (0..stages).for_each(|stage| (0..rounds).for_each(|round| run_stage(round, stage)));
    }
}

#[inline(always)]
pub(in crate::cpu) fn multiply_tiles<K: TileKernel>(kernel: K, mut stage: Stage) {
    let mut first = 0;
    while first < stage.tokens {
        first += if const { !K::HALF_TILES } && stage.tokens - first > TILE_TOKENS / 2 {
            multiply_tokens::<K, TILE_TOKENS>(kernel, &mut stage, first)
        } else {
            multiply_tokens::<K, { TILE_TOKENS / 2 }>(kernel, &mut stage, first)
        };
    }
}

/// Takes `M` tokens of one tile through the stage, and returns `M`.
#[inline(always)]
fn multiply_tokens<K: TileKernel, const M: usize>(
    kernel: K,
    stage: &mut Stage,
    first: usize,
) -> usize {
    kernel.token().enter(
        #[inline(always)]
        || {
            let Stage { weights, steps, inputs, tile_words, token_stride, panel_stride, .. } =
                *stage;
            let (simd, lanes) = (kernel.simd(), <K::Simd as Simd>::F32::LANES);
            let (weight_words, input_words) = (K::WEIGHT_VECTORS * lanes, K::INPUT_WORDS);
            let (tile, place) = (first / TILE_TOKENS, first % TILE_TOKENS);
            let inputs = &inputs[tile * tile_words..];
            let out = &mut stage.sums[first * token_stride..];

            let mut sums = [[Vector::splat(simd, 0.0); MAX_PANELS]; M];
            for i in 0..M {
                for j in 0..K::PANELS {
                    sums[i][j] = Vector::load(simd, &out[i * token_stride + j * panel_stride..]);
                }
            }
            // Left to itself, the compiler would rather spill what the innermost loop needs.
            let sums = if K::SUMS_IN_MEMORY { black_box(&mut sums) } else { &mut sums };
            let mut rests = [weights; MAX_PANELS];
            for j in 0..K::PANELS {
                rests[j] = &weights[j * steps * weight_words..][..steps * weight_words];
            }
            for inputs in inputs.chunks_exact(TILE_TOKENS * input_words).take(steps) {
                let mut panels = rests;
                for j in 0..K::PANELS {
                    (panels[j], rests[j]) = rests[j].split_at(weight_words);
                }
                let inputs = &inputs[place * input_words..][..M * input_words];
                for line in 0..inputs.len().div_ceil(LINE_WORDS) {
                    prefetch(inputs.as_ptr().wrapping_add(tile_words + line * LINE_WORDS));
                }
                kernel.add(panels, inputs, sums);
            }
            for i in 0..M {
                for j in 0..K::PANELS {
                    sums[i][j].store(&mut out[i * token_stride + j * panel_stride..]);
                }
            }
        },
    );
    M
}
