//! [`Ops`] on the CPU.

mod blocks;
mod experts;
mod linear;
mod panels;
mod rounded;
mod rowwise;
mod top_k;
mod weight;

use std::ops::Range;

use headspan_simd::panel::{Format, Kernel};
use headspan_simd::{Isa, IsaError, Target, dispatch};
use headspan_tensor::{Cpu, DType, Error as DeviceError, SharedSlice};

use blocks::BlockKernel;
use rounded::Input;
pub use weight::CpuWeight;
use weight::{Kernels, Packing, Rounding, Source};

use crate::{
    Activations, EncodedMatrix, Error, ExpertProduct, Matrix, Norm, Ops, Result, Rotation, Routes,
    WeightFormat,
};

/// The tokens in a task of a row-wise operation. A decode step has fewer, and so stays on one
/// thread, which is quicker than telling another.
const TASK_TOKENS: usize = 16;

/// The CPU's kernels, with their scratch memory.
#[derive(Debug)]
pub struct CpuOps {
    cpu: Cpu,
    target: Target,
    format: WeightFormat,
    activations: Activations,
    linear: linear::Scratch,
    experts: experts::Scratch,
    /// An input that came rounded to bf16.
    widened: Vec<f32>,
    best: Vec<(u32, f32)>,
}

impl CpuOps {
    /// Native weights, on the best instruction set and the threads of `cpu`.
    pub fn new(cpu: Cpu) -> Self {
        Self {
            cpu,
            target: Target::best(),
            format: WeightFormat::default(),
            activations: Activations::default(),
            linear: linear::Scratch::default(),
            experts: experts::Scratch::default(),
            widened: Vec::new(),
            best: Vec::new(),
        }
    }

    /// Replaces the instruction set. Fails if this CPU lacks it.
    pub fn with_isa(self, isa: Isa) -> Result<Self, IsaError> {
        Ok(Self { target: Target::new(isa)?, ..self })
    }

    /// Sets the format of the weights loaded from now on.
    pub fn with_weights(self, format: WeightFormat) -> Self {
        Self { format, ..self }
    }

    /// Sets what the weights loaded from now on round their input to.
    pub fn with_activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    fn packing(&self, matrix: Matrix) -> (Kernel, Packing) {
        let rounds = self.activations.resolve(self.target.isa()).rounds(matrix.dtype);
        let rounding = if rounds { Rounding::Bf16 } else { Rounding::None };
        let (format, rounding) = match (self.format, matrix.dtype) {
            (WeightFormat::Q8, _) => (Format::Q8, Rounding::Bytes),
            (WeightFormat::Native, DType::Bf16) if rounds => (Format::Bf16Dot, rounding),
            (WeightFormat::Native, DType::Bf16) => (Format::Bf16, rounding),
            (WeightFormat::Native, DType::F16) => (Format::F16, rounding),
            (WeightFormat::Native, _) => (Format::F32, rounding),
        };
        let (Matrix { rows, columns, .. }, kernel) = (matrix, Kernel::new(self.target, format));
        (kernel, Packing { rows, columns, kernels: Kernels::Panel(kernel), rounding })
    }

    /// `None` if the matrix is not in blocks.
    fn block_packing(&self, matrix: EncodedMatrix) -> Option<(BlockKernel, Packing)> {
        let EncodedMatrix { rows, columns, encoding } = matrix;
        let kernel = BlockKernel::new(self.target, encoding)?;
        let rounding = match self.activations {
            Activations::F32 => Rounding::None,
            Activations::Bf16 => Rounding::Bf16,
            Activations::Auto | Activations::Native | Activations::Q8 => Rounding::Bytes,
        };
        Some((kernel, Packing { rows, columns, kernels: Kernels::Blocks(kernel), rounding }))
    }
}

impl Ops for CpuOps {
    type Weight = CpuWeight;

    fn device(&self) -> &Cpu {
        &self.cpu
    }

