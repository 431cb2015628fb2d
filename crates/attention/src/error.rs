use headspan_tensor::DType;

/// Why attention could not be computed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The query heads do not divide among the KV heads.
    #[error("{query} query heads are not a whole multiple of {kv} KV heads")]
    Group {
        /// Query heads.
        query: usize,
        /// KV heads.
        kv: usize,
    },
    /// Two sizes that must agree do not.
    #[error("{what} is {actual}, but {expected} was expected")]
    Mismatch {
        /// The size in question.
        what: &'static str,
        /// What the rest of the problem implies.
        expected: usize,
        /// What was given.
        actual: usize,
    },
    /// A size that must be positive is not.
    #[error("{0} must be at least 1")]
    Zero(&'static str),
    /// The scale is NaN or infinite.
    #[error("the scale must be finite, but is {0}")]
    Scale(f64),
    /// int8 values came without scales, or other values with them.
    #[error("int8 keys and values need scales, and no other operand takes them")]
    Scales,
    /// The scales do not cut a row into blocks that kernels can use.
    #[error("{scales} scales on a row of {dim}: use one, or blocks of a power of two from 16 up")]
    ScaleBlock {
        /// Scales per row.
        scales: usize,
        /// Values per row.
        dim: usize,
    },
    /// The kernel has no form for this type in this role.
    #[error("{role} cannot be {dtype} here")]
    Type {
        /// What has the type.
        role: &'static str,
        /// The type.
        dtype: DType,
    },
    /// No [`Algorithm`](crate::Algorithm) has this name.
    #[error("unknown algorithm `{0}`: the names are online_softmax, standard and serial")]
    UnknownAlgorithm(String),
    /// The kernel does not compute this kind of problem, which the text names.
    #[error("this kernel does not support {0}")]
    Unsupported(String),
    /// A buffer is too short, memory ran out, or the device failed.
    #[error(transparent)]
    Device(#[from] headspan_tensor::Error),
}

impl Error {
    /// Fails with [`Error::Mismatch`] unless `actual` is `expected`.
    pub fn check_eq(what: &'static str, actual: usize, expected: usize) -> Result<()> {
        if actual == expected { Ok(()) } else { Err(Self::Mismatch { what, expected, actual }) }
    }
}

/// The result of an attention call.
pub type Result<T, E = Error> = std::result::Result<T, E>;
