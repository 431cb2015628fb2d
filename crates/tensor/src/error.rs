/// What a device can fail at.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An allocation did not fit.
    #[error("out of memory: {needed} bytes were needed{}",
        free.map(|free| format!(" and {free} were free")).unwrap_or_default())]
    OutOfMemory {
        /// Bytes asked for.
        needed: usize,
        /// Bytes that were free, where the device can tell.
        free: Option<usize>,
    },
    /// A buffer does not have the length that the operation needs.
    #[error("{what} holds {actual} elements, but {expected} are needed")]
    Length {
        /// The buffer's role.
        what: &'static str,
        /// Elements needed.
        expected: usize,
        /// Elements given.
        actual: usize,
    },
    /// The device, or a library that it needs, is missing or too old. Another device may serve.
    #[error("{reason}")]
    Unavailable {
        /// What is lacking, and how to get it.
        reason: String,
    },
    /// The device works, but cannot do what was asked.
    #[error("{reason}")]
    Unsupported {
        /// What was asked, and the limit that it passes.
        reason: String,
    },
    /// A call to a driver, a library or the operating system failed.
    #[error("{system} could not {doing}: {reason}")]
    Failed {
        /// What was called.
        system: &'static str,
        /// What the call was for.
        doing: String,
        /// What it said.
        reason: String,
    },
    /// A tensor's shape or strides do not allow the operation.
    #[error("{reason}")]
    Shape {
        /// What was asked, and of which shape.
        reason: String,
    },
}

impl Error {
    /// Fails with [`Error::Length`] unless `actual` is `expected`.
    pub fn check_len(what: &'static str, actual: usize, expected: usize) -> Result<()> {
        if actual == expected { Ok(()) } else { Err(Self::Length { what, expected, actual }) }
    }

    /// Fails with [`Error::Length`] if `actual` is less than `expected`.
    pub fn check_room(what: &'static str, actual: usize, expected: usize) -> Result<()> {
        Self::check_len(what, actual.min(expected), expected)
    }
}

/// The result of a device operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;
