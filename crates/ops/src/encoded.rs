//! Matrices in the types of a GGUF file.

use headspan_gguf::Encoding;
use headspan_tensor::{DType, bf16};

use crate::{Error, Matrix, Result};

/// A row-major weight matrix in any [`Encoding`]: one row per output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct EncodedMatrix {
    /// Outputs. A rank with no share has none.
    pub rows: usize,
    /// Inputs: a whole number of blocks.
    pub columns: usize,
    /// How each row is stored.
    pub encoding: Encoding,
}

impl EncodedMatrix {
    /// A matrix of this shape and type.
    pub fn new(rows: usize, columns: usize, encoding: Encoding) -> Self {
        Self { rows, columns, encoding }
    }

    /// The bytes of a stored row.
    ///
    /// # Errors
    /// Unless it is a matrix that [`Ops::encoded_weight`](crate::Ops::encoded_weight) takes.
    pub fn row_bytes(self) -> Result<usize> {
        let Self { columns, encoding, .. } = self;
        self.as_floats().validate()?;
        encoding.row_bytes(columns).ok_or(Error::PartialBlock { columns, encoding })
    }

    /// The matrix that a back end without block kernels holds. Blocks become bf16, which no weight
    /// overflows and which GPUs multiply fastest.
    pub(crate) fn as_floats(self) -> Matrix {
        let floats = [(Encoding::F32, DType::F32), (Encoding::F16, DType::F16)];
        let same = floats.into_iter().find(|&(encoding, _)| encoding == self.encoding);
        let dtype = same.map_or(DType::Bf16, |(_, dtype)| dtype);
        Matrix { rows: self.rows, columns: self.columns, dtype }
    }

    /// Decodes stored rows into the bytes of as many rows of bf16.
    pub(crate) fn decode_to_bf16(self, stored: &[u8], out: &mut [u8]) -> Result<()> {
        let mut values = vec![0.0; self.columns];
        let rows = out.as_chunks_mut().0.chunks_mut(self.columns);
        for (from, to) in stored.chunks(self.row_bytes()?).zip(rows) {
            self.encoding.decode(from, &mut values)?;
            for (to, &value) in to.iter_mut().zip(&values) {
                *to = bf16::from_f32(value).to_le_bytes();
            }
        }
        Ok(())
    }
}
