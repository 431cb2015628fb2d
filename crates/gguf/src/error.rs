use std::io;
use std::path::PathBuf;

/// Why a GGUF file was refused.
#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
#[non_exhaustive]
pub struct Error {
    /// The file, which may be a later part of a split model.
    pub path: PathBuf,
    /// What is wrong with it.
    pub fault: Fault,
}

/// What is wrong with a GGUF file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// It could not be opened or read.
    #[error("{0}")]
    Io(io::Error),
    /// It is in another format.
    #[error("it is not a GGUF file")]
    NotGguf,
    /// It ends too early.
    #[error("it is cut off at {size} bytes, before the end of {what}: download it again")]
    CutOff {
        /// The header, or a tensor by its name.
        what: String,
        /// The file's length.
        size: u64,
    },
    /// It breaks the format's rules.
    #[error("it is damaged: {0}")]
    Damaged(String),
    /// It claims more than this crate reads.
    #[error("it claims {claimed} {what}, over the limit of {limit}")]
    Limit {
        /// What is counted.
        what: &'static str,
        /// The file's count.
        claimed: u64,
        /// The most that is read.
        limit: u64,
    },
    /// It is in a version or a byte order that is not read.
    #[error("{0} is not supported (only versions 2 and 3, little-endian, are)")]
    Version(String),
    /// A tensor is in a type that has no [`Encoding`](crate::Encoding).
    #[error("the tensor `{tensor}` is {name}, which is not supported (only {} are)", supported())]
    Type {
        /// The tensor.
        tensor: String,
        /// The type's name, such as `IQ2_XS`.
        name: String,
    },
    /// It is a part of a split model, and not the one that was expected.
    #[error("{0}")]
    Split(String),
    /// A key is absent, or has another type.
    #[error("`{key}` must be {expected}")]
    Key {
        /// The key.
        key: String,
        /// What was asked for.
        expected: &'static str,
    },
}

fn supported() -> String {
    crate::Encoding::ALL.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
