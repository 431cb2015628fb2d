//! The driver of linear layers: prepares the inputs once, then deals panels out to the threads.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use headspan_simd::panel::{Format, MAX_TILE, Panels, Q8_BLOCK, Q8_INPUT_WORDS};
use headspan_simd::{MAX_LANES, dispatch, round_to_bf16};
use headspan_tensor::{Device, SharedSlice, quantise};

use super::weight::Packing;
use super::{CpuOps, CpuWeight, rowwise};
use crate::Result;

/// The tokens that a task takes through its panels. The panels stay in L2 meanwhile, so more
/// tokens fetch them less often, until the inputs no longer stay in L3.
const BLOCK_TOKENS: usize = 528;

// A block is whole tiles, whichever tile the kernel takes.
const _: () = assert!(BLOCK_TOKENS.is_multiple_of(6) && BLOCK_TOKENS.is_multiple_of(8));

/// Up to this many tokens, memory sets the pace.
const STREAMING_TOKENS: usize = 8;
/// The most panels in a task then: long streams, yet tasks that end within 100 µs of each other.
const STREAMING_PANELS: usize = 64;

#[repr(align(64))]
struct Sums([f32; MAX_TILE]);

impl CpuOps {
    /// The product with `rows` of `weight`, times `silu` of the product with those of `gate`.
    pub(super) fn multiply(
        &mut self,
        weight: &CpuWeight,
        gate: Option<&CpuWeight>,
        rows: Range<usize>,
        input: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        let (packing, target) = (weight.packing, self.target);
        let tokens = packing.matrix.tokens(&rows, input.len(), out.len())?;
        if out.is_empty() {
            return Ok(());
        }
        let (kernel, steps, columns) = (packing.kernel, packing.steps(), packing.matrix.columns);
        let words = steps * kernel.format().step_input_words();
        let (lanes, tile) = (kernel.lanes(), kernel.tile(tokens));
        let inputs = if words == columns && !packing.rounds_input && kernel.format() != Format::Q8 {
            cast_slice(input)
        } else {
            let inputs = self
                .cpu
                .scratch::<u32>(&mut self.inputs, tokens.next_multiple_of(tile.tokens) * words)?;
            self.cpu.for_each_chunk(inputs, tile.tokens * words, |task, to| {
                for (place, from) in input[task * tile.tokens * columns..]
                    .chunks(columns)
                    .take(tile.tokens)
                    .enumerate()
                {
                    dispatch!(target, |_simd| prepare(packing, from, to, (place, tile.tokens)));
                }
            });
            &*inputs
        };

        let panels = rows.start / lanes..rows.end.div_ceil(lanes);
        // Few tokens are bound by memory. A task then takes several rounds, in which each panel of
        // the tile moves on to its neighbour, so that its stream of prefetches never breaks.
        let per_thread = panels.len().div_ceil(self.cpu.threads());
        let most_panels = if tokens <= STREAMING_TOKENS { STREAMING_PANELS } else { tile.panels };
        let task_panels = per_thread.div_ceil(per_thread.div_ceil(most_panels));
        let task_panels = task_panels.next_multiple_of(tile.panels).min(per_thread);
        let (groups, width) = (panels.len().div_ceil(task_panels), tile.panels * lanes);
        let out = SharedSlice::new(out);
        self.cpu.for_each(groups * tokens.div_ceil(BLOCK_TOKENS), |task| {
            let (block, first) =
                (task / groups * BLOCK_TOKENS, panels.start + task % groups * task_panels);
            let end = panels.end.min(first + task_panels);
            let spacing = (end - first).div_ceil(tile.panels);
            let (mut sums, mut gates) = (Sums([0.0; MAX_TILE]), Sums([0.0; MAX_TILE]));
            for first in first..first + spacing {
                let panels = Panels { words: weight.panels(first..end), spacing };
                let gate = gate.map(|gate| Panels { words: gate.panels(first..end), spacing });
                for first_token in (block..tokens.min(block + BLOCK_TOKENS)).step_by(tile.tokens) {
                    let these = first_token..tokens.min(first_token + tile.tokens);
                    let inputs = &inputs[first_token * words
                        ..inputs.len().min((first_token + tile.tokens) * words)];
                    kernel.multiply(tile, steps, panels, inputs, &mut sums.0);
                    if let Some(gate) = gate {
                        kernel.multiply(tile, steps, gate, inputs, &mut gates.0);
                        let gates = &gates.0[..(these.len() * width).next_multiple_of(MAX_LANES)];
                        dispatch!(target, |simd| rowwise::apply_gate(simd, gates, &mut sums.0));
                    }
                    // Neighbouring panels are copied as one run.
                    let run = if spacing == 1 { end - first } else { 1 };
                    for (slot, panel) in (first..end).step_by(spacing * run).enumerate() {
                        let kept =
                            rows.start.max(panel * lanes)..rows.end.min((panel + run) * lanes);
                        for (token, sums) in these.clone().zip(sums.0.chunks(width)) {
                            let at = token * rows.len() + kept.start - rows.start;
                            // SAFETY: no other task has both this token and these rows.
                            let out = unsafe { out.part(at..at + kept.len()) };
                            out.copy_from_slice(
                                &sums[slot * lanes + kept.start - panel * lanes..][..kept.len()],
                            );
                        }
                    }
                }
            }
        });
        Ok(())
    }
}

/// Lays one token out in its `place` among the inputs of a tile, as the kernel's format wants it,
/// with zeros up to a whole step.
#[inline(always)]
fn prepare(packing: Packing, from: &[f32], tile: &mut [u32], (place, tokens): (usize, usize)) {
    let words = tile.len() / tokens;
    let to = &mut tile[place * words..][..words];
    match packing.kernel.format() {
        Format::Q8 => {
            let mut places = tile.as_chunks_mut().0[place..].iter_mut().step_by(tokens);
            let (blocks, rest) = from.as_chunks::<Q8_BLOCK>();
            for (block, to) in blocks.iter().zip(&mut places) {
                quantise_block(block, to);
            }
            for (block, to) in [rest, &[]].into_iter().zip(places) {
                quantise_block(block, to);
            }
        }
        Format::Bf16Dot => {
            let (halves, padding) = cast_slice_mut::<_, u16>(to).split_at_mut(from.len());
            for (to, &from) in halves.iter_mut().zip(from) {
                *to = (round_to_bf16(from) >> 16) as u16;
            }
            padding.fill(0);
        }
        _ => {
            let (words, padding) = to.split_at_mut(from.len());
            for (to, &from) in words.iter_mut().zip(from) {
                *to = if packing.rounds_input { round_to_bf16(from) } else { from.to_bits() };
            }
            padding.fill(0);
        }
    }
}

#[inline(always)]
fn quantise_block(block: &[f32], to: &mut [u32; Q8_INPUT_WORDS]) {
    // The scale covers the sum of each pair too, as `Format::Q8` requires.
    let mut pairs = [0.0; Q8_BLOCK / 2];
    for (sum, [first, second]) in pairs.iter_mut().zip(block.as_chunks().0) {
        *sum = first + second;
    }
    let (of_values, of_pairs) = (quantise::scale(block), quantise::scale(&pairs));
    let (scale, mut bytes) =
        (if of_pairs > of_values { of_pairs } else { of_values }, [0; Q8_BLOCK]);
    quantise::round(block, scale, &mut bytes);
    let sum: i32 = bytes.iter().map(|&byte| i32::from(byte)).sum();
    to[0] = scale.to_bits();
    to[1] = cast(-128 * sum);
    to[2..].copy_from_slice(&cast::<_, [u32; Q8_BLOCK / 4]>(bytes));
}
