//! [`Ops`] on a GPU.

mod blas;
mod kernels;
mod linear;

use std::ops::Range;

use cudarc::driver::sys::CUdeviceptr;
use headspan_ops::{Activations, Error, Matrix, Norm, Ops, Result, Rotation};
use headspan_tensor::{Cpu, DType, Device, Error as DeviceError, Slice, bf16};

use self::blas::Blas;
pub use self::blas::cublas_version;
use self::kernels::{RUN, Rowwise, THREADS, TILE, TopK, WARP, blocks, threads};
pub use self::linear::CudaWeight;
use crate::{Cuda, CudaBuffer, CudaSlice};

const NULL: CUdeviceptr = 0;
/// The most threads in a block, on every card.
const LARGEST_BLOCK: usize = 1024;

/// A transformer's operations on a GPU, with their scratch memory: cuBLAS for the products of more
/// than a few tokens, and fused kernels for the rest.
#[derive(Debug)]
pub struct CudaOps {
    device: Cuda,
    host: Cpu,
    activations: Activations,
    blas: Blas,
    rowwise: Rowwise,
    top_k: TopK,
    scratch: Scratch,
}

#[derive(Debug)]
struct Scratch {
    /// A product's input in bf16.
    narrow: CudaBuffer<bf16>,
    /// The same values in f32.
    rounded: CudaBuffer<f32>,
    /// Some rows of a weight in f32.
    band: CudaBuffer<f32>,
    gates: CudaBuffer<f32>,
    /// The best logits of each tile.
    best: CudaBuffer<u64>,
}

impl CudaOps {
    /// Loads cuBLAS and the kernels. Either may be missing, which the error says.
    pub fn new(device: Cuda) -> Result<Self> {
        Ok(Self {
            host: Cpu::single_threaded(),
            activations: Activations::default(),
            blas: Blas::new(&device)?,
            rowwise: Rowwise::new(&device)?,
            top_k: TopK::new(&device)?,
            scratch: Scratch {
                narrow: device.zeros(0)?,
                rounded: device.zeros(0)?,
                band: device.zeros(0)?,
                gates: device.zeros(0)?,
                best: device.zeros(0)?,
            },
            device,
        })
    }

    /// Sets what the weights loaded from now on round their input to. `Auto` means `Native`.
    pub fn with_activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// Reads weights on the threads of `host`, instead of on the caller's alone.
    pub fn with_host(self, host: Cpu) -> Self {
        Self { host, ..self }
    }
}

impl Ops<Cuda> for CudaOps {
    type Weight = CudaWeight;

    fn device(&self) -> &Cuda {
        &self.device
    }

