//! Opening the files of a model's folder.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

/// The most JSON in one place. An index or a header takes about 130 bytes a tensor, which is 3 MB
/// for the most layers allowed.
pub(crate) const MAX_JSON_BYTES: u64 = 16 << 20;

/// Gives an ordinary file and its length. Opening a pipe would wait for ever.
pub(crate) fn open(path: &Path) -> io::Result<(File, u64)> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => Ok((File::open(path)?, found.len())),
        Ok(_) => Err(io::Error::other("it is not an ordinary file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_symlink() => {
            Err(io::Error::new(error.kind(), "it is a link to a file that is not there"))
        }
        Err(error) => Err(error),
    }
}

/// Reads UTF-8, or whatever a byte-order mark says.
pub(crate) fn read_json_text(path: &Path) -> io::Result<String> {
    let (file, len) = open(path)?;
    if len > MAX_JSON_BYTES {
        return Err(io::Error::other(format!("it has {len} bytes, over {MAX_JSON_BYTES}")));
    }
    let mut bytes = Vec::new();
    file.take(len).read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
