//! Where each tensor lies in a folder's safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use headspan_tensor::DType;
use safetensors::tensor::{Dtype, Metadata};
use serde::Deserialize;

use super::CheckpointError;
use crate::config::file::{MAX_JSON_BYTES, open, read_json_text};

/// A file starts with the length of its header, in this many bytes.
const LENGTH_BYTES: u64 = 8;

#[derive(Debug)]
pub(super) struct Files(HashMap<String, Stored>);

#[derive(Debug)]
pub(super) struct Stored {
    shard: Arc<Shard>,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

#[derive(Debug)]
struct Shard {
    path: PathBuf,
    file: File,
}

impl Files {
    pub(super) fn open(folder: &Path) -> Result<Self, CheckpointError> {
        let mut tensors = HashMap::new();
        for path in shard_paths(folder)? {
            let (file, len) = open(&path).map_err(unreadable(&path))?;
            let shard = Arc::new(Shard { path, file });
            let (header, data_start) = shard.header(len)?;
            for (name, info) in header.tensors() {
                let stored = Stored {
                    shard: shard.clone(),
                    offset: data_start + info.data_offsets.0 as u64,
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                };
                let name = name.strip_prefix("model.").unwrap_or(&name);
                if tensors.insert(name.to_owned(), stored).is_some() {
                    return Err(damaged(&shard.path, format!("`{name}` is stored twice")));
                }
            }
        }
        Ok(Self(tensors))
    }

    pub(super) fn get(&self, name: &str) -> Option<&Stored> {
        self.0.get(name)
    }
}

impl Stored {
    pub(super) fn check(&self, name: &str, shape: &[usize]) -> Result<DType, CheckpointError> {
        let name = name.to_owned();
        let dtype = match self.dtype {
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            other => return Err(CheckpointError::DType { name, dtype: other.to_string() }),
        };
        if self.shape != shape {
            let (expected, actual) = (shape.to_vec(), self.shape.clone());
            return Err(CheckpointError::Shape { name, expected, actual });
        }
        Ok(dtype)
    }

    pub(super) fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), CheckpointError> {
        self.shard.read(self.offset + offset as u64, out)
    }
}

impl Shard {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), CheckpointError> {
        self.file.read_exact_at(out, offset).map_err(unreadable(&self.path))
    }

    /// The header, and where the data starts. Every tensor that it lists lies inside the file.
    fn header(&self, actual: u64) -> Result<(Metadata, u64), CheckpointError> {
        let reaches = |expected: u64| match expected <= actual {
            true => Ok(()),
            false => Err(CheckpointError::CutOff { path: self.path.clone(), expected, actual }),
        };
        reaches(LENGTH_BYTES)?;
        let mut length = [0; LENGTH_BYTES as usize];
        self.read(0, &mut length)?;
        if &length == b"version " {
            return Err(CheckpointError::LfsPointer(self.path.clone()));
        }
        let length = u64::from_le_bytes(length);
        if length > MAX_JSON_BYTES {
            let reason = format!(
                "it does not start as a safetensors file does, \
                or its header has over {MAX_JSON_BYTES} bytes"
            );
            return Err(damaged(&self.path, reason));
        }
        let data_start = LENGTH_BYTES + length;
        reaches(data_start)?;
        let mut text = vec![0; length as usize];
        self.read(LENGTH_BYTES, &mut text)?;
        // Parsing checks that the tensors follow one another and match their shapes.
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| damaged(&self.path, format!("in its header, {error}")))?;
        reaches(data_start.saturating_add(header.data_len() as u64))?;
        Ok((header, data_start))
    }
}

fn shard_paths(folder: &Path) -> Result<BTreeSet<PathBuf>, CheckpointError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }

    let single = folder.join("model.safetensors");
    let index = folder.join("model.safetensors.index.json");
    // A broken link counts, so that the error is about it.
    let is_listed = |path: &Path| path.symlink_metadata().is_ok();
    if is_listed(&single) {
        return Ok([single].into());
    }
    if !is_listed(&index) {
        return Err(CheckpointError::NoWeights(folder.into()));
    }
    let text = read_json_text(&index).map_err(unreadable(&index))?;
    let Index { weight_map } = serde_json::from_str(&text).map_err(|e| damaged(&index, e))?;
    let locate = |shard: PathBuf| {
        if shard.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            Ok(folder.join(shard))
        } else {
            Err(damaged(&index, format!("`{}` is outside the model's folder", shard.display())))
        }
    };
    weight_map.into_values().map(locate).collect()
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> CheckpointError {
    move |cause| CheckpointError::Read { path: path.into(), cause }
}

fn damaged(path: &Path, reason: impl ToString) -> CheckpointError {
    CheckpointError::Damaged { path: path.into(), reason: reason.to_string() }
}
