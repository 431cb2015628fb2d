//! Packing floating-point rows in the panels of `headspan_simd::panel`, and reading them back.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use headspan_simd::panel::{Format, Kernel, Q8_BLOCK};
use headspan_simd::{dispatch, transpose};
use headspan_tensor::{DType, bf16, f16, quantise};

use crate::Matrix;

/// The words that so many columns of one row take in its panel.
pub(super) fn row_words(format: Format, columns: usize) -> usize {
    columns.div_ceil(format.step_depth()) * format.step_vectors()
}

/// Unpacks the row in one lane of a panel.
pub(super) fn read_row(kernel: Kernel, panel: &[u32], lane: usize, out: &mut [f32]) {
    let lanes = kernel.lanes();
    let word = |index: usize| panel[index * lanes + lane];
    let half = |word: u32, which: usize| cast::<_, [bf16; 2]>(word)[which % 2].to_f32();
    for (column, out) in out.iter_mut().enumerate() {
        *out = match kernel.format() {
            Format::F32 => f32::from_bits(word(column)),
            Format::F16 => cast_slice::<_, f16>(panel)[column * lanes + lane].to_f32(),
            Format::Bf16 | Format::Bf16Rounded | Format::Bf16Dot => half(word(column / 2), column),
            Format::Q8 => {
                let depth = Format::Q8.step_depth();
                let step = column / depth * Format::Q8.step_vectors();
                let byte = cast::<_, [u8; 4]>(word(step + 1 + column % depth / 4))[column % 4];
                f32::from((byte ^ kernel.byte_bias()) as i8) * half(word(step), column / Q8_BLOCK)
            }
        };
    }
}

/// What a loading thread packs in.
#[derive(Default)]
pub(super) struct Packer {
    /// One row as f32.
    wide: Vec<f32>,
    /// A panel's rows as words, each padded to whole vectors; then their transpose.
    rows: Vec<u32>,
    columns: Vec<u32>,
}

impl Packer {
    /// Packs up to a panel's worth of stored rows into a panel that is all zeros.
    pub(super) fn pack(
        &mut self,
        kernel: Kernel,
        matrix: Matrix,
        stored: &[u8],
        panel: &mut [u32],
    ) {
        let Matrix { columns, dtype, .. } = matrix;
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
        let stride = row_words(kernel.format(), columns).next_multiple_of(lanes);
        self.rows.clear();
        self.rows.resize(lanes * stride, 0);
        for (row, words) in stored.zip(self.rows.chunks_mut(stride)) {
            if kernel.format() == Format::Q8 {
                self.wide.resize(columns.next_multiple_of(Format::Q8.step_depth()), 0.0);
                dispatch!(kernel.target(), |_simd| quantise_row(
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
