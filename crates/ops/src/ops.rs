use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;

use headspan_tensor::{Block, Cpu, DType, Device, Error as DeviceError, Slice};

use crate::{EncodedMatrix, Error, ExpertProduct, Result, Routes};

/// A row-major weight matrix as a checkpoint stores it: one row per output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Matrix {
    /// Outputs. A rank with no share has none.
    pub rows: usize,
    /// Inputs.
    pub columns: usize,
    /// f32, f16 or bf16.
    pub dtype: DType,
}

impl Matrix {
    /// Fails unless it is a matrix that [`Ops::weight`] takes.
    pub fn validate(self) -> Result<()> {
        match self.dtype {
            _ if self.columns == 0 => Err(Error::Shape("a weight needs at least one column")),
            _ if self.rows.max(self.columns) > i32::MAX as usize => {
                Err(Error::Shape("a side of a weight must be under 2³¹"))
            }
            DType::F32 | DType::F16 | DType::Bf16 => Ok(()),
            dtype => Err(Error::WeightType(dtype)),
        }
    }

    /// The tokens in a product with `rows` of this matrix. Fails if the lengths disagree.
    pub fn tokens(self, rows: &Range<usize>, input: usize, out: usize) -> Result<usize> {
        if rows.start > rows.end || rows.end > self.rows {
            return Err(Error::Rows { wanted: rows.clone(), rows: self.rows });
        }
        let tokens = input / self.columns.max(1);
        DeviceError::check_len("a linear layer's input", input, tokens * self.columns)?;
        DeviceError::check_len("a linear layer's output", out, tokens.saturating_mul(rows.len()))?;
        Ok(tokens)
    }
}

/// An RMS norm: `x / √(mean(x²) + epsilon) · weight`, over runs as long as `weight`.
pub struct Norm<'a, D: Device> {
    /// The gain of each element.
    pub weight: &'a D::Slice<f32>,
    /// Keeps the divisor from zero.
    pub epsilon: f32,
}

/// A rotary embedding of tokens laid out as `[query heads | key heads | value heads]`.
pub struct Rotation<'a, D: Device> {
    /// Query heads.
    pub query_heads: usize,
    /// Key heads, and so value heads.
    pub kv_heads: usize,
    /// The width of a head. Element `i` turns with element `i + dim / 2`.
    pub dim: usize,
    /// For each token, `dim / 2` cosines and then as many sines.
    pub angles: &'a D::Slice<f32>,
    /// The norms of each query head and of each key head, applied first.
    pub norms: Option<[Norm<'a, D>; 2]>,
}

impl<D: Device> fmt::Debug for Norm<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Norm({} wide, epsilon {})", self.weight.len(), self.epsilon)
    }
}

impl<D: Device> fmt::Debug for Rotation<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { query_heads, kv_heads, dim, norms, .. } = self;
        write!(f, "Rotation({query_heads} + {kv_heads} heads of {dim}, {norms:?})")
    }
}

/// The order of [`Ops::top_k`] on columns with their values: largest first, NaN before all, and
/// the lower column among equals. Candidates from several ranks merge by it.
#[inline]
pub fn top_k_order((a_column, a): &(u32, f32), (b_column, b): &(u32, f32)) -> Ordering {
    b.partial_cmp(a).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan())).then(a_column.cmp(b_column))
}

/// The operations of a transformer layer, on dense `[tokens, width]` f32 activations.
///
/// Every call that loads no weight only queues work on the device. Any may be given no
/// tokens or no rows.
pub trait Ops<D: Device = Cpu> {
    /// A matrix, in whatever form the kernels want it.
    type Weight;

    /// The device that it runs on.
    fn device(&self) -> &D;