    fn weight<E: From<Error> + Send>(
        &mut self,
        matrix: Matrix,
        read: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<CudaWeight, E> {
        let rounds_input = match self.activations {
            Activations::F32 => false,
            Activations::Bf16 => true,
            _ => matrix.dtype == DType::Bf16,
        };
        CudaWeight::load((&self.device, &self.host), matrix, rounds_input, read)
    }

    fn weight_bytes(&self, matrix: Matrix) -> usize {
        linear::size_of_matrix(matrix)
    }

    fn embed(
        &mut self,
        table: &CudaWeight,
        first: usize,
        tokens: &CudaSlice<u32>,
        out: &mut CudaSlice<f32>,
    ) -> Result<()> {
        let Matrix { rows, columns, .. } = table.matrix;
        DeviceError::check_len("the embeddings", out.len(), tokens.len().saturating_mul(columns))?;
        // SAFETY: there is a row of `out` for each token, and the kernel checks each against `rows`.
        Ok(unsafe {
            table.kernels.embed.launch(
                blocks(tokens.len(), THREADS),
                &[
                    &table.bytes.address(),
                    &first,
                    &rows,
                    &columns,
                    &tokens.address(),
                    &out.address(),
                ],
            )
        }?)
    }

    fn linear(
        &mut self,
        weight: &CudaWeight,
        rows: Range<usize>,
        input: &CudaSlice<f32>,
        out: &mut CudaSlice<f32>,
    ) -> Result<()> {
        self.multiply(weight, None, rows, input, out)
    }

    fn swiglu(
        &mut self,
        gate: &CudaWeight,
        up: &CudaWeight,
        rows: Range<usize>,
        input: &CudaSlice<f32>,
        out: &mut CudaSlice<f32>,
    ) -> Result<()> {
        if !gate.is_like(up) {
            return Err(Error::Shape("the gate and up matrices differ in shape or type"));
        }
        self.multiply(up, Some(gate), rows, input, out)
    }

    fn rms_norm(
        &mut self,
        residual: &mut CudaSlice<f32>,
        update: Option<&CudaSlice<f32>>,
        norm: Norm<Cuda>,
        out: &mut CudaSlice<f32>,
    ) -> Result<()> {
        let (len, width) = (residual.len(), norm.weight.len());
        let tokens = len.checked_div(width).unwrap_or(0);
        DeviceError::check_len("the residual", len, tokens * width)?;
        DeviceError::check_len("the update", update.map_or(len, Slice::len), len)?;
        DeviceError::check_len("the norm's output", out.len(), len)?;
        let block = width.div_ceil(RUN).next_multiple_of(WARP).min(LARGEST_BLOCK);
        // SAFETY: each buffer has a row for each block.
        Ok(unsafe {
            self.rowwise.rms_norm.launch(
                blocks(tokens, block),
                &[
                    &residual.address(),
                    &update.map_or(NULL, CudaSlice::address),
                    &norm.weight.address(),
                    &norm.epsilon,
                    &width,
                    &out.address(),
                ],
            )
        }?)
    }

    fn rope(&mut self, qkv: &mut CudaSlice<f32>, rotation: Rotation<Cuda>) -> Result<()> {
        let Rotation { query_heads, kv_heads, dim, angles, norms } = rotation;
        if dim == 0 || !dim.is_multiple_of(2) {
            return Err(Error::Shape("rotary embedding needs heads of an even width"));
        }
        let (tokens, heads) =
            (angles.len() / dim, kv_heads.saturating_mul(2).saturating_add(query_heads));
        DeviceError::check_len("the heads to turn", qkv.len(), heads.saturating_mul(tokens * dim))?;
        let mut gains = [(NULL, 0.0); 2];
        for (gain, norm) in gains.iter_mut().zip(norms.iter().flatten()) {
            DeviceError::check_len("a head's norm", norm.weight.len(), dim)?;
            *gain = (norm.weight.address(), norm.epsilon);
        }
        let [query, key] = gains;
        // SAFETY: the lengths are checked, and spare warps return at once.
        Ok(unsafe {
            self.rowwise.rope.launch(
                threads((tokens * query_heads + tokens * kv_heads) * WARP),
                &[
                    &qkv.address(),
                    &angles.address(),
                    &tokens,
                    &query_heads,
                    &kv_heads,
                    &dim,
                    &query.0,
                    &query.1,
                    &key.0,
                    &key.1,
                ],
            )
        }?)
    }

    fn top_k(
        &mut self,
        logits: &CudaSlice<f32>,
        width: usize,
        values: &mut CudaSlice<f32>,
        columns: &mut CudaSlice<u32>,
    ) -> Result<()> {
        let tokens = logits.len().checked_div(width).unwrap_or(0);
        let k = values.len().checked_div(tokens).unwrap_or(0).min(width);
        DeviceError::check_len("the logits", logits.len(), tokens * width)?;
        DeviceError::check_len("the top values", values.len(), tokens * k)?;
        DeviceError::check_len("the top columns", columns.len(), tokens * k)?;
        if k == 0 {
            return Ok(());
        }
        let (tiles, kept) = (width.div_ceil(TILE), k.min(TILE));
        let best = self.device.scratch::<u64>(&mut self.scratch.best, tokens * tiles * kept)?;
        let (candidates, best, logits) = (best.len(), best.address(), logits.address());
        let (values, columns) = (values.address(), columns.address());
        // SAFETY: the lengths are checked, and `k` is at most `width`.
        unsafe {
            let each_tile = blocks(tokens * tiles, TILE / 2);
            self.top_k.sort_tiles.launch(each_tile, &[&logits, &width, &tiles, &kept, &best])?;
            self.top_k.place_best.launch(
                threads(candidates),
                &[&best, &tokens, &tiles, &kept, &logits, &width, &k, &values, &columns],
            )?;
        }
        Ok(())
    }
}