    fn weight<E: From<Error> + Send>(
        &mut self,
        matrix: Matrix,
        read: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<CpuWeight, E> {
        matrix.validate()?;
        let (kernel, packing) = self.packing(matrix);
        let source = Source { row_bytes: matrix.columns * matrix.dtype.size(), read: &read };
        CpuWeight::load(&self.cpu, packing, source, &|packer, rows, panel| {
            packer.pack(kernel, matrix, rows, panel);
        })
    }

    fn weight_bytes(&self, matrix: Matrix) -> usize {
        self.packing(matrix).1.bytes()
    }

    fn encoded_weight<E: From<Error> + Send>(
        &mut self,
        matrix: EncodedMatrix,
        read: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<CpuWeight, E> {
        let source = Source { row_bytes: matrix.row_bytes()?, read: &read };
        let Some((kernel, packing)) = self.block_packing(matrix) else {
            return self.weight(matrix.as_floats(), read);
        };
        CpuWeight::load(&self.cpu, packing, source, &|_, rows, panel| kernel.pack(rows, panel))
    }

    fn encoded_weight_bytes(&self, matrix: EncodedMatrix) -> usize {
        match self.block_packing(matrix) {
            Some((_, packing)) => packing.bytes(),
            None => self.weight_bytes(matrix.as_floats()),
        }
    }

    fn embed(
        &mut self,
        table: &CpuWeight,
        first: usize,
        tokens: &[u32],
        out: &mut [f32],
    ) -> Result<()> {
        let Packing { rows, columns, .. } = table.packing;
        DeviceError::check_len("the embeddings", out.len(), tokens.len() * columns)?;
        self.cpu.for_each_chunk(out, TASK_TOKENS * columns, |task, out| {
            for (out, &token) in out.chunks_mut(columns).zip(&tokens[task * TASK_TOKENS..]) {
                match (token as usize).checked_sub(first) {
                    Some(row) if row < rows => table.read_row(row, out),
                    _ => out.fill(0.0),
                }
            }
        });
        Ok(())
    }

    fn linear(
        &mut self,
        weight: &CpuWeight,
        rows: Range<usize>,
        input: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        self.multiply(weight, None, rows, Input::Plain(input), out)
    }

    fn rounded_len(&self, weight: &CpuWeight, values: usize) -> Option<usize> {
        self.form(weight)?.words(values)
    }

    fn round_input(&mut self, weight: &CpuWeight, input: &[f32], out: &mut [f32]) -> Result<()> {
        self.round(weight, input, out)
    }

    fn linear_rounded(
        &mut self,
        weight: &CpuWeight,
        rows: Range<usize>,
        input: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        self.multiply_rounded(weight, rows, input, out)
    }

    fn swiglu(
        &mut self,
        gate: &CpuWeight,
        up: &CpuWeight,
        rows: Range<usize>,
        input: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        if gate.packing.shape() != up.packing.shape() {
            return Err(Error::Shape("the gate and up matrices differ in shape"));
        }
        self.multiply(up, Some(gate), rows, Input::Plain(input), out)
    }

    fn experts(
        &mut self,
        product: &ExpertProduct<CpuWeight>,
        routes: &Routes,
        input: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        self.multiply_experts(product, routes, input, out)
    }

    fn mix(&mut self, routes: &Routes, results: &[f32], out: &mut [f32]) -> Result<()> {
        let width = routes.mixed_width(results.len(), out.len())?.max(1);
        self.cpu.for_each_chunk(out, TASK_TOKENS * width, |task, out| {
            for (token, row) in (task * TASK_TOKENS..).zip(out.chunks_mut(width)) {
                routes.mix(token, results, row);
            }
        });
        Ok(())
    }

    fn scale(&mut self, values: &mut [f32], factor: f32) -> Result<()> {
        values.iter_mut().for_each(|value| *value *= factor);
        Ok(())
    }

    fn rms_norm(
        &mut self,
        residual: &mut [f32],
        update: Option<&[f32]>,
        norm: Norm<Cpu>,
        out: &mut [f32],
    ) -> Result<()> {
        let width = norm.weight.len().max(1);
        DeviceError::check_len(
            "the residual",
            residual.len(),
            residual.len() / width * norm.weight.len(),
        )?;
        DeviceError::check_len(
            "the update",
            update.map_or(residual.len(), <[f32]>::len),
            residual.len(),
        )?;
        DeviceError::check_len("the norm's output", out.len(), residual.len())?;
        let (out, target) = (SharedSlice::new(out), self.target);
        self.cpu.for_each_chunk(residual, TASK_TOKENS * width, |task, residual| {
            let place = task * TASK_TOKENS * width..task * TASK_TOKENS * width + residual.len();
            // SAFETY: this is the part of `out` that lies where this task's chunk does.
            let (out, update) =
                (unsafe { out.part(place.clone()) }, update.map(|update| &update[place]));
            dispatch!(target, |simd| rowwise::add_and_norm(simd, residual, update, &norm, out));
        });
        Ok(())
    }

    fn rope(&mut self, qkv: &mut [f32], rotation: Rotation<Cpu>) -> Result<()> {
        let Rotation { query_heads, kv_heads, dim, angles, .. } = rotation;
        if dim == 0 || !dim.is_multiple_of(2) {
            return Err(Error::Shape("rotary embedding needs heads of an even width"));
        }
        let heads = kv_heads.saturating_mul(2).saturating_add(query_heads);
        let (width, target) = (heads.saturating_mul(dim), self.target);
        DeviceError::check_len(
            "the heads to turn",
            qkv.len(),
            (angles.len() / dim).saturating_mul(width),
        )?;
        for norm in rotation.norms.iter().flatten() {
            DeviceError::check_len("a head's norm", norm.weight.len(), dim)?;
        }
        self.cpu.for_each_chunk(qkv, width.saturating_mul(TASK_TOKENS), |task, qkv| {
            for (token, angles) in
                qkv.chunks_mut(width).zip(angles[task * TASK_TOKENS * dim..].chunks(dim))
            {
                dispatch!(target, |simd| rowwise::rotate(simd, token, angles, &rotation));
            }
        });
        Ok(())
    }

    fn top_k(
        &mut self,
        logits: &[f32],
        width: usize,
        values: &mut [f32],
        columns: &mut [u32],
    ) -> Result<()> {
        let tokens = logits.len().checked_div(width).unwrap_or(0);
        let k = values.len().checked_div(tokens).unwrap_or(0).min(width);
        DeviceError::check_len("the logits", logits.len(), tokens * width)?;
        DeviceError::check_len("the top values", values.len(), tokens * k)?;
        DeviceError::check_len("the top columns", columns.len(), tokens * k)?;
        for token in (0..tokens).filter(|_| k > 0) {
            top_k::select(&logits[token * width..][..width], k, &mut self.best);
            for (index, &(column, value)) in (token * k..).zip(&self.best) {
                (values[index], columns[index]) = (value, column);
            }
        }
        Ok(())
    }
}
