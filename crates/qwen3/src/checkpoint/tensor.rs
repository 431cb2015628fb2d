//! Reading one tensor by rows.

use headspan_gguf::Encoding;
use headspan_tensor::DType;

use super::stored::{Files, Stored};
use super::{CheckpointError, random};

/// Tensors are compared in pieces of about this many bytes, which stay in cache.
const COMPARED_BYTES: usize = 1 << 18;

/// One tensor of a [`Checkpoint`](super::Checkpoint). Threads may read from it at once.
#[derive(Debug)]
pub struct Tensor<'a> {
    name: String,
    encoding: Encoding,
    rows: usize,
    columns: usize,
    source: Source<'a>,
}

#[derive(Debug)]
pub(super) enum Source<'a> {
    File(&'a Files, &'a Stored),
    Random(random::Rows<'a>),
}

impl<'a> Tensor<'a> {
    pub(super) fn new(name: &str, shape: &[usize], encoding: Encoding, source: Source<'a>) -> Self {
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().copied().fold(1, usize::saturating_mul);
        Self { name: name.into(), encoding, rows, columns, source }
    }

    /// How it is stored.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// The type that [`read_rows`](Self::read_rows) gives: bf16, f16 or f32. Blocks give f32.
    pub fn dtype(&self) -> DType {
        let halves = [(Encoding::BF16, DType::Bf16), (Encoding::F16, DType::F16)];
        let same = halves.into_iter().find(|&(encoding, _)| encoding == self.encoding);
        same.map_or(DType::F32, |(_, dtype)| dtype)
    }

    /// Fills `out` with whole little-endian rows, from `first_row` on. A vector is one row.
    pub fn read_rows(&self, first_row: usize, out: &mut [u8]) -> Result<(), CheckpointError> {
        if !self.encoding.is_quantised() {
            return self.read_encoded_rows(first_row, out);
        }
        let rows = self.count_rows(first_row, out.len(), self.columns * size_of::<f32>())?;
        out.copy_from_slice(bytemuck::cast_slice(&self.values(first_row, rows)?));
        Ok(())
    }

    /// Like [`read_rows`](Self::read_rows), but leaves the rows in their [`encoding`](Self::encoding).
    pub fn read_encoded_rows(
        &self,
        first_row: usize,
        out: &mut [u8],
    ) -> Result<(), CheckpointError> {
        let row_bytes = self.row_bytes();
        if self.count_rows(first_row, out.len(), row_bytes)? == 0 {
            return Ok(());
        }
        match &self.source {
            Source::File(files, stored) => files.read(stored, first_row, row_bytes, out),
            Source::Random(rows) => {
                for (out, row) in out.chunks_mut(row_bytes).zip(first_row..) {
                    rows.fill(row, out);
                }
                Ok(())
            }
        }
    }

    /// Some rows, decoded.
    pub(crate) fn values(
        &self,
        first_row: usize,
        rows: usize,
    ) -> Result<Vec<f32>, CheckpointError> {
        let mut values = vec![0.0; rows * self.columns];
        let decoded = self.encoding.decode(&self.bytes(first_row, rows)?, &mut values);
        decoded.expect("a stored row is whole blocks");
        Ok(values)
    }

    /// Some rows, as they are stored.
    pub(super) fn bytes(&self, first_row: usize, rows: usize) -> Result<Vec<u8>, CheckpointError> {
        let mut bytes = vec![0; rows * self.row_bytes()];
        self.read_encoded_rows(first_row, &mut bytes).map(|()| bytes)
    }

    /// Whether `other`, of the same shape, has the same values.
    pub(super) fn equals(&self, other: &Self) -> Result<bool, CheckpointError> {
        let step = COMPARED_BYTES.div_ceil(self.row_bytes());
        for first in (0..self.rows).step_by(step) {
            let rows = step.min(self.rows - first);
            let same = match self.encoding == other.encoding {
                true => self.bytes(first, rows)? == other.bytes(first, rows)?,
                false => self.values(first, rows)? == other.values(first, rows)?,
            };
            if !same {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.encoding.row_bytes(self.columns).unwrap_or(usize::MAX)
    }

    /// Fails unless a read of `bytes` is of whole rows inside the tensor.
    fn count_rows(
        &self,
        first_row: usize,
        bytes: usize,
        row_bytes: usize,
    ) -> Result<usize, CheckpointError> {
        let rows = bytes.checked_div(row_bytes).unwrap_or(0);
        match rows * row_bytes == bytes && rows <= self.rows.saturating_sub(first_row) {
            true => Ok(rows),
            false => Err(CheckpointError::Rows { name: self.name.clone(), first_row, bytes }),
        }
    }
}
