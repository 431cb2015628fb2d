//! The hub's requests about one repository.

use std::io::{Read, Take};

use serde::Deserialize;
use ureq::BodyReader;

use super::error::network;
use super::http::{Answer, Http};
use super::retry::{Failure, Patience, retry};
use super::{Hub, HubError, names};

/// A repository of 100,000 files is listed in about 10 MB.
const MAX_LISTING_BYTES: u64 = 64 << 20;
/// A longer path is left out of a list. macOS could not store it, and a split model's name is
/// copied for each of its parts.
const MAX_PATH_BYTES: usize = 1024;
const STRANGER: &str = "a login page or a firewall may stand in the way";

#[derive(Clone)]
pub(super) struct Client<'a> {
    http: Http<'a>,
    repository: &'a str,
}

/// A file on the hub.
pub(super) struct Remote {
    pub(super) url: String,
    pub(super) commit: String,
    /// Names the content: its SHA-256 for a large file, and its Git hash for a small one.
    pub(super) etag: String,
    pub(super) size: u64,
}

pub(super) enum Lookup {
    Found(Remote),
    /// The hub says that the commit has no such file.
    Absent,
    /// A 404 that says no more, as mirrors and failing proxies both send.
    Unknown,
}

/// A response's bytes, and where in the file they start.
pub(super) struct Part {
    pub(super) bytes: Take<BodyReader<'static>>,
    pub(super) start: u64,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub, repository: &'a str) -> Self {
        Self { http: Http::new(hub), repository }
    }

    pub(super) fn hub(&self) -> &'a Hub {
        self.http.hub
    }

    /// Describes a file that has to exist.
    pub(super) fn require(
        &self,
        revision: &str,
        file: &str,
        patience: Patience,
    ) -> Result<Remote, HubError> {
        let repository = self.repository;
        match self.find(revision, file, patience)? {
            Lookup::Found(remote) => Ok(remote),
            Lookup::Absent => Err(HubError::NotFound(format!("{file} in {repository}"))),
            Lookup::Unknown => Err(HubError::NotFound(format!(
                "model {repository} at the revision {revision}, or no {file} in it"
            ))),
        }
    }

    pub(super) fn find(
        &self,
        revision: &str,
        file: &str,
        patience: Patience,
    ) -> Result<Lookup, HubError> {
        let path: Vec<_> = file.split('/').map(names::encode).collect();
        let (revision_segment, path) = (names::encode(revision), path.join("/"));
        let url = self.url(&format!("{}/resolve/{revision_segment}/{path}", self.repository));
        let ask = || {
            let answer = self.http.head(&url)?;
            match (answer.status(), answer.header("x-error-code")) {
                (404, Some("EntryNotFound")) => Ok(Lookup::Absent),
                (404, Some(_)) => Err(self.no_model(revision).into()),
                (404, None) => Ok(Lookup::Unknown),
                _ => Ok(Lookup::Found(describe(&url, &answer)?)),
            }
        };
        match retry(self.hub(), patience, ask)? {
            // Once may be a hiccup.
            Lookup::Unknown => retry(self.hub(), patience, ask),
            known => Ok(known),
        }
    }

    /// The paths of all files, in order.
    pub(super) fn list(&self, revision: &str, patience: Patience) -> Result<Vec<String>, HubError> {
        #[derive(Deserialize)]
        struct Model {
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let segment = names::encode(revision);
        let url = self.url(&format!("api/models/{}/revision/{segment}", self.repository));
        let json = retry(self.hub(), patience, || {
            let answer = self.http.get(&url, None)?;
            if answer.status() == 404 {
                return Err(self.no_model(revision).into());
            }
            let body = answer.response.into_body().into_with_config().limit(MAX_LISTING_BYTES);
            body.read_to_vec().map_err(|error| Failure::passing(&url, error))
        })?;
        let model: Model = serde_json::from_slice(&json)
            .map_err(|_| network(&url, format!("it is no list of files: {STRANGER}")))?;
        let mut files: Vec<_> = model.siblings.into_iter().map(|file| file.rfilename).collect();
        files.retain(|name| name.len() <= MAX_PATH_BYTES);
        files.sort();
        Ok(files)
    }

    /// Makes one request for the bytes after the first `from`. They start at 0 instead if the
    /// server cannot resume.
    pub(super) fn open(&self, remote: &Remote, from: u64) -> Result<Part, Failure> {
        let Remote { url, size, .. } = remote;
        let answer = self.http.get(url, (from > 0).then(|| format!("bytes={from}-")).as_deref())?;
        let start = match (answer.status(), answer.header("content-range")) {
            (200, _) => Some(0),
            (206, None) => Some(from),
            (206, Some(sent)) => first_byte(sent).filter(|start| *start <= from),
            (status, _) => {
                let reason = format!("the server answered with status {status}");
                return Err(Failure::passing(url, reason));
            }
        };
        let start = start.ok_or_else(|| network(url, "the server sent another range"))?;
        let length = answer.header("content-length").and_then(|length| length.parse().ok());
        if answer.status() == 200 && length.is_some_and(|length: u64| length != *size) {
            let reason = format!("what came does not have the file's size: {STRANGER}");
            return Err(Failure::passing(url, reason));
        }
        Ok(Part { bytes: answer.response.into_body().into_reader().take(size - start), start })
    }

    fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.hub().endpoint.trim_end_matches('/'))
    }

    fn no_model(&self, revision: &str) -> HubError {
        let token = self.hub().token_source().map(|source| format!(" ({source})"));
        let (repository, token) = (self.repository, token.unwrap_or_default());
        HubError::NotFound(format!("model {repository} at the revision {revision}{token}"))
    }
}

fn describe(url: &str, answer: &Answer) -> Result<Remote, HubError> {
    let commit = answer.hub_header("x-repo-commit").filter(|commit| names::is_commit(commit));
    let commit =
        commit.ok_or_else(|| network(url, format!("the server named no commit: {STRANGER}")))?;
    // The `linked` headers describe the file, and on a redirect the plain ones do not.
    let either = |linked, plain| {
        answer.hub_header(linked).or(answer.header(plain).filter(|_| answer.status() == 200))
    };
    let etag = either("x-linked-etag", "etag").unwrap_or_default();
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    if etag.contains('/') || names::check(etag).is_err() {
        return Err(network(url, "the server sent no usable ETag"));
    }
    let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
    // Without it, a dropped connection could pass for the end of the file.
    let size = size.ok_or_else(|| network(url, "the server did not say how large it is"))?;
    Ok(Remote { url: url.into(), commit: commit.into(), etag: etag.into(), size })
}

/// Reads `bytes FIRST-LAST/SIZE`.
fn first_byte(content_range: &str) -> Option<u64> {
    content_range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

pub(super) fn ended_early(remote: &Remote, done: u64) -> Failure {
    Failure::passing(&remote.url, format!("it ended at {done} of {} bytes", remote.size))
}
