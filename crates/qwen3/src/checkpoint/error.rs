use std::io;
use std::path::{Path, PathBuf};

use super::names::OUTPUT;
use crate::ConfigError;

/// Why a checkpoint could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// The configuration was refused.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A GGUF file was refused.
    #[error(transparent)]
    Gguf(#[from] headspan_gguf::Error),
    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The folder has no weights in the safetensors format.
    #[error("{} has neither model.safetensors nor model.safetensors.index.json \
        (PyTorch .bin files are not supported)", .0.display())]
    NoWeights(PathBuf),
    /// The repository was cloned without its large files.
    #[error("{} is a Git LFS pointer, not the weights: fetch them with `git lfs pull`", .0.display())]
    LfsPointer(PathBuf),
    /// A file ends before its header says that it does.
    #[error("{} is cut off at {actual} of {expected} bytes: download it again", path.display())]
    CutOff {
        /// The file.
        path: PathBuf,
        /// The least length that it should have.
        expected: u64,
        /// Its length.
        actual: u64,
    },
    /// A file is not in its format.
    #[error("{} is damaged: {reason}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        reason: String,
    },
    /// A tensor is absent.
    #[error("the checkpoint has no tensor `{0}`")]
    Missing(String),
    /// The output layer is absent, and not tied to the embeddings either.
    #[error("the checkpoint has no tensor `{OUTPUT}`, and `tie_word_embeddings` is false")]
    NoOutputLayer,
    /// A tensor does not fit the configuration.
    #[error("the tensor `{name}` has the shape {actual:?}, but config.json implies {expected:?}")]
    Shape {
        /// The tensor.
        name: String,
        /// The shape asked for.
        expected: Vec<usize>,
        /// The shape stored.
        actual: Vec<usize>,
    },
    /// A tensor of a GGUF file does not fit the file's keys.
    #[error("the tensor `{name}` has the shape {actual:?}, but the file's keys imply {expected:?}")]
    GgufShape {
        /// The tensor.
        name: String,
        /// The shape that the keys imply, outermost size first.
        expected: Vec<usize>,
        /// The shape stored.
        actual: Vec<usize>,
    },
    /// A GGUF file has a tensor that its architecture has no place for.
    #[error("the tensor `{0}` is not supported in this architecture")]
    Unexpected(String),
    /// The checkpoint was made from a header alone.
    #[error("the checkpoint has no weights to read")]
    HeaderOnly,
    /// A tensor is not bf16, f16 or f32.
    #[error("the tensor `{name}` is {dtype}, which is not supported (only bf16, f16 and f32 are)")]
    DType {
        /// The tensor.
        name: String,
        /// Its type, as the file names it.
        dtype: String,
    },
    /// A read is not of whole rows inside the tensor.
    #[error("{bytes} bytes from row {first_row} are not whole rows of the tensor `{name}`")]
    Rows {
        /// The tensor.
        name: String,
        /// Where the read starts.
        first_row: usize,
        /// Its length.
        bytes: usize,
    },
}

pub(super) fn unreadable(path: &Path) -> impl FnOnce(headspan_files::Error) -> CheckpointError {
    use headspan_files::Error;
    move |error| match error {
        Error::LfsPointer => CheckpointError::LfsPointer(path.into()),
        Error::CutOff { expected, actual } => {
            CheckpointError::CutOff { path: path.into(), expected, actual }
        }
        Error::LongHeader { max, .. } => damaged(
            path,
            format!(
                "it does not start as a safetensors file does, or its header has over {max} bytes"
            ),
        ),
        Error::Damaged(reason) => damaged(path, reason),
        other => CheckpointError::Read { path: path.into(), cause: other.into() },
    }
}

pub(super) fn damaged(path: &Path, reason: impl ToString) -> CheckpointError {
    CheckpointError::Damaged { path: path.into(), reason: reason.to_string() }
}
