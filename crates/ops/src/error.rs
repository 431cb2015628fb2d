use std::ops::Range;

use headspan_gguf::{DecodeError, Encoding};
use headspan_tensor::DType;

/// Why an operation could not run.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Weights come in f32, f16 or bf16.
    #[error("weights cannot be {0}: the types are f32, f16 and bf16")]
    WeightType(DType),
    /// A row ends inside a block.
    #[error("a row of {columns} is not whole {encoding} blocks of {}", encoding.block_len())]
    PartialBlock {
        /// The length of a row.
        columns: usize,
        /// Its type.
        encoding: Encoding,
    },
    /// Stored rows have the wrong length.
    #[error(transparent)]
    Decode(#[from] DecodeError),
    /// The rows asked for are not all in the weight.
    #[error("rows {wanted:?} are not all among the weight's {rows}")]
    Rows {
        /// The rows asked for.
        wanted: Range<usize>,
        /// The rows that it has.
        rows: usize,
    },
    /// The operands do not fit together.
    #[error("{0}")]
    Shape(&'static str),
    /// No option has this name.
    #[error("unknown name `{name}`: the names are {known}")]
    UnknownName {
        /// The name given.
        name: String,
        /// The names that exist.
        known: &'static str,
    },
    /// A buffer has the wrong length, memory ran out, or the device failed.
    #[error(transparent)]
    Device(#[from] headspan_tensor::Error),
}

/// The result of an operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;
