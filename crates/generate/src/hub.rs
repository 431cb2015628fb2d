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

mod cache;
mod client;
mod download;
mod environment;
mod error;
mod http;
mod names;
mod proxy;
mod retry;
mod snapshot;
mod stream;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use environment::FoundToken;
pub use error::HubError;
use proxy::Proxies;
use retry::Patience;
use snapshot::{CONFIG, Repository, Snapshot, TEXT_FILES, TOKENIZER};
pub use stream::FileStream;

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
    found_token: Option<FoundToken>,
    proxies: Proxies,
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

impl Hub {
    /// The hub that the environment describes. Set the fields for another.
    pub fn from_env() -> Self {
        environment::read(&|name| env::var(name).ok())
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
        let Some(cached) = repository.cached(revision)?.filter(Snapshot::has_model) else {
            let snapshot = repository.ask(revision, CONFIG, Patience::Full)?;
            snapshot.require(CONFIG, progress)?;
            // The weights come last, so a snapshot of ours that has them is whole.
            snapshot.fetch_text_files(progress)?;
            snapshot.fetch_weights(progress)?;
            snapshot.record_as(revision)?;
            return Ok(snapshot.folder());
        };
        // Another program may have fetched the model without asking for every optional file.
        if !self.offline && !TEXT_FILES.iter().all(|file| cached.knows(file)) {
            let patience = if cached.has(TOKENIZER) { Patience::Brief } else { Patience::Full };
            let same = repository.ask(&cached.commit, CONFIG, patience);
            if let Err(error) = same.and_then(|same| same.fetch_text_files(progress)) {
                tracing::warn!(
                    "using the cache as it is, which HF_HUB_OFFLINE=1 does at once: {error}"
                );
            }
        }
        Ok(cached.folder())
    }

    /// Like [`fetch`](Self::fetch), but downloads no weights.
    pub fn fetch_text_files(
        &self,
        name: &str,
        revision: &str,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf, HubError> {
        let repository = Repository::new(self, name)?;
        match repository.cached(revision)? {
            Some(cached) if cached.has_model() => return self.fetch(name, revision, progress),
            Some(cached) if TEXT_FILES.iter().all(|file| cached.knows(file)) => {
                return Ok(cached.folder());
            }
            _ => {}
        }
        let snapshot = repository.ask(revision, CONFIG, Patience::Full)?;
        snapshot.require(CONFIG, progress)?;
        snapshot.fetch_text_files(progress)?;
        snapshot.record_as(revision)?;
        Ok(snapshot.folder())
    }

    /// Gives the path of a model's `config.json`, and downloads nothing else. With it, a program
    /// can refuse a model before it fetches the weights.
    pub fn fetch_config(&self, name: &str, revision: &str) -> Result<PathBuf, HubError> {
        let repository = Repository::new(self, name)?;
        let snapshot = match repository.cached(revision)?.filter(|cached| cached.has(CONFIG)) {
            Some(cached) if cached.has_model() => cached,
            // A configuration that was refused may have been mended since.
            Some(cached) => repository.ask(revision, CONFIG, Patience::Brief).unwrap_or(cached),
            None => repository.ask(revision, CONFIG, Patience::Full)?,
        };
        snapshot.require(CONFIG, &mut |_| ())?;
        snapshot.record_as(revision)?;
        Ok(snapshot.folder().join(CONFIG))
    }

    /// Gives a folder that holds these files of a repository, all from one commit, after
    /// downloading what the cache lacks.
    ///
    /// ```no_run
    /// let (hub, name) = (headspan_generate::hub::Hub::from_env(), "Qwen/Qwen3-0.6B-GGUF");
    /// let mut files = hub.list_files(name, "main")?;
    /// files.retain(|file| file.ends_with("Q8_0.gguf"));
    /// let folder = hub.fetch_files(name, "main", &files, &mut |_progress| ())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn fetch_files(
        &self,
        name: &str,
        revision: &str,
        files: &[impl AsRef<str>],
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf, HubError> {
        let files: Vec<&str> = files.iter().map(AsRef::as_ref).collect();
        files.iter().try_for_each(|file| names::check_file(file))?;
        let first = files.first().ok_or_else(|| HubError::Name(String::new()))?;
        let repository = Repository::new(self, name)?;
        if let Some(cached) = repository.cached(revision)?
            && files.iter().all(|file| cached.has(file))
        {
            return Ok(cached.folder());
        }
        let snapshot = repository.ask(revision, first, Patience::Full)?;
        files.iter().try_for_each(|file| snapshot.require(file, progress))?;
        snapshot.record_as(revision)?;
        Ok(snapshot.folder())
    }

    /// Asks the hub for the paths of a repository's files, in order.
    pub fn list_files(&self, name: &str, revision: &str) -> Result<Vec<String>, HubError> {
        names::check(revision)?;
        Repository::new(self, name)?.client()?.list(revision, Patience::Full)
    }

    /// The paths of those files of a repository that the cache holds, in order, with no request.
    pub fn cached_files(&self, name: &str, revision: &str) -> Result<Vec<String>, HubError> {
        let repository = Repository::new(self, name)?;
        Ok(repository.cached(revision)?.map_or_else(Vec::new, |cached| cached.files()))
    }

    /// Opens a file to read its start, from the cache or else from the hub. What is not read is not
    /// downloaded, and nothing is stored.
    pub fn open_file<'a>(
        &'a self,
        name: &'a str,
        revision: &str,
        file: &str,
    ) -> Result<FileStream<'a>, HubError> {
        names::check_file(file)?;
        let repository = Repository::new(self, name)?;
        match repository.cached(revision)?.filter(|cached| cached.has(file)) {
            Some(cached) => FileStream::cached(&cached.folder().join(file)),
            None => {
                let client = repository.client()?;
                let remote = client.require(revision, file, Patience::Full)?;
                Ok(FileStream::remote(client.clone(), remote))
            }
        }
    }
}

impl fmt::Debug for Hub {
    /// Leaves out the token.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hub = f.debug_struct("Hub");
        hub.field("endpoint", &self.endpoint).field("cache", &self.cache).finish_non_exhaustive()
    }
}
