//! Making one rank's failure known to all, so that they end in good order.

use headspan_launch::{HostComm, agree, all_gather_text};

use super::{Error, Result};

/// Why a rank stops.
pub(super) enum Failure {
    /// Only this rank knows. It leaves at once, and the others fail at their next collective.
    Own(Error),
    /// All ranks know. They end normally, and leave it to rank 0 to report.
    Agreed(Error),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Own(error.into())
    }
}

/// Fails on every rank if `own` is an error on any. All ranks call this together.
pub(super) fn together<T>(comm: &HostComm, own: Result<T>) -> Result<T, Failure> {
    let message = own.as_ref().err().map_or(String::new(), Error::to_string);
    let messages = match all_gather_text(comm, &message) {
        Ok(messages) => messages,
        Err(error) => return Err(Failure::Own(own.err().unwrap_or(error.into()))),
    };
    let value = own.map_err(Failure::Agreed)?;
    match messages.into_iter().enumerate().find(|(_, message)| !message.is_empty()) {
        Some((rank, message)) => Err(Failure::Agreed(Error::OtherRank { rank, message })),
        None => Ok(value),
    }
}

/// Fails on every rank unless all give the same `facts`.
pub(super) fn alike(comm: &HostComm, facts: &[(&str, String)]) -> Result<(), Failure> {
    together(comm, agree(comm, facts).map_err(Error::from))
}
