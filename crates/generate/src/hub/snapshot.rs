//! A repository's files in the cache.
//!
//! In `models--OWNER--NAME`, `refs/REVISION` names a commit, `snapshots/COMMIT/FILE` links to
//! `blobs/ETAG`, and `.no_exist/COMMIT/FILE` records a file that the commit lacks.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{fs, io};

use serde::Deserialize;

use super::client::{Client, Lookup, Remote};
use super::download::Download;
use super::retry::Patience;
use super::{Hub, HubError, Progress, cache, names};
use crate::read;

pub(super) const CONFIG: &str = "config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
pub(super) const TEXT_FILES: [&str; 6] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    TOKENIZER,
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
    /// The commit's files, asked for only when a 404 leaves doubt. `None` if the server lists none.
    listing: OnceCell<Option<Vec<String>>>,
}

impl<'a> Repository<'a> {
    pub(super) fn new(hub: &'a Hub, name: &'a str) -> Result<Self, HubError> {
        names::check(name)?;
        let root = hub.cache.join(format!("models--{}", name.replace('/', "--")));
        Ok(Self { name, root, client: Client::new(hub, name) })
    }

    /// The way to the hub, unless that is closed.
    pub(super) fn client(&self) -> Result<&Client<'a>, HubError> {
        match self.client.hub().offline {
            true => Err(HubError::Offline(self.name.into())),
            false => Ok(&self.client),
        }
    }

    /// What the cache takes a revision for.
    pub(super) fn cached(&self, revision: &str) -> Result<Option<Snapshot<'_>>, HubError> {
        names::check(revision)?;
        let recorded = fs::read_to_string(self.reference(revision)).unwrap_or_default();
        let commit = [revision, recorded.trim()].into_iter().find(|name| names::is_commit(name));
        Ok(commit.map(|commit| self.snapshot(commit.into())))
    }

    /// What the hub takes a revision for now, learnt by asking for one of its files.
    pub(super) fn ask(
        &self,
        revision: &str,
        file: &str,
        patience: Patience,
    ) -> Result<Snapshot<'_>, HubError> {
        Ok(self.snapshot(self.client()?.require(revision, file, patience)?.commit))
    }

    fn snapshot(&self, commit: String) -> Snapshot<'_> {
        Snapshot { repository: self, commit, listing: OnceCell::new() }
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

    /// Whether the cache has the configuration and all the weights.
    pub(super) fn has_model(&self) -> bool {
        let has_shards = || self.shards().is_ok_and(|shards| shards.iter().all(|s| self.has(s)));
        self.has(CONFIG) && (self.has(WEIGHTS) || has_shards())
    }

    /// The paths of the files that the cache has, in order.
    pub(super) fn files(&self) -> Vec<String> {
        let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(self.folder().join(&folder)).into_iter().flatten().flatten() {
                let path = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(path + "/");
                } else if self.has(&path) && !path.ends_with(".incomplete") {
                    files.push(path);
                }
            }
        }
        files.sort();
        files
    }

    pub(super) fn record_as(&self, revision: &str) -> Result<(), HubError> {
        // A cache that is up to date may be read-only.
        match self.repository.cached(revision)? {
            Some(cached) if cached.commit == self.commit => Ok(()),
            _ => cache::write(&self.repository.reference(revision), &self.commit),
        }
    }

    pub(super) fn fetch_text_files(&self, progress: Report<'_>) -> Result<(), HubError> {
        let mut unknown = TEXT_FILES.iter().filter(|file| !self.knows(file));
        unknown.try_for_each(|file| self.fetch(file, progress).map(drop))
    }

    pub(super) fn fetch_weights(&self, progress: Report<'_>) -> Result<(), HubError> {
        if !self.has(INDEX) && self.fetch(WEIGHTS, progress)? {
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

    /// Whether the commit has the file, which is then in the folder. A mark of its absence may be
    /// wrong, so the hub is asked all the same.
    fn fetch(&self, file: &str, progress: Report<'_>) -> Result<bool, HubError> {
        names::check_file(file)?;
        if self.has(file) {
            return Ok(true);
        }
        let (client, root) = (self.repository.client()?, &self.repository.root);
        let Some(remote) = self.find(client, file)? else { return Ok(false) };
        Download { client, name: file, remote: &remote, root, progress }.run()?;
        let up: PathBuf = file.split('/').map(|_| "..").chain([".."]).collect();
        cache::link(&self.folder().join(file), &up.join("blobs").join(&remote.etag))?;
        let _ = fs::remove_file(self.absence_mark(file));
        Ok(true)
    }

    /// Python believes a mark of absence for ever, so only a certain absence gets one.
    fn find(&self, client: &Client<'_>, file: &str) -> Result<Option<Remote>, HubError> {
        match client.find(&self.commit, file, Patience::Full)? {
            Lookup::Found(remote) => return Ok(Some(remote)),
            Lookup::Absent => {}
            Lookup::Unknown => {
                let list = || client.list(&self.commit, Patience::Brief).ok();
                let Some(files) = self.listing.get_or_init(list) else { return Ok(None) };
                if files.iter().any(|listed| listed == file) {
                    let url = format!("{file} of {}", self.repository.name);
                    let reason = "the server lists it, but answered with status 404".into();
                    return Err(HubError::Network { url, reason });
                }
            }
        }
        cache::write(&self.absence_mark(file), "")?;
        Ok(None)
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

    pub(super) fn has(&self, file: &str) -> bool {
        let path = self.folder().join(file);
        path.exists() && !cache::is_stray_page(&path, file)
    }

    fn absence_mark(&self, file: &str) -> PathBuf {
        self.repository.root.join(".no_exist").join(&self.commit).join(file)
    }

    fn lacks(&self, what: &str) -> HubError {
        HubError::NotFound(format!("{what} in {}", self.repository.name))
    }
}
