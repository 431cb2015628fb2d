//! Weights packed in *panels*: as many rows as a vector has lanes, one row to a lane.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::cast_slice_mut;
use headspan_simd::panel::Kernel;
use headspan_simd::{MAX_LANES, Target};
use headspan_tensor::{Cpu, DType, Pages, SharedSlice};

use super::blocks::{BlockKernel, DECODED_COLUMNS, DECODING_WORDS};
use super::panels::{self, Packer};
use crate::{Error, Matrix};

/// About how many bytes a loading task reads at once: few calls, and still inside L2.
const READ_BYTES: usize = 256 << 10;

/// The kernels that a matrix is packed for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kernels {
    /// For a matrix that came as floating-point numbers.
    Panel(Kernel),
    /// For one that came in blocks.
    Blocks(BlockKernel),
}

/// What an input is rounded to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    None,
    Bf16,
    Bytes,
}

/// How a matrix is packed, and how its inputs must be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Packing {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) kernels: Kernels,
    pub(super) rounding: Rounding,
}

impl Packing {
    /// The matrix as its products see it.
    pub(super) fn shape(self) -> Matrix {
        Matrix { rows: self.rows, columns: self.columns, dtype: DType::F32 }
    }

    /// The instruction set whose vectors are as wide as a panel.
    pub(super) fn target(self) -> Target {
        match self.kernels {
            Kernels::Panel(kernel) => kernel.target(),
            Kernels::Blocks(kernel) => kernel.target(),
        }
    }

    pub(super) fn lanes(self) -> usize {
        self.target().lanes::<f32>()
    }

    /// The words that the first `columns` of a panel take.
    fn words(self, columns: usize) -> usize {
        match self.kernels {
            Kernels::Panel(kernel) => panels::row_words(kernel.format(), columns) * kernel.lanes(),
            Kernels::Blocks(kernel) => kernel.packed_words(columns),
        }
    }

    pub(super) fn bytes(self) -> usize {
        let panels = self.rows.div_ceil(self.lanes());
        panels.saturating_mul(self.words(self.columns)).saturating_mul(size_of::<u32>())
    }
}

/// A matrix packed for the instruction set that loaded it. Ranks in one process can share it.
#[derive(Debug)]
pub struct CpuWeight {
    pub(super) packing: Packing,
    panel_words: usize,
    /// The words of [`DECODED_COLUMNS`] of a panel.
    stage_words: usize,
    memory: Pages,
}

/// Where a matrix's rows come from.
pub(super) struct Source<'a, E> {
    pub(super) row_bytes: usize,
    pub(super) read: Read<'a, E>,
}

/// Takes a first row, and fills whole rows from there on.
type Read<'a, E> = &'a (dyn Fn(usize, &mut [u8]) -> Result<(), E> + Sync);

/// Packs up to a panel's worth of stored rows into a panel that is all zeros.
pub(super) type Pack<'a> = &'a (dyn Fn(&mut Packer, &[u8], &mut [u32]) + Sync);

/// What a loading thread works in.
#[derive(Default)]
struct Scratch {
    /// Rows as the checkpoint has them.
    stored: Vec<u32>,
    packer: Packer,
}

impl CpuWeight {
    /// Stops at the first read that fails.
    pub(super) fn load<E: From<Error> + Send>(
        cpu: &Cpu,
        packing: Packing,
        Source { row_bytes, read }: Source<E>,
        pack: Pack,
    ) -> Result<Self, E> {
        let (lanes, panel_words) = (packing.lanes(), packing.words(packing.columns));
        let mut memory = Pages::new(packing.bytes() / size_of::<u32>()).map_err(Error::from)?;
        let task_rows = (READ_BYTES / row_bytes).max(1).next_multiple_of(lanes);
        let (panels, failure) = (SharedSlice::new(&mut memory), Mutex::new(None));
        let failure = || failure.lock().unwrap_or_else(PoisonError::into_inner);
        let tasks = packing.rows.div_ceil(task_rows);
        cpu.for_each_with(&mut Vec::new(), tasks, |scratch: &mut Scratch, task| {
            if failure().is_some() {
                return;
            }
            let first = task * task_rows;
            let len = task_rows.min(packing.rows - first) * row_bytes;
            scratch.stored.resize(len.div_ceil(size_of::<u32>()), 0);
            let stored = &mut cast_slice_mut(&mut scratch.stored)[..len];
            if let Err(error) = read(first, stored) {
                failure().get_or_insert(error);
                return;
            }
            for (panel, rows) in (first / lanes..).zip(stored.chunks(lanes * row_bytes)) {
                // SAFETY: a task's rows are whole panels, which no other task has.
                let panel = unsafe { panels.part(panel * panel_words..(panel + 1) * panel_words) };
                pack(&mut scratch.packer, rows, panel);
            }
        });
        let error = failure().take();
        let stage_words = packing.words(DECODED_COLUMNS);
        error.map_or(Ok(Self { packing, panel_words, stage_words, memory }), Err)
    }

    /// Some whole panels.
    pub(super) fn panels(&self, panels: Range<usize>) -> &[u32] {
        &self.memory[panels.start * self.panel_words..panels.end * self.panel_words]
    }

    /// Some columns of one panel, which start and end at multiples of [`DECODED_COLUMNS`] or at
    /// the panel's end.
    pub(super) fn columns(&self, panel: usize, columns: Range<usize>) -> &[u32] {
        let at = |column: usize| {
            self.panel_words.min(column.div_ceil(DECODED_COLUMNS) * self.stage_words)
        };
        &self.panels(panel..panel + 1)[at(columns.start)..at(columns.end)]
    }

    /// Unpacks one row, which is how a tied embedding is looked up.
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        let lanes = self.packing.lanes();
        let (panel, lane) = (row / lanes, row % lanes);
        match self.packing.kernels {
            Kernels::Panel(kernel) => {
                panels::read_row(kernel, self.panels(panel..panel + 1), lane, out);
            }
            Kernels::Blocks(kernel) => {
                let mut scratch = [0; DECODING_WORDS];
                let mut decoded = [0.0; DECODED_COLUMNS * MAX_LANES];
                for (index, out) in out.chunks_mut(DECODED_COLUMNS).enumerate() {
                    let first = index * DECODED_COLUMNS;
                    let blocks = self.columns(panel, first..first + out.len());
                    kernel.decode(blocks, &mut scratch, &mut decoded[..out.len() * lanes]);
                    for (out, column) in out.iter_mut().zip(decoded.chunks(lanes)) {
                        *out = column[lane];
                    }
                }
            }
        }
        // Adding zero turns −0 into 0, as summing the shares of a table would.
        out.iter_mut().for_each(|value| *value += 0.0);
    }
}
