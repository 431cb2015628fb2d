//! The driver of linear layers: prepares the inputs once, then deals panels out to the threads.

pub(super) mod direct;
mod method;
pub(super) mod staged;
mod widened;

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::{Pod, cast_slice};
use headspan_simd::panel::Tile;
use headspan_simd::{MAX_LANES, Target, dispatch, prefetch};
use headspan_tensor::{Cpu, Device, SharedSlice};

use super::rounded::Input;
use super::weight::Packing;
use super::{CpuOps, CpuWeight, rowwise};
use crate::Result;
use method::{Method, Stages};

/// The words in a cache line.
pub(super) const LINE_WORDS: usize = 16;

/// Up to this many tokens, memory sets the pace.
const STREAMING_TOKENS: usize = 8;
/// The most panels in a task then: long streams, yet tasks that end within 100 µs of each other.
const STREAMING_PANELS: usize = 64;

/// A task's results lie far apart, where hardware does not prefetch: fetch so many tokens ahead.
const OUTPUTS_AHEAD: usize = 8;

/// The memory that products keep between calls.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    inputs: Vec<u32>,
    threads: Vec<Mutex<ThreadScratch>>,
    /// The products of a gate that is packed unlike its partner.
    gates: Vec<f32>,
}

#[derive(Debug, Default)]
struct ThreadScratch {
    stages: Stages,
    sums: Vec<f32>,
    gates: Vec<f32>,
}

/// Some panels times some tokens. Its sums are a row of `width` for each token.
struct Task<'a> {
    panels: Range<usize>,
    tokens: usize,
    /// Those tokens, prepared.
    inputs: &'a [u32],
    width: usize,
}

/// `len` elements that start on a cache line.
fn aligned<T: Pod>(memory: &mut Vec<T>, len: usize) -> &mut [T] {
    if memory.len() < len + LINE_WORDS {
        memory.resize(len + LINE_WORDS, T::zeroed());
    }
    let start = memory.as_ptr().align_offset(size_of::<[u32; LINE_WORDS]>());
    &mut memory[start..start + len]
}

