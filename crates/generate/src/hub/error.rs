use std::io;
use std::path::{Path, PathBuf};

/// Why a model could not be fetched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HubError {
    /// A name cannot be a repository's, a revision's or a file's.
    #[error("`{0}` is not a valid name on the hub")]
    Name(String),
    /// A file is needed, and downloads are off.
    #[error(
        "{0} is not in the cache, or not all of it, and HF_HUB_OFFLINE is set, or TRANSFORMERS_OFFLINE"
    )]
    Offline(String),
    /// The repository, the revision or a necessary file does not exist.
    #[error("the hub has no {0}")]
    NotFound(String),
    /// The server refused. Its reason, and where the token came from, are logged as a warning.
    #[error(
        "{url} was refused with status {status}: check the model's name, \
        and if it is private or gated, set HF_TOKEN to a token that may read it"
    )]
    Denied {
        /// What was asked for.
        url: String,
        /// 401 or 403.
        status: u16,
    },
    /// The server could not be reached, failed, or sent something else.
    #[error("cannot download {url}: {reason}")]
    Network {
        /// What was asked for.
        url: String,
        /// What went wrong.
        reason: String,
    },
    /// The cache could not be written or read.
    #[error("cannot use {}: {cause}", path.display())]
    Cache {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

pub(super) fn network(url: &str, reason: impl ToString) -> HubError {
    HubError::Network { url: url.into(), reason: reason.to_string() }
}

pub(super) fn cache(path: &Path) -> impl FnOnce(io::Error) -> HubError {
    move |cause| HubError::Cache { path: path.into(), cause }
}
