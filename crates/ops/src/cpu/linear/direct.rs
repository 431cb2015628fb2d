//! Products whose micro-kernel reads the packed panels itself: those of `headspan_simd::panel`.

use bytemuck::{cast, cast_slice_mut};
use headspan_simd::panel::{Format, Kernel, MAX_TILE, Panels, Q8_BLOCK, Q8_INPUT_WORDS, Tile};
use headspan_simd::round_to_bf16;
use headspan_tensor::quantise;

use super::Task;
use crate::cpu::CpuWeight;
use crate::cpu::rounded::{Input, Run};

#[repr(align(64))]
struct TileSums([f32; MAX_TILE]);

#[derive(Debug, Clone, Copy)]
pub(super) struct Direct {
    pub(super) kernel: Kernel,
    pub(super) tile: Tile,
    /// Those of a row.
    pub(super) steps: usize,
}

impl Direct {
    /// The words of one prepared token.
    pub(super) fn input_words(self) -> usize {
        self.steps * self.kernel.format().step_input_words()
    }

    /// Writes a task's products to `sums`.
    pub(super) fn run(self, weight: &CpuWeight, task: &Task, sums: &mut [f32]) {
        let (Self { kernel, tile, steps }, lanes) = (self, self.kernel.lanes());
        let mut tile_sums = TileSums([0.0; MAX_TILE]);
        // In each round every panel of the tile moves on to its neighbour, so that its stream of
        // prefetches never breaks.
        let rounds = task.panels.len().div_ceil(tile.panels);
        for round in 0..rounds {
            let words = weight.panels(task.panels.start + round..task.panels.end);
            let panels = Panels { words, spacing: rounds };
            let inputs = task.inputs.chunks(tile.tokens * self.input_words());
            for (inputs, sums) in inputs.zip(sums.chunks_mut(tile.tokens * task.width)) {
                kernel.multiply(tile, steps, panels, inputs, &mut tile_sums.0);
                let tokens = tile_sums.0.chunks(tile.panels * lanes);
                for (from, to) in tokens.zip(sums.chunks_mut(task.width)) {
                    let places = to[round * lanes..].chunks_mut(rounds * lanes);
                    for (from, to) in from.chunks(lanes).zip(places) {
                        to[..lanes].copy_from_slice(from);
                    }
                }
            }
        }
    }

    /// Lays one token of floats out in its `place` among the inputs of a tile, with zeros up to a
    /// whole step.
    #[inline(always)]
    pub(super) fn prepare(self, from: &[f32], rounds: bool, place: usize, tile: &mut [u32]) {
        let to = &mut tile[place * self.input_words()..][..self.input_words()];
        if self.kernel.format() == Format::Bf16Dot {
            let (halves, padding) = cast_slice_mut::<_, u16>(to).split_at_mut(from.len());
            for (to, &from) in halves.iter_mut().zip(from) {
                *to = (round_to_bf16(from) >> 16) as u16;
            }
            padding.fill(0);
        } else {
            let (words, padding) = to.split_at_mut(from.len());
            for (to, &from) in words.iter_mut().zip(from) {
                *to = if rounds { round_to_bf16(from) } else { from.to_bits() };
            }
            padding.fill(0);
        }
    }

    /// The same for [`Format::Q8`], whose tokens are interleaved block by block.
    #[inline(always)]
    pub(super) fn quantise(self, from: Input, place: usize, tile: &mut [u32]) {
        let mut places = tile.as_chunks_mut().0[place..].iter_mut().step_by(self.tile.tokens);
        for (index, to) in (0..from.len() / Q8_BLOCK).zip(&mut places) {
            let run = from.run(
                index,
                #[inline(always)]
                |block| input_scale(block),
            );
            store(run, to);
        }
        let rest = match from {
            Input::Plain(values) => values.as_chunks::<Q8_BLOCK>().1,
            Input::Runs(_) => &[],
        };
        for (block, to) in [rest, &[]].into_iter().zip(places) {
            store(Run::round(block, input_scale(block)), to);
        }
    }
}

/// It covers the sum of each pair too, as [`Format::Q8`] requires.
#[inline(always)]
pub(in crate::cpu) fn input_scale(block: &[f32]) -> f32 {
    let mut pairs = [0.0; Q8_BLOCK / 2];
    for (sum, [first, second]) in pairs.iter_mut().zip(block.as_chunks().0) {
        *sum = first + second;
    }
    let (of_values, of_pairs) = (quantise::scale(block), quantise::scale(&pairs));
    if of_pairs > of_values { of_pairs } else { of_values }
}

#[inline(always)]
fn store(Run { scale, bytes }: Run, to: &mut [u32; Q8_INPUT_WORDS]) {
    let sum: i32 = bytes.iter().map(|&byte| i32::from(byte)).sum();
    to[0] = scale.to_bits();
    to[1] = cast(-128 * sum);
    to[2..].copy_from_slice(&cast::<_, [u32; Q8_BLOCK / 4]>(bytes));
}
