//! Downloads from the Hugging Face hub, into the cache that its Python library also uses.
//!
//! In that cache `models--OWNER--NAME/refs/REVISION` names a commit, `snapshots/COMMIT/FILE` links
//! to `blobs/ETAG`, and `.no_exist/COMMIT/FILE` records a file that the commit lacks. A model that
//! is whole in the cache is used as it is, with no request.

mod client;
mod download;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, fs, io};

use serde::Deserialize;

use crate::files;
use client::Client;

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TEXT_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
];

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
    /// Its size, if the server says.
    pub total: Option<u64>,
}

/// Why a model could not be fetched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HubError {
    /// A name cannot be a repository's, a revision's or a file's.
    #[error("`{0}` is not a valid name on the hub")]
    Name(String),
    /// A file is needed, and downloads are off.
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE is set")]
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
    /// The hub that the environment describes.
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
    ///
    /// `accept` sees the path of `config.json` before any weights are downloaded, and may refuse.
    pub fn fetch<E: From<HubError>>(
        &self,
        name: &str,
        revision: &str,
        accept: impl FnOnce(&Path) -> Result<(), E>,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf, E> {
        check_name(name)?;
        check_name(revision)?;
        let root = self.cache.join(format!("models--{}", name.replace('/', "--")));
        let reference = root.join("refs").join(revision);
        let known = match is_commit(revision) {
            true => Some(revision.to_owned()),
            false => fs::read_to_string(&reference).ok().filter(|commit| is_commit(commit)),
        };
        let cached = known.map(|commit| Snapshot { name, root: &root, commit });
        // Another program may have fetched the model without asking for every optional file.
        let usable = cached.filter(|cached| cached.is_usable());
        let (snapshot, mut source) = match usable {
            Some(cached) if self.offline || cached.is_settled() => return Ok(cached.folder()),
            None if self.offline => return Err(HubError::Offline(name.into()).into()),
            usable => {
                let client = Client::new(self, name);
                match (client.commit(revision, CONFIG), usable) {
                    (Ok(commit), _) => (Snapshot { name, root: &root, commit }, (client, progress)),
                    (Err(_), Some(cached)) => return Ok(cached.folder()),
                    (Err(error), None) => return Err(error.into()),
                }
            }
        };
        snapshot.require(CONFIG, &mut source)?;
        accept(&snapshot.folder().join(CONFIG))?;
        for file in TEXT_FILES {
            snapshot.fetch(file, &mut source)?;
        }
        if !snapshot.fetch(WEIGHTS, &mut source)? {
            if !snapshot.fetch(INDEX, &mut source)? {
                return Err(HubError::NotFound(format!("safetensors weights in {name}")).into());
            }
            snapshot.shards()?.iter().try_for_each(|shard| snapshot.require(shard, &mut source))?;
        }
        if revision != snapshot.commit {
            download::write(&reference, &snapshot.commit)?;
        }
        Ok(snapshot.folder())
    }
}

impl fmt::Debug for Hub {
    /// Leaves out the token.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hub = f.debug_struct("Hub");
        hub.field("endpoint", &self.endpoint).field("cache", &self.cache).finish_non_exhaustive()
    }
}

type Source<'a> = (Client, &'a mut dyn FnMut(Progress<'_>));

/// One commit of a repository, in the cache.
struct Snapshot<'a> {
    name: &'a str,
    root: &'a Path,
    commit: String,
}

impl Snapshot<'_> {
    fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    fn absence_mark(&self, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(&self.commit).join(file)
    }

    fn has(&self, file: &str) -> bool {
        self.folder().join(file).exists()
    }

    fn is_usable(&self) -> bool {
        let has_shards = || self.shards().is_ok_and(|shards| shards.iter().all(|s| self.has(s)));
        self.has(CONFIG) && (self.has(WEIGHTS) || has_shards())
    }

    fn is_settled(&self) -> bool {
        TEXT_FILES.iter().all(|file| self.has(file) || self.absence_mark(file).exists())
    }

    fn shards(&self) -> Result<BTreeSet<String>, HubError> {
        #[derive(Default, Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let path = self.folder().join(INDEX);
        match files::read_json::<Index>(&path) {
            Ok(Some(index)) => Ok(index.weight_map.into_values().collect()),
            Ok(None) => Err(HubError::Cache { path, cause: io::ErrorKind::NotFound.into() }),
            Err(error) => Err(HubError::Cache { path, cause: io::Error::other(error) }),
        }
    }

    /// Whether the commit has the file, which is then in the folder.
    fn fetch(&self, file: &str, (client, progress): &mut Source<'_>) -> Result<bool, HubError> {
        check_name(file)?;
        if self.has(file) || self.absence_mark(file).exists() {
            return Ok(self.has(file));
        }
        let Some(remote) = client.find(&self.commit, file)? else {
            download::write(&self.absence_mark(file), "")?;
            return Ok(false);
        };
        download::blob(client, &remote, self.root, &mut |done| {
            progress(Progress { file, done, total: remote.size });
        })?;
        let blob = format!("{}blobs/{}", "../".repeat(file.split('/').count() + 1), remote.etag);
        download::link(&self.folder().join(file), &blob)?;
        Ok(true)
    }

    fn require(&self, file: &str, source: &mut Source<'_>) -> Result<(), HubError> {
        let missing = || HubError::NotFound(format!("{file} in {}", self.name));
        self.fetch(file, source)?.then_some(()).ok_or_else(missing)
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
