//! Small changes to the cache, each made whole or not at all.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use super::HubError;
use super::error::cache;

pub(super) fn write(path: &Path, text: &str) -> Result<(), HubError> {
    replace(path, |draft| fs::write(draft, text))
}

/// Makes `path` a link to `target`, which is relative to its folder.
pub(super) fn link(path: &Path, target: &Path) -> Result<(), HubError> {
    replace(path, |draft| {
        // Some file systems have no links.
        symlink(target, draft).or_else(|_| fs::copy(path.with_file_name(target), draft).map(drop))
    })
}

/// A name beside `path` that no other process has.
pub(super) fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension(format!("{:x}.incomplete", RandomState::new().hash_one(0)))
}

fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), HubError> {
    let draft = draft_of(path);
    let made = make_folder_of(path).and_then(|()| make(&draft));
    made.and_then(|()| fs::rename(&draft, path)).map_err(|cause| {
        let _ = fs::remove_file(&draft);
        cache(path)(cause)
    })
}

/// Opens a file to read and write, keeping what it holds.
pub(super) fn open(path: &Path) -> Result<File, HubError> {
    let open = |()| File::options().read(true).write(true).create(true).truncate(false).open(path);
    make_folder_of(path).and_then(open).map_err(cache(path))
}

fn make_folder_of(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Whether `path` holds a web page, though `name` is not that of one. A login page gets into a
/// cache that way, through any client that checks no hash.
pub(super) fn is_stray_page(path: &Path, name: &str) -> bool {
    let mut start = Vec::new();
    if name.ends_with(".html") || !path.is_file() {
        return false;
    }
    let _ = File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
    let start = start.trim_ascii_start().to_ascii_lowercase();
    let is_page = start.starts_with(b"<!doctype html") || start.starts_with(b"<html");
    is_page || name.ends_with(".json") && start.starts_with(b"<")
}
