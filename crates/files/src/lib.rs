#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod input;
mod safetensors;

use std::io;

pub use self::input::InputFile;
pub use self::safetensors::SafetensorsHeader;

/// A limit that suits a model's JSON. Settings that list tens of thousands of added tokens reach
/// about 10 MB, and an index or a header takes about 130 bytes a tensor.
pub const MAX_JSON_BYTES: u64 = 16 << 20;

/// What is wrong with a file. The caller adds which file it is.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It cannot be opened or read, or is over its limit.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Its repository was cloned without the large files.
    #[error("it is a Git LFS pointer: fetch it with `git lfs pull`")]
    LfsPointer,
    /// It ends before its header says that it does.
    #[error("its header calls for {expected} bytes, but the file has {actual}")]
    CutOff {
        /// The least length that it should have.
        expected: u64,
        /// Its length.
        actual: u64,
    },
    /// Its header is over the limit, as it seems to be in any file of another format.
    #[error(
        "its header claims {claimed} bytes, over the limit of {max}: is it a safetensors file?"
    )]
    LongHeader {
        /// The length that the file gives.
        claimed: u64,
        /// The limit.
        max: u64,
    },
    /// It is not in its format.
    #[error("{0}")]
    Damaged(String),
    /// It was written to after it was opened.
    #[error("it changed while it was being read")]
    Changed,
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            other => Self::other(other),
        }
    }
}
