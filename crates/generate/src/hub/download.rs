//! Bringing a file into the cache, so that nothing half-written or wrong passes for whole.
//!
//! A blob grows under a lock as `ETAG.incomplete`, where a later run resumes it, and gets its name
//! only once its size and hash are right. Cluster file systems often have no locks, so every byte
//! is written at its own offset and nothing is truncated: two writers then do each other no harm.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use ring::digest;

use super::client::{Client, Part, Remote, ended_early};
use super::error::{cache, network};
use super::retry::{Failure, Patience, retry};
use super::{HubError, Progress, cache as files};

/// How often a lock is tried.
const LOCK_POLL: Duration = Duration::from_millis(200);
/// The holder of a lock may be silent for this many of the hub's timeouts, since it retries too.
const LOCK_PATIENCE: u32 = 4;
const BUFFER_BYTES: usize = 1 << 18;

pub(super) struct Download<'a> {
    pub(super) client: &'a Client<'a>,
    /// The file's path in the repository.
    pub(super) name: &'a str,
    pub(super) remote: &'a Remote,
    /// The repository's folder in the cache.
    pub(super) root: &'a Path,
    pub(super) progress: &'a mut dyn FnMut(Progress<'_>),
}

/// What a file of the right size turned out to be.
#[derive(PartialEq)]
enum Content {
    Right,
    Wrong,
    /// It has this Git hash, and its ETag looks like another. Some mirrors make up their ETags, so
    /// such a file is believed if it comes twice alike.
    Doubtful(String),
}

impl Download<'_> {
    /// Puts the file's content in `blobs`.
    pub(super) fn run(&mut self) -> Result<(), HubError> {
        let (root, blob) = (self.root, self.blob());
        let locks = root.with_file_name(".locks").join(root.file_name().unwrap_or_default());
        let lock = files::open(&locks.join(&self.remote.etag).with_added_extension("lock"))?;
        let is_ours = self.wait_for(&lock);
        if self.is_done() {
            return Ok(());
        } else if is_ours {
            return self.complete(&blob.with_added_extension("incomplete"));
        }
        tracing::warn!("another process began {} and got no further; downloading it", self.name);
        // That process may wake up and append to its file.
        let draft = files::draft_of(&blob);
        self.complete(&draft).inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    fn blob(&self) -> PathBuf {
        self.root.join("blobs").join(&self.remote.etag)
    }

    fn is_done(&self) -> bool {
        let has_size = fs::metadata(self.blob()).is_ok_and(|blob| blob.len() == self.remote.size);
        has_size && !files::is_stray_page(&self.blob(), self.name)
    }

    fn report(&mut self, done: u64) {
        let total = self.remote.size;
        (self.progress)(Progress { file: self.name, done: done.min(total), total });
    }

    /// Waits while the lock's holder makes progress. False if it stopped doing so.
    fn wait_for(&mut self, lock: &File) -> bool {
        let patience = self.client.hub().timeout.saturating_mul(LOCK_PATIENCE);
        let (mut seen, mut since) = (None, Instant::now());
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let latest = self.latest_write();
            if latest != seen {
                (seen, since) = (latest, Instant::now());
                self.report(latest.map_or(0, |(_, length)| length));
            } else if since.elapsed() > patience {
                return false;
            }
            thread::sleep(LOCK_POLL);
        }
        true
    }

    /// The time and length of the newest `ETAG.incomplete`, or Python's `ETAG.UUID.incomplete`.
    fn latest_write(&self) -> Option<(SystemTime, u64)> {
        let prefix = format!("{}.", self.remote.etag);
        let entries = fs::read_dir(self.root.join("blobs")).ok()?.flatten();
        let partial =
            entries.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix));
        let metadata = partial.filter_map(|file| file.metadata().ok());
        metadata.filter_map(|file| Some((file.modified().ok()?, file.len()))).max()
    }

    /// Fills `partial`, checks it and names it. What an earlier run left there may be wrong, so a
    /// failed check is followed by one download from the start.
    fn complete(&mut self, partial: &Path) -> Result<(), HubError> {
        let mut first = None;
        let file = loop {
            let mut file = files::open(partial)?;
            self.fill(&mut file, partial)?;
            let content = self.check(&mut file, partial).map_err(cache(partial))?;
            match content {
                Content::Right => break file,
                Content::Doubtful(_) if first.as_ref() == Some(&content) => break file,
                _ => fs::remove_file(partial).map_err(cache(partial))?,
            }
            if first.replace(content).is_some() {
                let reason = "what arrived does not have the file's size and hash";
                return Err(network(&self.remote.url, reason));
            }
        };
        file.sync_all().map_err(cache(partial))?;
        match fs::rename(partial, self.blob()) {
            // Without a lock, another writer may have got here first.
            Err(cause) if !self.is_done() => Err(cache(&self.blob())(cause)),
            _ => Ok(()),
        }
    }

    fn fill(&mut self, file: &mut File, path: &Path) -> Result<(), HubError> {
        let mut here = file.metadata().map_err(cache(path))?.len();
        while here < self.remote.size {
            let before = here;
            retry(self.client.hub(), Patience::Full, || {
                match self.resume(file, path, &mut here) {
                    // Only tries that bring nothing count.
                    Err(Failure::Passing { .. }) if here > before => Ok(()),
                    outcome => outcome,
                }
            })?;
        }
        Ok(())
    }

    /// Makes one request for the rest, and raises `here` as it arrives.
    fn resume(&mut self, file: &mut File, path: &Path, here: &mut u64) -> Result<(), Failure> {
        let remote = self.remote;
        let Part { mut bytes, start: mut done } = self.client.open(remote, *here)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        file.seek(SeekFrom::Start(done)).map_err(cache(path))?;
        self.report(done);
        while done < remote.size {
            let len = bytes.read(&mut buffer).map_err(|why| Failure::passing(&remote.url, why))?;
            if len == 0 {
                return Err(ended_early(remote, done));
            }
            file.write_all(&buffer[..len]).map_err(cache(path))?;
            done += len as u64;
            *here = done.max(*here);
            self.report(done);
        }
        Ok(())
    }

    fn check(&self, file: &mut File, path: &Path) -> io::Result<Content> {
        let Remote { etag, size, .. } = self.remote;
        if file.metadata()?.len() != *size || files::is_stray_page(path, self.name) {
            return Ok(Content::Wrong);
        }
        let is_hash =
            |bytes| etag.len() == 2 * bytes && etag.bytes().all(|b| b.is_ascii_hexdigit());
        if is_hash(digest::SHA256_OUTPUT_LEN) {
            let is_right = hash(&digest::SHA256, "", file)?.eq_ignore_ascii_case(etag);
            return Ok(if is_right { Content::Right } else { Content::Wrong });
        } else if !is_hash(digest::SHA1_OUTPUT_LEN) {
            return Ok(Content::Right);
        }
        let git = hash(&digest::SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {size}\0"), file)?;
        let is_right = git.eq_ignore_ascii_case(etag)
            || hash(&digest::SHA1_FOR_LEGACY_USE_ONLY, "", file)?.eq_ignore_ascii_case(etag);
        Ok(if is_right { Content::Right } else { Content::Doubtful(git) })
    }
}

/// The hash of `prefix` and the file, in hexadecimal.
fn hash(
    algorithm: &'static digest::Algorithm,
    prefix: &str,
    file: &mut File,
) -> io::Result<String> {
    let (mut hash, mut buffer) = (digest::Context::new(algorithm), vec![0; BUFFER_BYTES]);
    hash.update(prefix.as_bytes());
    file.rewind()?;
    while let len @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..len]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
