//! Reading the start of a file without storing it.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::HubError;
use super::client::{Client, Part, Remote, ended_early};
use super::error::cache;
use super::retry::{Failure, Patience, retry};

/// A file's bytes from the first on, from [`Hub::open_file`](super::Hub::open_file). It is not
/// buffered.
pub struct FileStream<'a> {
    size: u64,
    source: Source<'a>,
}

enum Source<'a> {
    Cached(File),
    Remote(Box<Connection<'a>>),
}

struct Connection<'a> {
    client: Client<'a>,
    remote: Remote,
    position: u64,
    /// The response in progress, until it fails.
    part: Option<Part>,
}

impl<'a> FileStream<'a> {
    pub(super) fn cached(path: &Path) -> Result<Self, HubError> {
        let file = File::open(path).map_err(cache(path))?;
        Ok(Self { size: file.metadata().map_err(cache(path))?.len(), source: Source::Cached(file) })
    }

    pub(super) fn remote(client: Client<'a>, remote: Remote) -> Self {
        let size = remote.size;
        let connection = Connection { client, remote, position: 0, part: None };
        Self { size, source: Source::Remote(Box::new(connection)) }
    }

    /// The length of the whole file.
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl Connection<'_> {
    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        let broken = |error| Failure::passing(&self.remote.url, error);
        let mut part = match self.part.take() {
            Some(part) => part,
            None => {
                let mut part = self.client.open(&self.remote, self.position)?;
                let mut repeated = part.bytes.by_ref().take(self.position - part.start);
                io::copy(&mut repeated, &mut io::sink()).map_err(broken)?;
                part
            }
        };
        let len = part.bytes.read(buffer).map_err(broken)?;
        if len == 0 {
            return Err(ended_early(&self.remote, self.position));
        }
        self.position += len as u64;
        self.part = Some(part);
        Ok(len)
    }
}

impl Read for FileStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.source {
            Source::Cached(file) => file.read(buffer),
            Source::Remote(open) if buffer.is_empty() || open.position == self.size => Ok(0),
            Source::Remote(open) => {
                let hub = open.client.hub();
                retry(hub, Patience::Full, || open.try_read(buffer)).map_err(io::Error::other)
            }
        }
    }
}

impl fmt::Debug for FileStream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStream").field("size", &self.size).finish_non_exhaustive()
    }
}
