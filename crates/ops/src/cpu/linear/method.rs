//! The ways to multiply, and which of them a product takes.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use headspan_simd::panel::{Format, Kernel, Tile};
use headspan_simd::{Isa, Target, dispatch};

use super::direct::Direct;
use super::staged::{self, Stage, Staging, TILE_TOKENS};
use super::widened::{self, FloatTiles};
use super::{Task, aligned};
use crate::cpu::CpuWeight;
use crate::cpu::blocks::stream::{FEW_TOKENS, MOST_TILES, STREAMS, Streamed};
use crate::cpu::blocks::{BlockKernel, DECODED_COLUMNS, DECODING_WORDS};
use crate::cpu::rounded::Input;
use crate::cpu::weight::{Kernels, Packing, Rounding};

/// From this many tokens on, widening 16-bit weights once beats widening them in every tile.
const WIDENING_TOKENS: usize = 48;

/// The most tokens of a direct task. Its panels stay in L2, so more tokens fetch them less often,
/// until the inputs no longer stay in L3.
const DIRECT_TOKENS: usize = 528;
/// The largest task of the other methods. What it goes through more than once stays in L2.
const TASK: Tile = Tile { tokens: 264, panels: 8 };

/// The columns of a stage of bytes, which then fills about half of L1 or less.
const BYTE_STAGE_COLUMNS: usize = 2 * DECODED_COLUMNS;

#[derive(Debug, Clone, Copy)]
pub(super) enum Method {
    Direct(Direct),
    /// Staged: 16-bit weights as f32.
    Widened(Kernel),
    /// Staged: blocks as f32.
    Decoded(BlockKernel),
    /// Staged: blocks as bytes.
    Unpacked(BlockKernel),
    /// Blocks, unpacked in registers for each tile of so many tokens.
    Streamed(BlockKernel, usize),
}

/// A thread's room for the first stage.
#[derive(Debug, Default)]
pub(super) struct Stages {
    weights: Vec<u32>,
    decoding: Vec<u32>,
}

impl Method {
    pub(super) fn choose(packing: Packing, tokens: usize) -> Self {
        match (packing.kernels, packing.rounding) {
            (Kernels::Blocks(kernel), Rounding::None | Rounding::Bf16) => Self::Decoded(kernel),
            (Kernels::Blocks(kernel), Rounding::Bytes) => match kernel.streaming_tile(tokens) {
                Some(tile_tokens) => Self::Streamed(kernel, tile_tokens),
                None => Self::Unpacked(kernel),
            },
            (Kernels::Panel(kernel), _) => {
                // With 16 registers a tile is too small to hide the widening.
                let widens = kernel.target().isa() == Isa::Avx2
                    && [Format::F16, Format::Bf16, Format::Bf16Rounded].contains(&kernel.format())
                    && tokens >= WIDENING_TOKENS
                    && packing.columns.is_multiple_of(widened::STEP.columns);
                if widens {
                    return Self::Widened(kernel);
                }
                let steps = packing.columns.div_ceil(kernel.format().step_depth());
                Self::Direct(Direct { kernel, tile: kernel.tile(tokens), steps })
            }
        }
    }

    /// Inputs are prepared, and sums have room, in whole tiles.
    pub(super) fn tile(self, target: Target) -> Tile {
        match self {
            Self::Direct(direct) => direct.tile,
            Self::Streamed(_, tokens) => Tile { tokens, panels: STREAMS },
            Self::Unpacked(kernel) => Tile { tokens: TILE_TOKENS, panels: kernel.tile_panels() },
            Self::Widened(_) | Self::Decoded(_) => {
                Tile { tokens: TILE_TOKENS, panels: widened::tile_panels(target) }
            }
        }
    }

    /// The most tokens and panels of a task, when there are many tokens.
    pub(super) fn task(self) -> Tile {
        match self {
            Self::Direct(direct) => Tile { tokens: DIRECT_TOKENS, panels: direct.tile.panels },
            Self::Widened(_) | Self::Decoded(_) | Self::Unpacked(_) | Self::Streamed(..) => TASK,
        }
    }

