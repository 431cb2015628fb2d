//! Reading a file of a model's folder, which may be absent but not wrong.

use std::path::Path;
use std::{fs, io};

use serde::de::DeserializeOwned;

use crate::Error;

/// Settings that list tens of thousands of added tokens reach about 10 MB.
const MAX_JSON_BYTES: u64 = 16 << 20;

pub(crate) fn json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let parse = |text: String| serde_json::from_str(&text).map_err(|e| Error::damaged(path, e));
    text(path, MAX_JSON_BYTES)?.map(parse).transpose()
}

/// Reads UTF-8, or whatever a byte-order mark says.
pub(crate) fn text(path: &Path, max_bytes: u64) -> Result<Option<String>, Error> {
    let bytes = bytes(path, max_bytes).map_err(|cause| Error::Read { path: path.into(), cause });
    let Some(bytes) = bytes? else { return Ok(None) };
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(Some(text.into_owned())),
        (_, encoding, true) => Err(Error::damaged(path, format!("it is not {}", encoding.name()))),
    }
}

fn bytes(path: &Path, max: u64) -> io::Result<Option<Vec<u8>>> {
    let refusal = match fs::metadata(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) if path.is_symlink() => "it is a link to a file that is not there".into(),
        Err(_) => return Ok(None),
        // Opening a pipe would wait for ever.
        Ok(found) if !found.is_file() => "it is not an ordinary file".into(),
        Ok(found) if found.len() > max => format!("it has {} bytes, over {max}", found.len()),
        Ok(_) => match fs::read(path)? {
            bytes if !bytes.starts_with(b"version https://git-lfs") => return Ok(Some(bytes)),
            _ => "it is a Git LFS pointer: fetch it with `git lfs pull`".to_owned(),
        },
    };
    Err(io::Error::other(refusal))
}
