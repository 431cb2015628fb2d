//! Where a model comes from.

use std::path::{Path, PathBuf};

use headspan_generate::hub::{Hub, Progress};
use headspan_qwen3::{Checkpoint, Config};

use super::Error;

/// Where a model comes from.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum ModelSource {
    /// A folder as `transformers` saves it.
    Folder(PathBuf),
    /// A repository of the Hugging Face hub, through the cache that the environment names.
    Hub {
        /// Such as `Qwen/Qwen3-0.6B`.
        name: String,
        /// A branch, a tag or a commit.
        revision: String,
    },
    /// A shape with seeded random bf16 weights and no tokenizer, for benchmarks.
    Random(Config),
}

impl From<&str> for ModelSource {
    /// The `main` branch of a repository if `model` reads `OWNER/NAME` and is no path that exists.
    fn from(model: &str) -> Self {
        let is_name = |part: &str| part.starts_with(char::is_alphanumeric) && !part.contains('/');
        let is_repository = model.split_once('/').is_some_and(|(a, b)| is_name(a) && is_name(b));
        if is_repository && !Path::new(model).exists() {
            Self::Hub { name: model.into(), revision: "main".into() }
        } else {
            Self::Folder(model.into())
        }
    }
}

impl From<&String> for ModelSource {
    fn from(model: &String) -> Self {
        model.as_str().into()
    }
}

impl From<String> for ModelSource {
    fn from(model: String) -> Self {
        model.as_str().into()
    }
}

impl From<&Path> for ModelSource {
    fn from(folder: &Path) -> Self {
        Self::Folder(folder.into())
    }
}

impl From<PathBuf> for ModelSource {
    fn from(folder: PathBuf) -> Self {
        Self::Folder(folder)
    }
}

impl ModelSource {
    /// The model's shape. Of a repository, nothing but `config.json` is downloaded.
    pub fn config(&self) -> Result<Config, Error> {
        let path = match self {
            Self::Random(config) => return Ok(config.clone()),
            Self::Folder(folder) if folder.is_dir() => folder.join("config.json"),
            Self::Folder(other) => return Err(Error::NoFolder(other.clone())),
            Self::Hub { name, revision } => Hub::from_env().fetch_config(name, revision)?,
        };
        Ok(Config::read(path)?)
    }

    /// The checkpoint, and the folder that it is in.
    pub(super) fn open(
        &self,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<(Checkpoint, Option<PathBuf>), Error> {
        let folder = match self {
            Self::Random(config) => return Ok((Checkpoint::random(config.clone(), 0)?, None)),
            Self::Folder(folder) if folder.is_dir() => folder.clone(),
            Self::Folder(other) => return Err(Error::NoFolder(other.clone())),
            Self::Hub { name, revision } => {
                // A model that is not supported is refused before its weights are downloaded.
                self.config()?;
                Hub::from_env().fetch(name, revision, progress)?
            }
        };
        Ok((Checkpoint::open(&folder)?, Some(folder)))
    }
}
