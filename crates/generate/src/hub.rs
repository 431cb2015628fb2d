//! Downloads from the Hugging Face hub, into the cache that its Python library also uses.
//!
//! A model that is whole in the cache is used as it is, with no request.
//!
//! ```no_run
//! use headspan_generate::{TextFiles, hub::Hub};
//!
//! let folder = Hub::from_env().fetch("Qwen/Qwen3-0.6B", "main", &mut |_progress| ())?;
//! let tokens = TextFiles::read(folder)?.tokenizer()?.encode("Hello")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod client;
mod download;
mod snapshot;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, fs, io};

use snapshot::{CONFIG, Repository, Snapshot, TEXT_FILES};

/// Where models come from, and where they are kept.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The server's address: `HF_ENDPOINT`.
    pub endpoint: String,
    /// The cache's folder: `HF_HUB_CACHE`, or `hub` in `HF_HOME`.
    pub cache: PathBuf,
    /// The key to private and gated models: `HF_TOKEN`, or the one that `hf auth login` saved.
    pub token: Option<String>,
    /// Whether to use only the cache: `HF_HUB_OFFLINE`.
    pub offline: bool,
    /// The longest silence from the server: `HF_HUB_DOWNLOAD_TIMEOUT`, or 30 seconds.
    pub timeout: Duration,
}

/// How far the download of one file has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes that are here.
    pub done: u64,
    /// Its size.
    pub total: u64,
}

/// Why a model could not be fetched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HubError {
    /// A name cannot be a repository's, a revision's or a file's.
    #[error("`{0}` is not a valid name on the hub")]
    Name(String),
    /// A file is needed, and downloads are off.
    #[error("{0} is not in the cache, or not all of it, and HF_HUB_OFFLINE is set")]
    Offline(String),
    /// The repository, the revision or a necessary file does not exist.
    #[error("the hub has no {0}")]
    NotFound(String),
    /// The server refused.
    #[error(
        "{url} was refused with status {status}: check the model's name, \
        and set HF_TOKEN if it is private or gated"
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

impl Hub {
    /// The hub that the environment describes. Set the fields for another.
    pub fn from_env() -> Self {
        let var = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let user = env::home_dir().unwrap_or_default();
        let path = |name| {
            var(name).map(|path| path.strip_prefix("~/").map_or((&path).into(), |p| user.join(p)))
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or(user.join(".cache"));
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let saved_token =
            || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token")));
        let token = var("HF_TOKEN").or_else(|| saved_token().ok());
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
        let seconds = var("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        Self {
            endpoint: var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: var("HF_HUB_OFFLINE").is_some_and(is_on),
            timeout: Duration::from_secs(seconds.unwrap_or(30u32).max(1).into()),
        }
    }

    /// Gives the folder of a model's configuration, tokenizer and safetensors weights, after
    /// downloading what the cache lacks. `revision` is a branch, a tag or a commit.
    pub fn fetch(
        &self,
        name: &str,
        revision: &str,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf, HubError> {
        let repository = Repository::new(self, name)?;
        let Some(cached) = repository.cached(revision)?.filter(Snapshot::has_weights) else {
            let snapshot = repository.ask(revision)?;
            snapshot.require(CONFIG, progress)?;
            // The weights come last, so a snapshot of ours that has them is whole.
            snapshot.fetch_text_files(progress)?;
            snapshot.fetch_weights(progress)?;
            snapshot.record_as(revision)?;
            return Ok(snapshot.folder());
        };
        // Another program may have fetched the model without asking for every optional file.
        if !self.offline && !TEXT_FILES.iter().all(|file| cached.knows(file)) {
            let same = repository.ask(&cached.commit);
            if let Err(error) = same.and_then(|same| same.fetch_text_files(progress)) {
                tracing::warn!(
                    "using the cache as it is, which HF_HUB_OFFLINE=1 does at once: {error}"
                );
            }
        }
        Ok(cached.folder())
    }

    /// Gives the path of a model's `config.json`, and downloads nothing else. With it, a program
    /// can refuse a model before it fetches the weights.
    pub fn fetch_config(&self, name: &str, revision: &str) -> Result<PathBuf, HubError> {
        let repository = Repository::new(self, name)?;
        let snapshot = match repository.cached(revision)? {
            Some(cached) if cached.has_weights() => cached,
            // A configuration that was refused may have been mended since.
            cached => repository.ask(revision).or_else(|error| cached.ok_or(error))?,
        };
        snapshot.require(CONFIG, &mut |_| ())?;
        snapshot.record_as(revision)?;
        Ok(snapshot.folder().join(CONFIG))
    }
}

impl fmt::Debug for Hub {
    /// Leaves out the token.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hub = f.debug_struct("Hub");
        hub.field("endpoint", &self.endpoint).field("cache", &self.cache).finish_non_exhaustive()
    }
}

/// Names become paths and addresses, so they may hold nothing that leads elsewhere.
fn check_name(name: &str) -> Result<(), HubError> {
    let is_plain = |part: &str| {
        !["", ".", ".."].contains(&part)
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte))
    };
    name.split('/').all(is_plain).then_some(()).ok_or_else(|| HubError::Name(name.into()))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}
