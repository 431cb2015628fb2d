//! Where each tensor lies in a folder's safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use headspan_files::{InputFile, MAX_JSON_BYTES, SafetensorsHeader};
use headspan_tensor::DType;
use safetensors::tensor::Dtype;
use serde::Deserialize;

use super::CheckpointError;

#[derive(Debug)]
pub(super) struct Files(HashMap<String, Stored>);

#[derive(Debug)]
pub(super) struct Stored {
    shard: Arc<InputFile>,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Files {
    pub(super) fn open(folder: &Path) -> Result<Self, CheckpointError> {
        let mut tensors = HashMap::new();
        for path in shard_paths(folder)? {
            let shard = Arc::new(InputFile::open(&path).map_err(unreadable(&path))?);
            let SafetensorsHeader { metadata, data_start, .. } =
                SafetensorsHeader::read(shard.reader(), shard.size(), MAX_JSON_BYTES)
                    .map_err(unreadable(&path))?;
            for (name, info) in metadata.tensors() {
                let stored = Stored {
                    shard: shard.clone(),
                    offset: data_start + info.data_offsets.0 as u64,
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                };
                let name = name.strip_prefix("model.").unwrap_or(&name);
                if tensors.insert(name.to_owned(), stored).is_some() {
                    return Err(damaged(&path, format!("`{name}` is stored twice")));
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
        self.shard.read_at(self.offset + offset as u64, out).map_err(unreadable(self.shard.path()))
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
    let text = InputFile::open(&index)
        .and_then(|file| file.text(MAX_JSON_BYTES))
        .map_err(unreadable(&index))?;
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

fn unreadable(path: &Path) -> impl FnOnce(headspan_files::Error) -> CheckpointError {
    use headspan_files::Error;
    move |error| match error {
        Error::LfsPointer => CheckpointError::LfsPointer(path.into()),
        Error::CutOff { expected, actual } => {
            CheckpointError::CutOff { path: path.into(), expected, actual }
        }
        Error::LongHeader { max, .. } => damaged(
            path,
            format!(
                "it does not start as a safetensors file does, or its header has over {max} bytes"
            ),
        ),
        Error::Damaged(reason) => damaged(path, reason),
        other => CheckpointError::Read { path: path.into(), cause: other.into() },
    }
}

fn damaged(path: &Path, reason: impl ToString) -> CheckpointError {
    CheckpointError::Damaged { path: path.into(), reason: reason.to_string() }
}
