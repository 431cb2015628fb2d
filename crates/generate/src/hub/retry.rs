//! Trying again after a failure that may pass.

use std::thread;
use std::time::Duration;

use super::{Hub, HubError};

/// Doubles with every try, up to a quarter of the hub's timeout.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// Twice the window of the hub's rate limits. A server that asks for more is given up at once.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// How long a failing server is given.
#[derive(Clone, Copy)]
pub(super) enum Patience {
    /// Five more tries, as in `huggingface_hub`.
    Full,
    /// One more, and soon, where the cache can stand in.
    Brief,
}

pub(super) enum Failure {
    /// Another try may work, after the pause that the server asked for, if it did.
    Passing {
        error: HubError,
        pause: Option<Duration>,
    },
    Lasting(HubError),
}

impl Failure {
    pub(super) fn passing(url: &str, reason: impl ToString) -> Self {
        Self::Passing { error: super::error::network(url, reason), pause: None }
    }
}

impl From<HubError> for Failure {
    fn from(error: HubError) -> Self {
        Self::Lasting(error)
    }
}

pub(super) fn retry<T>(
    hub: &Hub,
    patience: Patience,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, HubError> {
    let (retries, longest) = match patience {
        Patience::Full => (5, LONGEST_PAUSE),
        Patience::Brief => (1, Duration::from_secs(5)),
    };
    let mut failures = 0;
    loop {
        let (error, asked) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Lasting(error)) => return Err(error),
            Err(Failure::Passing { error, pause }) => (error, pause.unwrap_or_default()),
        };
        let pause = (FIRST_PAUSE * (1 << failures)).min(hub.timeout / 4).max(asked);
        if failures == retries || pause > longest {
            return Err(error);
        }
        failures += 1;
        tracing::warn!("{error}; trying again in {:.1} s", pause.as_secs_f32());
        thread::sleep(pause);
    }
}
