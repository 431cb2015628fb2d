//! Where a model comes from.

mod address;
mod repository;
mod variant;

use std::fs;
use std::path::{Path, PathBuf};

use headspan_files::InputFile;
use headspan_generate::TextFiles;
use headspan_generate::hub::Progress;
use headspan_gguf::Gguf;
use headspan_qwen3::{Checkpoint, CheckpointError, Config};

use self::address::Address;
use self::repository::Repository;
use super::Error;

/// Where a model comes from.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum ModelSource {
    /// A folder as `transformers` saves it, a GGUF file, or a folder that holds one GGUF model.
    Folder(PathBuf),
    /// A repository of the Hugging Face hub, through the cache that the environment names.
    Hub {
        /// Such as `Qwen/Qwen3-0.6B`. A colon and a quantisation or a path choose a GGUF file, as
        /// in `Qwen/Qwen3-4B-GGUF:Q4_K_M`.
        name: String,
        /// A branch, a tag or a commit.
        revision: String,
    },
    /// A shape with seeded random bf16 weights and no tokenizer, for benchmarks.
    Random(Config),
}

impl From<&str> for ModelSource {
    /// A path that exists, or else a repository if `model` is its address or reads `OWNER/NAME`.
    fn from(model: &str) -> Self {
        let is_name = |part: &str| part.starts_with(char::is_alphanumeric) && !part.contains('/');
        let name = model.split(':').next().unwrap_or(model);
        let is_repository = name.split_once('/').is_some_and(|(a, b)| is_name(a) && is_name(b));
        match Address::parse(model) {
            _ if Path::new(model).exists() => Self::Folder(model.into()),
            Some(Address { name, revision }) => Self::Hub { name, revision },
            None if is_repository && !name.ends_with(".gguf") => {
                Self::Hub { name: model.into(), revision: "main".into() }
            }
            None => Self::Folder(model.into()),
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

/// What can be known of a model without its weights.
#[derive(Debug)]
pub enum Outline {
    /// Its shape alone.
    Shape(Config),
    /// The type of each tensor too.
    Tensors(Checkpoint),
}

impl Outline {
    fn of_gguf(header: &Gguf) -> Result<Self, Error> {
        Ok(Self::Tensors(Checkpoint::without_weights(header)?))
    }

    /// The tensors, if they are known. They may have no weights to read.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        match self {
            Self::Shape(_) => None,
            Self::Tensors(checkpoint) => Some(checkpoint),
        }
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        match self {
            Self::Shape(config) => config,
            Self::Tensors(checkpoint) => checkpoint.config(),
        }
    }
}

impl ModelSource {
    /// The model's shape. Of a repository, only `config.json` or a GGUF header is downloaded.
    pub fn config(&self) -> Result<Config, Error> {
        Ok(self.outline()?.config().clone())
    }

    /// Like [`config`](Self::config), and also takes the path of a `config.json`.
    #[doc(hidden)]
    pub fn outline(&self) -> Result<Outline, Error> {
        match self {
            Self::Random(config) => Ok(Outline::Shape(config.clone())),
            Self::Hub { name, revision } => Repository::new(name, revision).outline(),
            Self::Folder(path) if path.is_file() && !is_gguf(path) => {
                Ok(Outline::Shape(Config::read(path)?))
            }
            Self::Folder(path) => match locate(path)? {
                folder if folder.is_dir() => {
                    Ok(Outline::Shape(Config::read(folder.join("config.json"))?))
                }
                file => Ok(Outline::Tensors(Checkpoint::open(file)?)),
            },
        }
    }

    /// The tokenizer and the chat template, for which no weights are downloaded.
    pub fn text_files(&self, progress: &mut dyn FnMut(Progress<'_>)) -> Result<TextFiles, Error> {
        match self {
            Self::Random(_) => Ok(TextFiles::default()),
            Self::Folder(path) => Ok(TextFiles::read(locate(path)?)?),
            Self::Hub { name, revision } => Repository::new(name, revision).text_files(progress),
        }
    }

    /// The checkpoint, and the folder or the GGUF file that it is in.
    pub(super) fn open(
        &self,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<(Checkpoint, Option<PathBuf>), Error> {
        let path = match self {
            Self::Random(config) => return Ok((Checkpoint::random(config.clone(), 0)?, None)),
            Self::Folder(path) => locate(path)?,
            Self::Hub { name, revision } => Repository::new(name, revision).fetch(progress)?,
        };
        let checkpoint = Checkpoint::open(&path)?;
        if path.is_file() {
            // The tokenizer is built while the weights load, and its error would wait for them.
            TextFiles::check_gguf(&Gguf::open(&path).map_err(CheckpointError::from)?)?;
        }
        Ok((checkpoint, Some(path)))
    }
}

/// The folder of `transformers` or the GGUF file that a path stands for.
fn locate(path: &Path) -> Result<PathBuf, Error> {
    if !path.is_dir() {
        return if is_gguf(path) { Ok(path.into()) } else { Err(Error::NoFolder(path.into())) };
    }
    // A folder that cannot be listed may still have files that open.
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let mut files: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    files.sort();
    match variant::models(&files)[..] {
        _ if files.iter().any(|file| is_safetensors_name(file)) => Ok(path.into()),
        // Opening a later part of a split model says that the first is missing.
        [] => Ok(files
            .iter()
            .find(|file| Gguf::part_names(file).is_empty())
            .map_or(path.into(), |part| path.join(part))),
        [only] => Ok(path.join(only)),
        ref models => Err(Error::GgufChoice {
            place: path.display().to_string(),
            tag: None,
            models: models.iter().map(|&name| name.into()).collect(),
        }),
    }
}

/// By its name, or by its first bytes, since some programs keep models under their hashes.
fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let start = InputFile::open(path).and_then(|file| file.read_at(0, &mut magic));
    start.is_ok() && &magic == b"GGUF"
        || variant::is_gguf_name(&path.to_string_lossy()) && path.symlink_metadata().is_ok()
}

fn is_safetensors_name(name: &str) -> bool {
    ["model.safetensors", "model.safetensors.index.json"].contains(&name)
}
