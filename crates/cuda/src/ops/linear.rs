//! Weights, and the three ways to multiply by them.
//!
//! A step of decoding is one fused kernel of our own. With more tokens, cuBLAS multiplies bf16 by
//! bf16 on the tensor cores. It has no product of mixed types, so for any other pair the weights
//! are widened to f32, a band of rows at a time.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use headspan_ops::{Error, Matrix, Result};
use headspan_tensor::{Cpu, DType, Device, Slice, bf16};

use super::kernels::{BLOCK_ROWS, OnWeights, PACK, RUN, blocks, threads};
use super::{CudaOps, NULL};
use crate::{Cuda, CudaBuffer, CudaSlice};

/// The most tokens for our own product, which reads the weights once for each, mostly from L2.
const FEW_TOKENS: usize = 2;
/// The threads of its block: one pack each for a row of 1024, the shortest in a real model.
const PRODUCT_THREADS: usize = 128;
/// The weights that are widened at once, 16 MiB of them, which fits the L2 of a data-centre card.
const BAND: usize = 4 << 20;
/// The bytes that one host thread reads at once while loading.
const PIECE_BYTES: usize = 2 << 20;

/// A matrix on the GPU, row-major and in the checkpoint's own type.
#[derive(Debug)]
pub struct CudaWeight {
    pub(super) matrix: Matrix,
    pub(super) bytes: CudaBuffer<u8>,
    pub(super) kernels: OnWeights,
    rounds_input: bool,
}

impl CudaWeight {
    pub(super) fn load<E: From<Error> + Send>(
        (device, host): (&Cuda, &Cpu),
        matrix: Matrix,
        rounds_input: bool,
        read: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<Self, E> {
        matrix.validate()?;
        let kernels = OnWeights::new(device, matrix.dtype).map_err(Error::from)?;
        let mut bytes = device.zeros::<u8>(size_of_matrix(matrix)).map_err(Error::from)?;
        let row_bytes = size_of_matrix(Matrix { rows: 1, ..matrix });
        let piece_rows = (PIECE_BYTES / row_bytes).max(1);
        let round_rows = (piece_rows * host.threads()).min(matrix.rows).max(1);
        // Words, so that `read` may see them as its own type.
        let mut words =
            host.zeros::<u32>((round_rows * row_bytes).div_ceil(4)).map_err(Error::from)?;
        for first in (0..matrix.rows).step_by(round_rows) {
            let place = first * row_bytes..matrix.rows.min(first + round_rows) * row_bytes;
            let staged = &mut bytemuck::cast_slice_mut(&mut words)[..place.len()];
            let failure = Mutex::new(Ok(()));
            host.for_each_chunk(staged, piece_rows * row_bytes, |piece, staged| {
                if let Err(error) = read(first + piece * piece_rows, staged) {
                    *failure.lock().unwrap_or_else(PoisonError::into_inner) = Err(error);
                }
            });
            failure.into_inner().unwrap_or_else(PoisonError::into_inner)?;
            device.upload::<u8>(staged, &mut bytes[place]).map_err(Error::from)?;
        }
        Ok(Self { matrix, bytes, kernels, rounds_input })
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        (self.matrix, self.rounds_input) == (other.matrix, other.rounds_input)
    }

    fn rows(&self, rows: &Range<usize>) -> &CudaSlice<u8> {
        let row_bytes = self.matrix.columns * self.matrix.dtype.size();
        &self.bytes[rows.start * row_bytes..rows.end * row_bytes]
    }
}

pub(super) fn size_of_matrix(Matrix { rows, columns, dtype }: Matrix) -> usize {
    rows.saturating_mul(columns).saturating_mul(dtype.size())
}

impl CudaOps {
    /// The product with `rows` of `weight`, times the SiLU of that with `gate`, which is like it.
    pub(super) fn multiply(
        &mut self,
        weight: &CudaWeight,
        gate: Option<&CudaWeight>,
        rows: Range<usize>,
        input: &CudaSlice<f32>,
        out: &mut CudaSlice<f32>,
    ) -> Result<()> {
        let tokens = weight.matrix.tokens(&rows, input.len(), out.len())?;
        let is_in_packs =
            weight.matrix.columns.is_multiple_of(PACK) && input.address().is_multiple_of(16);
        if out.is_empty() {
            Ok(())
        } else if tokens <= FEW_TOKENS && is_in_packs {
            multiply_few(weight, gate, rows, input, out)
        } else {
            self.multiply_many(weight, gate, rows, input, out)
        }
    }

