//! Where each tensor lies in a model's files.

use std::collections::BTreeMap;

use headspan_files::InputFile;
use headspan_gguf::Encoding;

use super::error::{CheckpointError, unreadable};
use super::tensor::{Source, Tensor};

#[derive(Debug)]
pub(super) struct Files {
    /// Empty if only the headers were read.
    pub(super) files: Vec<InputFile>,
    pub(super) tensors: BTreeMap<String, Stored>,
}

#[derive(Debug, Clone)]
pub(super) struct Stored {
    pub(super) file: usize,
    pub(super) offset: u64,
    /// Or the name of a type that is not supported, which is an error only if the tensor is used.
    pub(super) encoding: Result<Encoding, String>,
    pub(super) shape: Vec<usize>,
    /// The rows of a head, if the file holds its two halves in alternation.
    pub(super) interleaved_head: Option<usize>,
}

impl Files {
    pub(super) fn tensor(
        &self,
        name: &str,
        shape: &[usize],
    ) -> Result<Tensor<'_>, CheckpointError> {
        let stored = self.tensors.get(name).ok_or_else(|| CheckpointError::Missing(name.into()))?;
        match &stored.encoding {
            Err(dtype) => Err(CheckpointError::DType { name: name.into(), dtype: dtype.clone() }),
            Ok(encoding) if stored.shape == shape => {
                Ok(Tensor::new(name, shape, *encoding, Source::File(self, stored)))
            }
            Ok(_) => Err(CheckpointError::Shape {
                name: name.into(),
                expected: shape.into(),
                actual: stored.shape.clone(),
            }),
        }
    }

    /// Fills `out` with whole rows of `row_bytes` each, which the tensor must have.
    pub(super) fn read(
        &self,
        stored: &Stored,
        first_row: usize,
        row_bytes: usize,
        out: &mut [u8],
    ) -> Result<(), CheckpointError> {
        let file = self.files.get(stored.file).ok_or(CheckpointError::HeaderOnly)?;
        let read = |row: usize, out: &mut [u8]| {
            file.read_at(stored.offset + (row * row_bytes) as u64, out)
                .map_err(unreadable(file.path()))
        };
        let Some(head) = stored.interleaved_head else { return read(first_row, out) };
        let start = first_row - first_row % head;
        let end = (first_row + out.len() / row_bytes).next_multiple_of(head);
        let mut heads = vec![0; (end - start) * row_bytes];
        read(start, &mut heads)?;
        for (out, row) in out.chunks_mut(row_bytes).zip(first_row - start..) {
            let (half, pair) = (row % head / (head / 2), row % (head / 2));
            let stored_row = row - row % head + 2 * pair + half;
            out.copy_from_slice(&heads[stored_row * row_bytes..][..row_bytes]);
        }
        Ok(())
    }
}
