use std::fmt;
use std::time::Duration;

/// What communication can fail at. Ranks are numbered as in the communicator that the job began
/// with, except in the arguments that [`NoSuchRank`](Self::NoSuchRank) quotes.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device failed.
    #[error(transparent)]
    Device(#[from] headspan_tensor::Error),
    /// A root or peer is outside the communicator.
    #[error("{operation} names rank {rank}, but the communicator has {size} ranks")]
    NoSuchRank {
        /// The call.
        operation: &'static str,
        /// The rank named.
        rank: usize,
        /// The communicator's size.
        size: usize,
    },
    /// A buffer or a list of counts has the wrong length.
    #[error("{operation}: {what} holds {actual} elements, but {expected} are needed")]
    Length {
        /// The call.
        operation: &'static str,
        /// The argument's role.
        what: &'static str,
        /// Elements needed.
        expected: usize,
        /// Elements given.
        actual: usize,
    },
    /// [`Counts::Equal`](crate::Counts::Equal) was given for a buffer that does not divide.
    #[error("{operation}: {len} elements do not divide equally among {size} ranks")]
    Indivisible {
        /// The call.
        operation: &'static str,
        /// The length of the whole.
        len: usize,
        /// The communicator's size.
        size: usize,
    },
    /// A rank's sends to itself and its receives from itself do not pair up.
    #[error("{operation}: a rank's send to itself needs a receive of that length in the same call")]
    Unpaired {
        /// The call.
        operation: &'static str,
    },
    /// The deadline passed.
    #[error("{operation} timed out on rank {rank} after {timeout:?}, waiting for {}",
        peer.map_or("another rank".into(), |peer| format!("rank {peer}")))]
    Timeout {
        /// The call.
        operation: &'static str,
        /// The rank that gave up.
        rank: usize,
        /// The rank that it waited for, where the transport can know.
        peer: Option<usize>,
        /// How long it waited.
        timeout: Duration,
    },
    /// A rank that the call needs will never join it.
    #[error("{operation} failed because rank {peer} {departure}")]
    PeerGone {
        /// The call.
        operation: &'static str,
        /// The missing rank.
        peer: usize,
        /// What became of it.
        departure: Departure,
    },
    /// Two ranks made calls that do not fit together.
    #[error("rank {rank} called {call}, but rank {peer} called {peer_call}")]
    Mismatch {
        /// The rank that noticed.
        rank: usize,
        /// Its call.
        call: String,
        /// The other rank.
        peer: usize,
        /// The other rank's call.
        peer_call: String,
    },
    /// The transport, or its library, refused.
    #[error("{operation} failed: {reason}")]
    Transport {
        /// The call.
        operation: &'static str,
        /// What the library said.
        reason: String,
    },
}

/// How a rank left its job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Departure {
    /// It dropped its communicator.
    Returned,
    /// It panicked.
    Panicked,
}

impl fmt::Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Returned => "has already returned",
            Self::Panicked => "panicked",
        })
    }
}

/// The result of communication.
pub type Result<T, E = Error> = std::result::Result<T, E>;
