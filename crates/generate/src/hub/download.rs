//! Writing to the cache, so that nothing half-written passes for whole.
//!
//! A blob grows under a lock as `ETAG.incomplete`, where a later run resumes it, and gets its name
//! only once its size and hash are right. Cluster file systems often have no locks, so every byte
//! is written at its own offset and nothing is truncated: two writers then do each other no harm.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use ring::digest;

use super::HubError;
use super::client::{Client, Remote, network};

/// Tries in a row that bring no new byte, before a download is given up.
const MAX_FAILURES: u32 = 3;
const PAUSE: Duration = Duration::from_millis(200);
const BUFFER_BYTES: usize = 1 << 18;

/// Puts a file's content in `blobs`, under the repository's folder `root`.
pub(super) fn blob(
    client: &Client,
    remote: &Remote,
    root: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<(), HubError> {
    let blob = root.join("blobs").join(&remote.etag);
    let partial = blob.with_added_extension("incomplete");
    let locks = root.with_file_name(".locks").join(root.file_name().unwrap_or_default());
    let lock_path = locks.join(&remote.etag).with_added_extension("lock");
    let lock = open(&lock_path)?;
    let patience = client.hub.timeout.saturating_mul(MAX_FAILURES + 1);
    wait_for(&lock, &partial, patience, progress).map_err(cache(&lock_path))?;
    if blob.exists() {
        return Ok(());
    }

    let mut file = open(&partial)?;
    let mut here = file.metadata().map_err(cache(&partial))?.len();
    let mut failures = 0;
    while here < remote.size {
        let before = here;
        match resume(client, remote, (&file, &partial), &mut here, progress) {
            Err(HubError::Network { .. }) if here > before => failures = 0,
            Err(HubError::Network { .. }) if failures + 1 < MAX_FAILURES => failures += 1,
            outcome => outcome?,
        }
        thread::sleep(PAUSE * failures);
    }
    if !has_content(&mut file, remote).map_err(cache(&partial))? {
        fs::remove_file(&partial).map_err(cache(&partial))?;
        return Err(network(&remote.url, "what arrived does not have the file's size and hash"));
    }
    file.sync_all().map_err(cache(&partial))?;
    // Without a lock, another writer may have got here first.
    if !blob.exists()
        && let Err(cause) = fs::rename(&partial, &blob)
        && !blob.exists()
    {
        return Err(cache(&blob)(cause));
    }
    Ok(())
}

/// Waits for as long as the process that holds the lock makes progress.
fn wait_for(
    lock: &File,
    partial: &Path,
    patience: Duration,
    progress: &mut dyn FnMut(u64),
) -> io::Result<()> {
    let (mut seen, mut since) = (0, Instant::now());
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        if length(partial) > seen {
            (seen, since) = (length(partial), Instant::now());
            progress(seen);
        } else if since.elapsed() > patience {
            return Err(io::Error::other("another process holds this lock, and has stalled"));
        }
        thread::sleep(PAUSE);
    }
    Ok(())
}

/// Makes one request for the rest, and raises `here` as it arrives.
fn resume(
    client: &Client,
    remote: &Remote,
    (file, path): (&File, &Path),
    here: &mut u64,
    progress: &mut dyn FnMut(u64),
) -> Result<(), HubError> {
    let Remote { url, size, .. } = remote;
    let (body, mut done) = client.open(url, *here)?;
    let (mut body, mut buffer) = (body.take(size - done), vec![0; BUFFER_BYTES]);
    progress(done);
    while done < *size {
        let len = body.read(&mut buffer).map_err(|error| network(url, error))?;
        if len == 0 {
            return Err(network(url, format!("it ended at {done} of {size} bytes")));
        }
        file.write_all_at(&buffer[..len], done).map_err(cache(path))?;
        done += len as u64;
        *here = done.max(*here);
        progress(done);
    }
    Ok(())
}

fn has_content(file: &mut File, remote: &Remote) -> io::Result<bool> {
    if file.metadata()?.len() != remote.size {
        return Ok(false);
    }
    if remote.etag.len() != 2 * digest::SHA256_OUTPUT_LEN {
        return Ok(true);
    }
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut buffer = vec![0; BUFFER_BYTES];
    while let len @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..len]);
    }
    let hex: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(hex == remote.etag)
}

pub(super) fn write(path: &Path, text: &str) -> Result<(), HubError> {
    replace(path, |draft| fs::write(draft, text))
}

/// Makes `path` a link to `target`, which is relative to its folder.
pub(super) fn link(path: &Path, target: &str) -> Result<(), HubError> {
    replace(path, |draft| {
        // Some file systems have no links.
        std::os::unix::fs::symlink(target, draft)
            .or_else(|_| fs::copy(path.with_file_name(target), draft).map(drop))
    })
}

/// Other ranks may be doing the same, so each has a draft of its own.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), HubError> {
    let draft =
        path.with_added_extension(format!("{:x}.incomplete", RandomState::new().hash_one(0)));
    let made = make_folder_of(path).and_then(|()| make(&draft));
    made.and_then(|()| fs::rename(&draft, path)).map_err(|cause| {
        let _ = fs::remove_file(&draft);
        cache(path)(cause)
    })
}

fn open(path: &Path) -> Result<File, HubError> {
    let open = |()| File::options().read(true).write(true).create(true).truncate(false).open(path);
    make_folder_of(path).and_then(open).map_err(cache(path))
}

fn make_folder_of(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

fn cache(path: &Path) -> impl FnOnce(io::Error) -> HubError {
    move |cause| HubError::Cache { path: path.into(), cause }
}