/// Multiplies `up` by `silu(gates)`.
fn apply_gate(target: Target, gates: &[f32], up: &mut [f32]) {
    let whole = up.len() / MAX_LANES * MAX_LANES;
    let (up, rest) = up.split_at_mut(whole);
    dispatch!(target, |simd| rowwise::apply_gate(simd, gates, up));
    if !rest.is_empty() {
        let [mut last_gates, mut last] = [[0.0; MAX_LANES]; 2];
        last_gates[..rest.len()].copy_from_slice(&gates[whole..][..rest.len()]);
        last[..rest.len()].copy_from_slice(rest);
        apply_gate(target, &last_gates, &mut last);
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

/// One product, cut into tasks.
struct Plan {
    packing: Packing,
    method: Method,
    tile: Tile,
    /// The most that a task takes.
    task: Tile,
    rows: Range<usize>,
    /// Those that hold `rows`.
    panels: Range<usize>,
    tokens: usize,
}

impl Plan {
    fn new(packing: Packing, rows: Range<usize>, tokens: usize, threads: usize) -> Self {
        let (method, lanes) = (Method::choose(packing, tokens), packing.lanes());
        let (tile, most) = (method.tile(packing.target()), method.task());
        let most_panels = if tokens <= STREAMING_TOKENS { STREAMING_PANELS } else { most.panels };
        let panels = rows.start / lanes..rows.end.div_ceil(lanes);
        // Tasks are of even size, and whole tiles unless that would leave a thread idle.
        let even = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
        let per_thread = panels.len().div_ceil(threads);
        let task = Tile {
            tokens: even(tokens, most.tokens).next_multiple_of(tile.tokens),
            panels: even(per_thread, most_panels).next_multiple_of(tile.panels).min(per_thread),
        };
        Self { packing, method, tile, task, rows, panels, tokens }
    }

    fn tasks(&self) -> usize {
        self.panels.len().div_ceil(self.task.panels) * self.tokens.div_ceil(self.task.tokens)
    }

    /// A task, and its first token.
    fn task<'a>(&self, index: usize, inputs: &'a [u32]) -> (Task<'a>, usize) {
        let bands = self.panels.len().div_ceil(self.task.panels);
        let first_panel = self.panels.start + index % bands * self.task.panels;
        let panels = first_panel..self.panels.end.min(first_panel + self.task.panels);
        let first_token = index / bands * self.task.tokens;
        let words = self.method.input_words(self.packing.columns);
        let end = inputs.len().min((first_token + self.task.tokens) * words);
        let task = Task {
            width: panels.len().next_multiple_of(self.tile.panels) * self.packing.lanes(),
            panels,
            tokens: self.task.tokens.min(self.tokens - first_token),
            inputs: &inputs[first_token * words..end],
        };
        (task, first_token)
    }

    fn prepare<'a>(&self, cpu: &Cpu, input: Input<'a>, to: &'a mut Vec<u32>) -> Result<&'a [u32]> {
        let Self { packing, method, tile, .. } = *self;
        if let Input::Plain(values) = input
            && method.takes_plain_input(packing)
        {
            return Ok(cast_slice(values));
        }
        let words = method.input_words(packing.columns);
        let inputs = cpu.scratch::<u32>(to, self.tokens.next_multiple_of(tile.tokens) * words)?;
        cpu.for_each_chunk(inputs, tile.tokens * words, |index, to| {
            let tokens = index * tile.tokens..self.tokens.min((index + 1) * tile.tokens);
            if tokens.len() < tile.tokens {
                // The empty places are multiplied too, and stale bits may be slow subnormals.
                to.fill(0);
            }
            for (place, token) in tokens.enumerate() {
                method.prepare(packing, input.token(token, packing.columns), place, to);
            }
        });
        Ok(inputs)
    }
}

impl CpuOps {
    /// The product with `rows` of `weight`, times `silu` of the product with those of `gate`.
    pub(super) fn multiply(
        &mut self,
        weight: &CpuWeight,
        gate: Option<&CpuWeight>,
        rows: Range<usize>,
        input: Input,
        out: &mut [f32],
    ) -> Result<()> {
        let tokens = weight.packing.shape().tokens(&rows, input.len(), out.len())?;
        if out.is_empty() {
            return Ok(());
        }
        if let Some(gate) = gate.filter(|gate| gate.packing != weight.packing) {
            return self.multiply_apart(weight, gate, rows, input, out);
        }
        let plan = Plan::new(weight.packing, rows, tokens, self.cpu.threads());
        let inputs = plan.prepare(&self.cpu, input, &mut self.linear.inputs)?;
        let (out, target, lanes) = (SharedSlice::new(out), self.target, plan.packing.lanes());
        self.cpu.for_each_with(&mut self.linear.threads, plan.tasks(), |scratch, index| {
            let (task, first_token) = plan.task(index, inputs);
            let len = task.tokens.next_multiple_of(plan.tile.tokens) * task.width;
            let sums = aligned(&mut scratch.sums, len);
            plan.method.run(weight, &task, &mut scratch.stages, sums);
            if let Some(gate) = gate {
                let gates = aligned(&mut scratch.gates, len);
                plan.method.run(gate, &task, &mut scratch.stages, gates);
                apply_gate(target, gates, &mut sums[..task.tokens * task.width]);
            }
            let (rows, first_row) = (&plan.rows, task.panels.start * lanes);
            let kept = rows.start.max(first_row)..rows.end.min(task.panels.end * lanes);
            for (token, sums) in (first_token..).zip(sums.chunks(task.width).take(task.tokens)) {
                let at = token * rows.len() + kept.start - rows.start;
                // SAFETY: no other task has both this token and these rows.
                let out = unsafe { out.part(at..at + kept.len()) };
                if token + OUTPUTS_AHEAD < first_token + task.tokens {
                    let ahead = out.as_ptr().wrapping_add(OUTPUTS_AHEAD * rows.len());
                    let lines = (0..out.len()).step_by(LINE_WORDS);
                    lines.for_each(|at| prefetch(ahead.wrapping_add(at)));
                }
                out.copy_from_slice(&sums[kept.start - first_row..][..kept.len()]);
            }
        });
        Ok(())
    }

    /// Matrices of different types want different inputs, so each is a product of its own.
    fn multiply_apart(
        &mut self,
        weight: &CpuWeight,
        gate: &CpuWeight,
        rows: Range<usize>,
        input: Input,
        out: &mut [f32],
    ) -> Result<()> {
        let mut memory = std::mem::take(&mut self.linear.gates);
        let gates = self.cpu.scratch::<f32>(&mut memory, out.len())?;
        self.multiply(gate, None, rows.clone(), input, gates)?;
        self.multiply(weight, None, rows.clone(), input, out)?;
        let (target, len) = (self.target, super::TASK_TOKENS * rows.len());
        self.cpu
            .for_each_chunk(out, len, |index, up| apply_gate(target, &gates[index * len..], up));
        self.linear.gates = memory;
        Ok(())
    }
}
