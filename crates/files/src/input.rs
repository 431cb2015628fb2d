//! An ordinary file that stays as it was when it was opened.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::Error;

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// An ordinary file, open for reading. Threads may read from it at once.
#[derive(Debug, Clone)]
pub struct InputFile {
    path: PathBuf,
    file: Arc<File>,
    opened: Version,
}

/// What a write changes. Replacing or deleting the file's name does not, and does no harm.
#[derive(Debug, Clone, PartialEq)]
struct Version {
    size: u64,
    modified: Option<SystemTime>,
}

impl Version {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { size: metadata.len(), modified: metadata.modified().ok() })
    }
}

impl InputFile {
    /// Opens a file, through any links.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let refusal = match fs::metadata(path) {
            Ok(found) if found.is_file() => None,
            // Opening a pipe would wait for ever.
            Ok(_) => Some(io::Error::other("it is not an ordinary file")),
            Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_symlink() => {
                Some(io::Error::new(error.kind(), "it is a link to a file that is not there"))
            }
            Err(error) => Some(error),
        };
        let file = refusal.map_or_else(|| File::open(path), Err)?;
        let input = Self { path: path.into(), opened: Version::of(&file)?, file: file.into() };
        let mut start = [0; LFS_POINTER.len()];
        if input.size() >= start.len() as u64 {
            input.read_at(0, &mut start)?;
        }
        if start == LFS_POINTER { Err(Error::LfsPointer) } else { Ok(input) }
    }

    /// Like [`open`](Self::open), for a file that may be absent. A broken link is still an error.
    pub fn open_optional(path: impl AsRef<Path>) -> Result<Option<Self>, Error> {
        match path.as_ref().symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            _ => Self::open(path).map(Some),
        }
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.opened.size
    }

    /// Fills `out` from `offset` on. This fails if the file has been written to since it was
    /// opened, so that two reads never give parts of two versions.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        let outcome = read_exact_at(&self.file, offset, out);
        // A write stamps the file before it stores its bytes, so the check comes second.
        if Version::of(&self.file)? == self.opened { Ok(outcome?) } else { Err(Error::Changed) }
    }

    /// An unbuffered reader from the first byte on, with the check of [`read_at`](Self::read_at).
    pub fn reader(&self) -> impl Read + use<> {
        Reader { input: self.clone(), offset: 0 }
    }

    /// The whole text, in UTF-8 or whatever a byte-order mark says.
    pub fn text(&self, max_bytes: u64) -> Result<String, Error> {
        let size = self.size();
        if size > max_bytes {
            return Err(io::Error::other(format!("it has {size} bytes, over {max_bytes}")).into());
        }
        let mut bytes = vec![0; size as usize];
        self.read_at(0, &mut bytes)?;
        match encoding_rs::UTF_8.decode(&bytes) {
            (text, _, false) => Ok(text.into_owned()),
            (_, encoding, true) => Err(Error::Damaged(format!("it is not {}", encoding.name()))),
        }
    }
}

struct Reader {
    input: InputFile,
    offset: u64,
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = (self.input.size() - self.offset).min(out.len() as u64);
        self.input.read_at(self.offset, &mut out[..len as usize])?;
        self.offset += len;
        Ok(len as usize)
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match std::os::windows::fs::FileExt::seek_read(
            file,
            &mut out[done..],
            offset + done as u64,
        )? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}