    /// Loads a matrix piece by piece, so that no second copy of it ever exists. `read` takes a
    /// first row and fills whole rows from there on; it may be called from several threads.
    fn weight<E: From<Error> + Send>(
        &mut self,
        matrix: Matrix,
        read: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<Self::Weight, E>;

    /// The bytes that [`weight`](Self::weight) would hold for this matrix.
    fn weight_bytes(&self, matrix: Matrix) -> usize;

    /// Like [`weight`](Self::weight), for a matrix in any encoding: `read` fills whole stored rows.
    ///
    /// By default, blocks are decoded to bf16 on the way in.
    fn encoded_weight<E: From<Error> + Send>(
        &mut self,
        matrix: EncodedMatrix,
        read: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<Self::Weight, E> {
        let row_bytes = matrix.row_bytes()?;
        if !matrix.encoding.is_quantised() {
            return self.weight(matrix.as_floats(), read);
        }
        self.weight(matrix.as_floats(), |first, out| {
            let rows = out.len() / (matrix.columns * DType::Bf16.size());
            let mut stored = vec![0; rows * row_bytes];
            read(first, &mut stored)?;
            Ok(matrix.decode_to_bf16(&stored, out)?)
        })
    }

    /// The bytes that [`encoded_weight`](Self::encoded_weight) would hold for this matrix.
    fn encoded_weight_bytes(&self, matrix: EncodedMatrix) -> usize {
        self.weight_bytes(matrix.as_floats())
    }

    /// Looks each token up in `table`, whose row 0 is token `first`. A token that it does not hold
    /// gives zeros, so the shares of a table sum to the whole.
    fn embed(
        &mut self,
        table: &Self::Weight,
        first: usize,
        tokens: &D::Slice<u32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()>;

    /// Multiplies each token by `rows` of `weight`.
    fn linear(
        &mut self,
        weight: &Self::Weight,
        rows: Range<usize>,
        input: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()>;

    /// The words that so many neighbouring `values` of an input take once they are
    /// [rounded](Self::round_input) for `weight`, or `None` if they have no shorter form.
    ///
    /// By default none has.
    fn rounded_len(&self, _weight: &Self::Weight, _values: usize) -> Option<usize> {
        None
    }

    /// Rounds parts of an input as a product with `weight` would, so that they are cheaper to send.
    /// `out` gets words that mean nothing as numbers. The parts' words, put together, are the whole's.
    fn round_input(
        &mut self,
        _weight: &Self::Weight,
        input: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        Ok(self.device().copy::<f32>(input, out, Block::run(input.len()))?)
    }

    /// [`linear`](Self::linear) on a [rounded](Self::round_input) input, with the same bits.
    fn linear_rounded(
        &mut self,
        weight: &Self::Weight,
        rows: Range<usize>,
        input: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        self.linear(weight, rows, input, out)
    }

    /// `silu(gate · input) × (up · input)`, for `rows` of two matrices of one shape.
    /// [`CpuOps`](crate::CpuOps) takes any two types.
    fn swiglu(
        &mut self,
        gate: &Self::Weight,
        up: &Self::Weight,
        rows: Range<usize>,
        input: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()>;

    /// Multiplies each visit of `routes` by its expert. `input` and `out` have a row for each visit.
    ///
    /// By default each expert is a product of its own.
    fn experts(
        &mut self,
        product: &ExpertProduct<Self::Weight>,
        routes: &Routes,
        input: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        let (columns, width) =
            (product.columns(routes, input.len(), out.len())?, product.rows.len());
        routes.groups().try_for_each(|(expert, Range { start, end })| {
            let (input, out) =
                (&input[start * columns..end * columns], &mut out[start * width..end * width]);
            product.run::<D, _>(self, expert, 0..width, input, out)
        })
    }

    /// Gives each token the weighted sum of its visits' `results`, in the order of the experts.
    ///
    /// By default the host does that, so a step with this call cannot be replayed.
    fn mix(
        &mut self,
        routes: &Routes,
        results: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        let width = routes.mixed_width(results.len(), out.len())?.max(1);
        let (results, mut mixed) = (self.device().to_vec::<f32>(results)?, vec![0.0; out.len()]);
        for (token, row) in mixed.chunks_mut(width).enumerate() {
            routes.mix(token, &results, row);
        }
        Ok(self.device().upload::<f32>(&mixed, out)?)
    }

    /// Multiplies `values` by `factor`.
    ///
    /// By default the host does that, so a step with this call cannot be replayed.
    fn scale(&mut self, values: &mut D::Slice<f32>, factor: f32) -> Result<()> {
        let mut scaled = self.device().to_vec::<f32>(values)?;
        scaled.iter_mut().for_each(|value| *value *= factor);
        Ok(self.device().upload::<f32>(&scaled, values)?)
    }

    /// Adds `update` to `residual`, and writes the norm of the sum to `out`.
    fn rms_norm(
        &mut self,
        residual: &mut D::Slice<f32>,
        update: Option<&D::Slice<f32>>,
        norm: Norm<D>,
        out: &mut D::Slice<f32>,
    ) -> Result<()>;

    /// Norms and turns the query and key heads of `qkv`, in place.
    fn rope(&mut self, qkv: &mut D::Slice<f32>, rotation: Rotation<D>) -> Result<()>;

    /// Writes the `k` largest of each row of `logits`, `[tokens, width]`, and their columns, both
    /// `[tokens, k]`, in [`top_k_order`]. `k` is at most `width`.
    fn top_k(
        &mut self,
        logits: &D::Slice<f32>,
        width: usize,
        values: &mut D::Slice<f32>,
        columns: &mut D::Slice<u32>,
    ) -> Result<()>;
}
