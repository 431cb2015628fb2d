//! A model in a repository of the hub.

use std::io;
use std::path::{Path, PathBuf};

use headspan_generate::TextFiles;
use headspan_generate::hub::{Hub, HubError, Progress};
use headspan_gguf::Gguf;
use headspan_qwen3::{Checkpoint, CheckpointError, Config};
use tracing::subscriber::{NoSubscriber, with_default};

use super::{Outline, is_safetensors_name, variant};
use crate::model::{Error, Result};

pub(super) struct Repository<'a> {
    hub: Hub,
    name: &'a str,
    revision: &'a str,
    /// A quantisation, or a GGUF file's path.
    tag: Option<&'a str>,
}

enum Choice {
    /// By its `config.json`.
    Safetensors(PathBuf),
    /// By its first file.
    Gguf(String),
}

impl<'a> Repository<'a> {
    pub(super) fn new(name: &'a str, revision: &'a str) -> Self {
        let (name, tag) =
            name.split_once(':').map_or((name, None), |(name, tag)| (name, Some(tag)));
        Self { hub: Hub::from_env(), name, revision, tag }
    }

    /// Downloads no weights.
    pub(super) fn outline(&self) -> Result<Outline> {
        match self.choose()? {
            Choice::Safetensors(config) => Ok(Outline::Shape(Config::read(config)?)),
            Choice::Gguf(file) => Outline::of_gguf(&self.header(&file)?),
        }
    }

    /// The model's folder or GGUF file. One that is not supported is refused before its weights
    /// are downloaded.
    pub(super) fn fetch(&self, progress: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
        let file = match self.choose()? {
            Choice::Gguf(file) => file,
            Choice::Safetensors(config) => {
                quietly(|| Config::read(config))?;
                match self.hub.fetch(self.name, self.revision, progress) {
                    // Some repositories keep the configuration beside their GGUF files.
                    Err(absent @ HubError::NotFound(_)) => self.gguf_instead(absent)?,
                    folder => return Ok(folder?),
                }
            }
        };
        if !has_all_parts(&self.hub.cached_files(self.name, self.revision)?, &file) {
            let header = self.header(&file)?;
            quietly(|| Checkpoint::without_weights(&header))?;
            TextFiles::check_gguf(&header)?;
        }
        let parts = Gguf::part_names(&file);
        Ok(self.hub.fetch_files(self.name, self.revision, &parts, progress)?.join(file))
    }

    /// Downloads no weights.
    pub(super) fn text_files(&self, progress: &mut dyn FnMut(Progress<'_>)) -> Result<TextFiles> {
        Ok(match self.choose()? {
            Choice::Safetensors(config) => {
                Config::read(config)?;
                TextFiles::read(self.hub.fetch_text_files(self.name, self.revision, progress)?)?
            }
            Choice::Gguf(file) => TextFiles::from_gguf(&self.header(&file)?)?,
        })
    }

    fn choose(&self) -> Result<Choice> {
        let cached = self.hub.cached_files(self.name, self.revision)?;
        let safetensors = || -> Result<_> {
            Ok(Choice::Safetensors(self.hub.fetch_config(self.name, self.revision)?))
        };
        if self.tag.is_none() && cached.iter().any(|file| is_safetensors_name(file)) {
            return safetensors();
        }
        // Another quantisation in the cache must not change what the name means.
        let wanted = variant::choose(&cached, self.tag.unwrap_or(variant::DEFAULTS[0]));
        if let Some(file) = wanted.filter(|file| has_all_parts(&cached, file)) {
            return Ok(Choice::Gguf(file.into()));
        }
        let is_gguf = self.name.to_ascii_lowercase().ends_with("gguf")
            || !variant::models(&cached).is_empty();
        if self.tag.is_none() && !is_gguf {
            return match safetensors() {
                Err(Error::Hub(absent @ HubError::NotFound(_))) => {
                    self.gguf_instead(absent).map(Choice::Gguf)
                }
                outcome => outcome,
            };
        }
        let files = match self.hub.list_files(self.name, self.revision) {
            Ok(files) => files,
            Err(error) => {
                let spare = variant::choose_default(&cached).filter(|_| self.tag.is_none());
                let spare = spare.filter(|file| has_all_parts(&cached, file)).ok_or(error)?;
                return Ok(Choice::Gguf(spare.into()));
            }
        };
        match self.tag.is_none() && files.iter().any(|file| is_safetensors_name(file)) {
            true => safetensors(),
            false => self.pick(&files).map(Choice::Gguf),
        }
    }

    /// A GGUF file of a repository in which a file of `transformers` was `absent`.
    fn gguf_instead(&self, absent: HubError) -> Result<String> {
        match self.hub.list_files(self.name, self.revision) {
            Ok(files)
                if !variant::models(&files).is_empty()
                    && !files.iter().any(|file| is_safetensors_name(file)) =>
            {
                self.pick(&files)
            }
            _ => Err(absent.into()),
        }
    }

    fn pick(&self, files: &[String]) -> Result<String> {
        let file = match self.tag {
            Some(tag) => variant::choose(files, tag),
            None => variant::choose_default(files),
        };
        let file = file.ok_or_else(|| Error::GgufChoice {
            place: self.name.into(),
            tag: self.tag.map(Into::into),
            models: variant::models(files).into_iter().map(Into::into).collect(),
        })?;
        match Gguf::part_names(file).into_iter().find(|part| !files.contains(part)) {
            Some(part) => Err(HubError::NotFound(format!("{part} in {}", self.name)).into()),
            None => Ok(file.into()),
        }
    }

    fn header(&self, file: &str) -> Result<Gguf> {
        let open = |path: &Path| {
            let stream = self.hub.open_file(self.name, self.revision, &path.to_string_lossy());
            let stream = stream.map_err(io::Error::other)?;
            let size = stream.size();
            Ok((stream, size))
        };
        Ok(Gguf::read(file, open).map_err(CheckpointError::from)?)
    }
}

fn has_all_parts(files: &[String], first: &str) -> bool {
    Gguf::part_names(first).iter().all(|part| files.contains(part))
}

/// Runs a check without its warnings, which opening the files gives again.
fn quietly<T>(check: impl FnOnce() -> T) -> T {
    with_default(NoSubscriber::new(), check)
}
