//! Products in two stages: some columns of a few panels are unpacked into L1, and every token is
//! then multiplied by them. The unpacking is paid once, and the multiplying kernel knows no format.
//!
//! Inputs are prepared in tiles of [`TILE_TOKENS`], interleaved step by step.

// Register tiles are indexed arrays: the loops unroll, and iterators' closures might not inline.
#![allow(clippy::needless_range_loop)]

use std::hint::black_box;
use std::ops::Range;

use headspan_simd::{Simd, Target, Token, Vector, dispatch, prefetch};

use super::{LINE_WORDS, STREAMING_TOKENS, Task, aligned};

/// The tokens of a tile: with two panels their sums fill 12 of 16 registers, and with four 24 of 32.
pub(in crate::cpu) const TILE_TOKENS: usize = 6;
/// The most panels of a tile.
pub(in crate::cpu) const MAX_PANELS: usize = 4;

const fn panels_of<S: Simd>() -> usize {
    if S::REGISTERS >= 32 { MAX_PANELS } else { MAX_PANELS / 2 }
}

/// The panels of a tile.
pub(super) fn tile_panels(target: Target) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        panels_of::<S>()
    }
    dispatch!(target, |simd| of(simd))
}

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
    /// The most tokens that it has registers for: a tile's, or half of them.
    const TOKENS: usize = TILE_TOKENS;
    /// Whether integer sums take the registers, so that those in f32 must stay in L1.
    const SUMS_IN_MEMORY: bool;
    const PANELS: usize = panels_of::<Self::Simd>();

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
        let Self { target, step, columns, stage_columns } = *self;
        let (lanes, panels) = (target.lanes::<f32>(), tile_panels(target));
        let step_words = step.weight_vectors * lanes;
        let weights = aligned(scratch, panels * stage_columns / step.columns * step_words);
        // The panels of a tile lie far apart, and each moves on to its neighbour in the next round.
        let (rounds, stages) =
            (task.panels.len().div_ceil(panels), columns.div_ceil(stage_columns));
        for index in 0..rounds * stages {
            // Few tokens wait for the weights, which come fastest in order. Many are larger than
            // the weights, and their share of a stage stays in L2 through the rounds.
            let (round, stage) = if task.tokens <= STREAMING_TOKENS {
                (index / stages, index % stages)
            } else {
                (index % rounds, index / rounds)
            };
            let these = stage * stage_columns..columns.min((stage + 1) * stage_columns);
            let steps = these.len() / step.columns;
            // A slot with no panel keeps what it had, and its sums are not used.
            let slots = weights.chunks_exact_mut(steps * step_words);
            for (panel, slot) in task.panels.clone().skip(round).step_by(rounds).zip(slots) {
                unpack(panel, these.clone(), slot);
            }
            let words_before = |column| column / step.columns * TILE_TOKENS * step.input_words;
            multiply(Stage {
                weights,
                steps,
                inputs: &task.inputs[words_before(these.start)..],
                tile_words: words_before(columns),
                tokens: task.tokens,
                sums: &mut sums[round * lanes..],
                token_stride: task.width,
                panel_stride: rounds * lanes,
            });
        }
    }
}

#[inline(always)]
pub(in crate::cpu) fn multiply_tiles<K: TileKernel>(kernel: K, mut stage: Stage) {
    let mut first = 0;
    while first < stage.tokens {
        first += match (stage.tokens - first).min(TILE_TOKENS - first % TILE_TOKENS) {
            TILE_TOKENS if const { K::TOKENS == TILE_TOKENS } => {
                multiply_tokens::<K, TILE_TOKENS>(kernel, &mut stage, first)
            }
            1 | 2 | 4 => multiply_tokens::<K, 2>(kernel, &mut stage, first),
            _ => multiply_tokens::<K, 3>(kernel, &mut stage, first),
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
