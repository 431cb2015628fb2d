//! Reading a file of a model's folder, which may be absent but not wrong.

use std::path::Path;

use headspan_files::{InputFile, MAX_JSON_BYTES};
use serde::de::DeserializeOwned;

use crate::Error;

pub(crate) fn json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let parse = |text: String| serde_json::from_str(&text).map_err(|e| Error::damaged(path, e));
    text(path, MAX_JSON_BYTES)?.map(parse).transpose()
}

pub(crate) fn text(path: &Path, max_bytes: u64) -> Result<Option<String>, Error> {
    let read = || InputFile::open_optional(path)?.map(|file| file.text(max_bytes)).transpose();
    read().map_err(|error| unreadable(path, error))
}

pub(crate) fn unreadable(path: &Path, error: headspan_files::Error) -> Error {
    match error {
        headspan_files::Error::Damaged(reason) => Error::damaged(path, reason),
        other => Error::Read { path: path.into(), cause: other.into() },
    }
}
