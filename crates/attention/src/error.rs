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
    /// A size passes its limit.
    #[error("{what} is {actual}, but can be at most {most}")]
    TooLarge {
        /// The size in question.
        what: &'static str,
        /// What the rest of the problem allows.
        most: usize,
        /// What was given.
        actual: usize,
    },
    /// A dense mask does not have the shape of the scores.
    #[error(
        "the mask's shape {mask:?} does not broadcast to [batch, heads, queries, keys] = {scores:?}"
    )]
    MaskShape {
        /// The mask's shape.
        mask: [usize; 4],
        /// That of the scores.
        scores: [usize; 4],
    },
    /// A size that must be positive is not.
    #[error("{0} must be at least 1")]
    Zero(&'static str),
    /// The scale is NaN or infinite.
    #[error("the scale must be finite, but is {0}")]
    Scale(f64),
    /// The soft cap is NaN, or out of range.
    #[error("the soft cap must lie between 1e-30 and 1e30, but is {0}")]
    Softcap(f64),
    /// An ALiBi slope is NaN or infinite.
    #[error("an ALiBi slope must be finite in f32, but is {0}")]
    Slope(f64),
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

    /// Fails with [`Error::TooLarge`] if `actual` is more than `most`.
    pub fn check_at_most(what: &'static str, actual: usize, most: usize) -> Result<()> {
        if actual <= most { Ok(()) } else { Err(Self::TooLarge { what, most, actual }) }
    }

    /// Fails with [`Error::MaskShape`] unless each axis of `mask` is 1, or equals that of `scores`.
    pub fn check_broadcast(mask: [usize; 4], scores: [usize; 4]) -> Result<()> {
        let fits = mask.iter().zip(scores).all(|(&len, needed)| len == 1 || len == needed);
        if fits { Ok(()) } else { Err(Self::MaskShape { mask, scores }) }
    }
}

/// The result of an attention call.
pub type Result<T, E = Error> = std::result::Result<T, E>;