    /// The words of one prepared token.
    pub(super) fn input_words(self, columns: usize) -> usize {
        match self {
            Self::Direct(direct) => direct.input_words(),
            Self::Widened(_) | Self::Decoded(_) => columns,
            Self::Unpacked(kernel) | Self::Streamed(kernel, _) => {
                columns / kernel.step().columns * kernel.step().input_words
            }
        }
    }

    /// Whether the caller's input needs no preparing.
    pub(super) fn takes_plain_input(self, packing: Packing) -> bool {
        matches!(self, Self::Direct(direct) if direct.input_words() == packing.columns)
            && packing.rounding == Rounding::None
    }

    /// Lays a token out in its `place` among the inputs of a tile.
    pub(super) fn prepare(self, packing: Packing, token: Input, place: usize, tile: &mut [u32]) {
        let (target, rounds) = (packing.target(), packing.rounding == Rounding::Bf16);
        match (self, token) {
            (Self::Direct(direct), _) if packing.rounding == Rounding::Bytes => {
                dispatch!(target, |_simd| direct.quantise(token, place, tile));
            }
            (Self::Unpacked(kernel) | Self::Streamed(kernel, _), _) => {
                let out = &mut tile[place * kernel.step().input_words..];
                kernel.quantise(token, self.tile(target).tokens, out);
            }
            (Self::Direct(direct), Input::Plain(token)) => {
                dispatch!(target, |_simd| direct.prepare(token, rounds, place, tile));
            }
            (Self::Widened(_) | Self::Decoded(_), Input::Plain(token)) => {
                let swaps = matches!(self, Self::Widened(k) if k.format() == Format::Bf16Rounded);
                let out = &mut tile[place * widened::STEP.input_words..];
                dispatch!(target, |_simd| widened::prepare(token, rounds, swaps, out));
            }
            (Self::Direct(_) | Self::Widened(_) | Self::Decoded(_), Input::Runs(_)) => {
                unreachable!("only a product that rounds to bytes is given bytes")
            }
        }
    }

    /// Writes a task's products to `sums`.
    pub(super) fn run(self, weight: &CpuWeight, task: &Task, room: &mut Stages, sums: &mut [f32]) {
        let (target, columns) = (weight.packing.target(), weight.packing.columns);
        let panels = self.tile(target).panels;
        let floats = Staging {
            target,
            step: widened::STEP,
            panels,
            columns,
            stage_columns: DECODED_COLUMNS,
        };
        let float_tiles = |stage: Stage| {
            dispatch!(target, |simd| staged::multiply_tiles(FloatTiles(simd), stage))
        };
        sums.fill(0.0);
        match self {
            Self::Direct(direct) => direct.run(weight, task, sums),
            Self::Streamed(kernel, tile_tokens) => {
                let (width, most) = (task.width, MOST_TILES * FEW_TOKENS);
                let panels = weight.panels(task.panels.clone());
                let inputs = task.inputs.chunks(most * self.input_words(columns));
                for (inputs, sums) in inputs.zip(sums.chunks_mut(most * width)) {
                    kernel.stream(tile_tokens, Streamed { panels, columns, inputs, sums, width });
                }
            }
            Self::Widened(kernel) => {
                let widen = |panel, columns, out: &mut [u32]| {
                    let (packed, out) = (weight.columns(panel, columns), cast_slice_mut(out));
                    dispatch!(target, |simd| widened::widen(simd, kernel.format(), packed, out));
                };
                floats.run(task, &mut room.weights, sums, widen, float_tiles);
            }
            Self::Decoded(kernel) => {
                let scratch = aligned(&mut room.decoding, DECODING_WORDS);
                let decode = |panel, columns, out: &mut [u32]| {
                    kernel.decode(weight.columns(panel, columns), scratch, cast_slice_mut(out));
                };
                floats.run(task, &mut room.weights, sums, decode, float_tiles);
            }
            Self::Unpacked(kernel) => {
                let bytes =
                    Staging { step: kernel.step(), stage_columns: BYTE_STAGE_COLUMNS, ..floats };
                let unpack = |panel, columns: Range<usize>, out: &mut [u32]| {
                    kernel.unpack(weight.columns(panel, columns), out);
                };
                bytes.run(task, &mut room.weights, sums, unpack, |stage| {
                    kernel.multiply_tiles(stage)
                });
            }
        }
    }
}
