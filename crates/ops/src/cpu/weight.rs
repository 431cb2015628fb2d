//! Weights packed in the panels of `headspan_simd::panel`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use headspan_simd::panel::{Format, Kernel, Q8_BLOCK};
use headspan_simd::{Target, dispatch, transpose};
use headspan_tensor::{Cpu, DType, Pages, SharedSlice, bf16, f16, quantise};

use crate::{Matrix, Result};

/// About how many bytes a loading task reads at once: few calls, and still inside L2.
const READ_BYTES: usize = 256 << 10;

/// How a matrix is packed, and how its inputs must be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Packing {
    pub(super) matrix: Matrix,
    pub(super) kernel: Kernel,
    /// Whether a floating-point input is rounded to bf16.
    pub(super) rounds_input: bool,
}

impl Packing {
    pub(super) fn steps(self) -> usize {
        self.matrix.columns.div_ceil(self.kernel.format().step_depth())
    }

    /// The words that one row takes in its panel.
    fn row_words(self) -> usize {
        self.steps() * self.kernel.format().step_vectors()
    }

    pub(super) fn panel_words(self) -> usize {
        self.row_words() * self.kernel.lanes()
    }

    pub(super) fn bytes(self) -> usize {
        let panels = self.matrix.rows.div_ceil(self.kernel.lanes());
        panels.saturating_mul(self.panel_words()).saturating_mul(size_of::<u32>())
    }
}

/// A matrix packed for the instruction set that loaded it. Ranks in one process can share it.
#[derive(Debug)]
pub struct CpuWeight {
    pub(super) packing: Packing,
    memory: Pages,
}

/// What a loading thread works in.
#[derive(Default)]
struct Scratch {
    /// Rows as the checkpoint has them.
    stored: Vec<u32>,
    /// One row as f32.
    wide: Vec<f32>,
    /// A panel's rows as words, each padded to whole vectors; then their transpose.
    rows: Vec<u32>,
    columns: Vec<u32>,
}

impl CpuWeight {
    /// Stops early, with the weight unfinished, once `read` has returned false.
    pub(super) fn load(
        cpu: &Cpu,
        target: Target,
        packing: Packing,
        read: &(dyn Fn(usize, &mut [u8]) -> bool + Sync),
    ) -> Result<Self> {
        let lanes = packing.kernel.lanes();
        let mut memory = Pages::new(packing.bytes() / size_of::<u32>())?;
        let Matrix { rows, columns, dtype } = packing.matrix;
        let row_bytes = columns * dtype.size();
        let task_rows = (READ_BYTES / row_bytes).max(1).next_multiple_of(lanes);
        let panels = SharedSlice::new(&mut memory);
        let failed = AtomicBool::new(false);
        cpu.for_each_with(
            &mut Vec::new(),
            rows.div_ceil(task_rows),
            |scratch: &mut Scratch, task| {
                let (first, words) = (task * task_rows, packing.panel_words());
                let len = task_rows.min(rows - first) * row_bytes;
                let mut stored = std::mem::take(&mut scratch.stored);
                stored.resize(len.div_ceil(size_of::<u32>()), 0);
                let stored_rows = &mut cast_slice_mut(&mut stored)[..len];
                if failed.load(Relaxed) || !read(first, stored_rows) {
                    return failed.store(true, Relaxed);
                }
                for (panel, rows) in (first / lanes..).zip(stored_rows.chunks(lanes * row_bytes)) {
                    // SAFETY: a task's rows are whole panels, which no other task has.
                    scratch.pack(target, packing, rows, unsafe {
                        panels.part(panel * words..(panel + 1) * words)
                    });
                }
                scratch.stored = stored;
            },
        );
        Ok(Self { packing, memory })
    }

    /// Some whole panels.
    pub(super) fn panels(&self, panels: std::ops::Range<usize>) -> &[u32] {
        let words = self.packing.panel_words();
        &self.memory[panels.start * words..panels.end * words]
    }