    fn multiply_many(
        &mut self,
        weight: &CudaWeight,
        gate: Option<&CudaWeight>,
        rows: Range<usize>,
        input: &CudaSlice<f32>,
        out: &mut CudaSlice<f32>,
    ) -> Result<()> {
        let Self { device, blas, rowwise, scratch, .. } = self;
        let (Matrix { columns, dtype, .. }, len, out_len) = (weight.matrix, input.len(), out.len());
        let gates = device.scratch::<f32>(&mut scratch.gates, gate.map_or(0, |_| out_len))?;
        let (gates_address, out_address) = (gates.address(), out.address());
        let products = [Some((weight, out)), gate.map(|gate| (gate, gates))].into_iter().flatten();
        let each_input = threads(len.div_ceil(RUN));

        if weight.rounds_input && dtype == DType::Bf16 {
            let narrow = device.scratch::<bf16>(&mut scratch.narrow, len)?;
            // SAFETY: both hold `len` elements.
            unsafe {
                rowwise
                    .narrow_to_bf16
                    .launch(each_input, &[&input.address(), &narrow.address(), &len])
            }?;
            for (weight, out) in products {
                blas.multiply(
                    (weight.rows(&rows), rows.len()),
                    (narrow, columns),
                    (out, rows.len()),
                )?;
            }
        } else {
            let mut input = input;
            if weight.rounds_input {
                let rounded = device.scratch::<f32>(&mut scratch.rounded, len)?;
                // SAFETY: both hold `len` elements.
                unsafe {
                    rowwise
                        .round_to_bf16
                        .launch(each_input, &[&input.address(), &rounded.address(), &len])
                }?;
                input = rounded;
            }
            let band_rows = if dtype == DType::F32 { rows.len() } else { (BAND / columns).max(1) };
            for (weight, out) in products {
                for first in rows.clone().step_by(band_rows) {
                    let band = first..rows.end.min(first + band_rows);
                    let out = (&mut out[first - rows.start..out_len], rows.len());
                    if dtype == DType::F32 {
                        blas.multiply((weight.rows(&band), band.len()), (input, columns), out)?;
                        continue;
                    }
                    let wide = device.scratch::<f32>(&mut scratch.band, band.len() * columns)?;
                    let (from, len) = (weight.rows(&band).address(), wide.len());
                    // SAFETY: both hold `len` elements.
                    unsafe {
                        weight
                            .kernels
                            .widen_weights
                            .launch(threads(len), &[&from, &wide.address(), &len])
                    }?;
                    blas.multiply((wide, band.len()), (input, columns), out)?;
                }
            }
        }
        if gate.is_some() {
            let each_output = threads(out_len.div_ceil(RUN));
            // SAFETY: both hold `out_len` elements.
            unsafe {
                rowwise.apply_gate.launch(each_output, &[&gates_address, &out_address, &out_len])
            }?;
        }
        Ok(())
    }
}

fn multiply_few(
    weight: &CudaWeight,
    gate: Option<&CudaWeight>,
    rows: Range<usize>,
    input: &CudaSlice<f32>,
    out: &mut CudaSlice<f32>,
) -> Result<()> {
    let (tokens, outputs) = (out.len() / rows.len(), gate.map_or(BLOCK_ROWS, |_| BLOCK_ROWS / 2));
    // SAFETY: the caller has checked the lengths, and that every row is whole, aligned packs.
    Ok(unsafe {
        weight.kernels.product.launch(
            blocks(tokens * rows.len().div_ceil(outputs), PRODUCT_THREADS),
            &[
                &weight.rows(&rows).address(),
                &gate.map_or(NULL, |gate| gate.rows(&rows).address()),
                &rows.len(),
                &(weight.matrix.columns / PACK),
                &input.address(),
                &(tokens as u32),
                &u32::from(weight.rounds_input),
                &out.address(),
            ],
        )
    }?)
}
