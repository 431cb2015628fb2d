//! The tensors of a folder's safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use headspan_files::{InputFile, MAX_JSON_BYTES, SafetensorsHeader};
use headspan_gguf::Encoding;
use safetensors::tensor::Dtype;
use serde::Deserialize;

use super::CheckpointError;
use super::error::{damaged, unreadable};
use super::stored::{Files, Stored};

pub(super) fn open(folder: &Path) -> Result<Files, CheckpointError> {
    let (mut files, mut tensors) = (Vec::new(), BTreeMap::new());
    for path in shard_paths(folder)? {
        let shard = InputFile::open(&path).map_err(unreadable(&path))?;
        let SafetensorsHeader { metadata, data_start, .. } =
            SafetensorsHeader::read(shard.reader(), shard.size(), MAX_JSON_BYTES)
                .map_err(unreadable(&path))?;
        for (name, info) in metadata.tensors() {
            let stored = Stored {
                file: files.len(),
                offset: data_start + info.data_offsets.0 as u64,
                encoding: match info.dtype {
                    Dtype::BF16 => Ok(Encoding::BF16),
                    Dtype::F16 => Ok(Encoding::F16),
                    Dtype::F32 => Ok(Encoding::F32),
                    other => Err(other.to_string()),
                },
                shape: info.shape.clone(),
                interleaved_head: None,
            };
            let name = name.strip_prefix("model.").unwrap_or(&name);
            if tensors.insert(name.to_owned(), stored).is_some() {
                return Err(damaged(&path, format!("`{name}` is stored twice")));
            }
        }
        files.push(shard);
    }
    Ok(Files { files, tensors })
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
