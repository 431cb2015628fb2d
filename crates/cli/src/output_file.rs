//! Output files that appear whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;

use crate::signals::RemoveOnSignal;

/// A file under a hidden name, which [`commit`](Self::commit) moves into place. Dropping it or
/// Ctrl-C removes it, and leaves any earlier file at the destination as it was.
pub(crate) struct OutputFile {
    writer: BufWriter<File>,
    destination: PathBuf,
    /// `None` for a pipe or a device, which cannot be replaced and is written directly.
    draft: Option<(TempPath, RemoveOnSignal)>,
}

impl OutputFile {
    /// Call this before the work, so that a wrong path fails early.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Self::open(path).with_context(|| cannot_write(path))
    }

    fn open(path: &Path) -> io::Result<Self> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            let writer = BufWriter::new(File::options().write(true).open(path)?);
            return Ok(Self { writer, destination: path.into(), draft: None });
        }
        // Replace what a symbolic link points to, not the link.
        let destination = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = destination.parent().unwrap_or(&destination);
        // A missing folder is reported here, without the draft's name in the message.
        fs::metadata(folder)?;
        let (file, draft) = tempfile::Builder::new()
            .prefix(".headspan-")
            .suffix(".incomplete")
            .permissions(existing.map_or(Permissions::from_mode(0o666), |old| old.permissions()))
            .tempfile_in(folder)?
            .into_parts();
        let guard = RemoveOnSignal::new(&draft)?;
        Ok(Self { writer: BufWriter::new(file), destination, draft: Some((draft, guard)) })
    }

    /// Lets everyone run it, unless it is a pipe or a device.
    pub(crate) fn make_executable(&self) -> Result<()> {
        if self.draft.is_none() {
            return Ok(());
        }
        let changed = self.writer.get_ref().set_permissions(Permissions::from_mode(0o755));
        changed.with_context(|| format!("cannot make {} executable", self.destination.display()))
    }

    /// Gives the finished file its name.
    pub(crate) fn commit(self) -> Result<()> {
        Self::commit_all(vec![self])
    }

    /// Gives files that belong together their names, once the disk has taken all of them.
    pub(crate) fn commit_all(mut files: Vec<Self>) -> Result<()> {
        for file in &mut files {
            file.store().with_context(|| cannot_write(&file.destination))?;
        }
        files.into_iter().try_for_each(|Self { destination, draft, .. }| {
            let Some((draft, _guard)) = draft else { return Ok(()) };
            let renamed = draft.persist(&destination).map_err(|failure| failure.error);
            renamed.with_context(|| cannot_write(&destination))
        })
    }

    fn store(&mut self) -> io::Result<()> {
        self.writer.flush()?;
        if self.draft.is_some() { self.writer.get_ref().sync_all() } else { Ok(()) }
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", cannot_write(&self.destination)))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_commit_replaces_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("result");
        fs::write(&path, "old").unwrap();
        for (commit, expected) in [(false, "old"), (true, "new")] {
            let mut file = OutputFile::create(&path).unwrap();
            file.write_all(b"new").unwrap();
            if commit {
                file.commit().unwrap()
            } else {
                drop(file)
            }
            assert_eq!(fs::read_to_string(&path).unwrap(), expected);
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}
