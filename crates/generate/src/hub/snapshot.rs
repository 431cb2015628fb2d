//! A repository's files in the cache.
//!
//! In `models--OWNER--NAME`, `refs/REVISION` names a commit, `snapshots/COMMIT/FILE` links to
//! `blobs/ETAG`, and `.no_exist/COMMIT/FILE` records a file that the commit lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{fs, io};

use serde::Deserialize;

use super::client::Client;
use super::{Hub, HubError, Progress, check_name, download, is_commit};
use crate::read;

pub(super) const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
pub(super) const TEXT_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
];

type Report<'a> = &'a mut dyn FnMut(Progress<'_>);

pub(super) struct Repository<'a> {
    name: &'a str,
    root: PathBuf,
    client: Client<'a>,
}

/// One commit of a repository.
pub(super) struct Snapshot<'a> {
    repository: &'a Repository<'a>,
    pub(super) commit: String,
}

impl<'a> Repository<'a> {
    pub(super) fn new(hub: &'a Hub, name: &'a str) -> Result<Self, HubError> {
        check_name(name)?;
        let root = hub.cache.join(format!("models--{}", name.replace('/', "--")));
        Ok(Self { name, root, client: Client::new(hub, name) })
    }

    /// What the cache takes a revision for, if it has at least the configuration of that.
    pub(super) fn cached(&self, revision: &str) -> Result<Option<Snapshot<'_>>, HubError> {
        check_name(revision)?;
        let recorded = fs::read_to_string(self.reference(revision)).unwrap_or_default();
        let commit = [revision, recorded.trim()].into_iter().find(|commit| is_commit(commit));
        let snapshot = commit.map(|commit| Snapshot { repository: self, commit: commit.into() });
        Ok(snapshot.filter(|snapshot| snapshot.has(CONFIG)))
    }

    /// What the hub takes a revision for now.
    pub(super) fn ask(&self, revision: &str) -> Result<Snapshot<'_>, HubError> {
        if self.client.hub.offline {
            return Err(HubError::Offline(self.name.into()));
        }
        Ok(Snapshot { repository: self, commit: self.client.commit(revision, CONFIG)? })
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.root.join("refs").join(revision)
    }
}

impl Snapshot<'_> {
    pub(super) fn folder(&self) -> PathBuf {
        self.repository.root.join("snapshots").join(&self.commit)
    }

    /// Whether the cache has the file, or knows that the commit lacks it.
    pub(super) fn knows(&self, file: &str) -> bool {
        self.has(file) || self.absence_mark(file).exists()
    }

    pub(super) fn has_weights(&self) -> bool {
        self.has(WEIGHTS) || self.shards().is_ok_and(|shards| shards.iter().all(|s| self.has(s)))
    }

    pub(super) fn record_as(&self, revision: &str) -> Result<(), HubError> {
        // A cache that is up to date may be read-only.
        match self.repository.cached(revision)? {
            Some(cached) if cached.commit == self.commit => Ok(()),
            _ => download::write(&self.repository.reference(revision), &self.commit),
        }
    }

    pub(super) fn fetch_text_files(&self, progress: Report<'_>) -> Result<(), HubError> {
        TEXT_FILES.iter().try_for_each(|file| self.fetch(file, progress).map(drop))
    }

    pub(super) fn fetch_weights(&self, progress: Report<'_>) -> Result<(), HubError> {
        if self.fetch(WEIGHTS, progress)? {
            Ok(())
        } else if self.fetch(INDEX, progress)? {
            self.shards()?.iter().try_for_each(|shard| self.require(shard, progress))
        } else {
            Err(self.lacks("safetensors weights"))
        }
    }

    pub(super) fn require(&self, file: &str, progress: Report<'_>) -> Result<(), HubError> {
        self.fetch(file, progress)?.then_some(()).ok_or_else(|| self.lacks(file))
    }

    /// Whether the commit has the file, which is then in the folder.
    fn fetch(&self, file: &str, progress: Report<'_>) -> Result<bool, HubError> {
        check_name(file)?;
        if self.knows(file) {
            return Ok(self.has(file));
        }
        let Repository { root, client, .. } = self.repository;
        let Some(remote) = client.find(&self.commit, file)? else {
            download::write(&self.absence_mark(file), "")?;
            return Ok(false);
        };
        download::blob(client, &remote, root, &mut |done| {
            progress(Progress { file, done, total: remote.size });
        })?;
        let blob = format!("{}blobs/{}", "../".repeat(file.split('/').count() + 1), remote.etag);
        download::link(&self.folder().join(file), &blob)?;
        Ok(true)
    }

    fn shards(&self) -> Result<BTreeSet<String>, HubError> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let path = self.folder().join(INDEX);
        match read::json::<Index>(&path) {
            Ok(Some(index)) => Ok(index.weight_map.into_values().collect()),
            Ok(None) => Err(HubError::Cache { path, cause: io::ErrorKind::NotFound.into() }),
            Err(error) => Err(HubError::Cache { path, cause: io::Error::other(error) }),
        }
    }

    fn has(&self, file: &str) -> bool {
        self.folder().join(file).exists()
    }

    fn absence_mark(&self, file: &str) -> PathBuf {
        self.repository.root.join(".no_exist").join(&self.commit).join(file)
    }

    fn lacks(&self, what: &str) -> HubError {
        HubError::NotFound(format!("{what} in {}", self.repository.name))
    }
}