    /// Unpacks one row, which is how a tied embedding is looked up.
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        let (kernel, lanes) = (self.packing.kernel, self.packing.kernel.lanes());
        let (panel, lane) = (self.panels(row / lanes..row / lanes + 1), row % lanes);
        let word = |index: usize| panel[index * lanes + lane];
        let half = |word: u32, which: usize| cast::<_, [bf16; 2]>(word)[which % 2].to_f32();
        for (column, out) in out.iter_mut().enumerate() {
            // Adding zero turns −0 into 0, as summing the shares of a table would.
            *out = 0.0
                + match kernel.format() {
                    Format::F32 => f32::from_bits(word(column)),
                    Format::F16 => cast_slice::<_, f16>(panel)[column * lanes + lane].to_f32(),
                    Format::Bf16 | Format::Bf16Dot => half(word(column / 2), column),
                    Format::Q8 => {
                        let depth = Format::Q8.step_depth();
                        let step = column / depth * Format::Q8.step_vectors();
                        let byte =
                            cast::<_, [u8; 4]>(word(step + 1 + column % depth / 4))[column % 4];
                        f32::from((byte ^ kernel.byte_bias()) as i8)
                            * half(word(step), column / Q8_BLOCK)
                    }
                };
        }
    }
}

impl Scratch {
    /// Packs up to a panel's worth of stored rows into a panel that is all zeros.
    fn pack(&mut self, target: Target, packing: Packing, stored: &[u8], panel: &mut [u32]) {
        let (Matrix { columns, dtype, .. }, kernel) = (packing.matrix, packing.kernel);
        let (lanes, stored) = (kernel.lanes(), stored.chunks(columns * dtype.size()));
        if kernel.format() == Format::F16 {
            let panel = cast_slice_mut::<_, u16>(panel);
            for (lane, row) in stored.enumerate() {
                let places = panel[lane..].iter_mut().step_by(lanes);
                places.zip(cast_slice(row)).for_each(|(to, &from)| *to = from);
            }
            return;
        }

        // In every other format a lane holds whole words of its row, so a panel is a transpose.
        let stride = packing.row_words().next_multiple_of(lanes);
        self.rows.clear();
        self.rows.resize(lanes * stride, 0);
        for (row, words) in stored.zip(self.rows.chunks_mut(stride)) {
            if kernel.format() == Format::Q8 {
                self.wide.resize(packing.steps() * Format::Q8.step_depth(), 0.0);
                dispatch!(target, |_simd| quantise_row(
                    dtype,
                    row,
                    &mut self.wide,
                    kernel.byte_bias(),
                    words
                ));
            } else {
                cast_slice_mut(words)[..row.len()].copy_from_slice(row);
            }
        }
        self.columns.resize(self.rows.len(), 0);
        transpose::<f32>(
            kernel.target(),
            cast_slice(&self.rows),
            stride,
            cast_slice_mut(&mut self.columns),
        );
        panel.copy_from_slice(&self.columns[..panel.len()]);
    }
}

/// `wide` is a whole number of steps long, and zero past the row.
#[inline(always)]
fn quantise_row(dtype: DType, row: &[u8], wide: &mut [f32], bias: u8, words: &mut [u32]) {
    let values = &mut wide[..row.len() / dtype.size()];
    match dtype {
        DType::Bf16 => {
            for (to, &bits) in values.iter_mut().zip(cast_slice::<_, u16>(row)) {
                *to = f32::from_bits(u32::from(bits) << 16);
            }
        }
        DType::F16 => cast_slice::<_, f16>(row).convert_to_f32_slice(values),
        _ => values.copy_from_slice(cast_slice(row)),
    }
    let (blocks, _) = wide.as_chunks::<Q8_BLOCK>();
    for (pair, step) in
        blocks.chunks_exact(2).zip(words.chunks_exact_mut(Format::Q8.step_vectors()))
    {
        let (mut scales, mut bytes) = ([0_u16; 2], [[0_i8; Q8_BLOCK]; 2]);
        for ((block, scale), bytes) in pair.iter().zip(&mut scales).zip(&mut bytes) {
            // Rounded up to a bf16, so that the largest value still fits in a byte.
            *scale = quantise::scale(block).to_bits().div_ceil(1 << 16).min(0x7fff) as u16;
            quantise::round(block, f32::from_bits(u32::from(*scale) << 16), bytes);
        }
        step[0] = cast(scales);
        for (word, quad) in step[1..].iter_mut().zip(cast::<_, [u32; Q8_BLOCK / 2]>(bytes)) {
            *word = quad ^ cast::<_, u32>([bias; 4]);
        }
    }
}
