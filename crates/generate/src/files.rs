//! What a model's files say about text.

mod defaults;
mod gguf;

use std::fs;
use std::path::Path;

use serde_json::Value;

use self::defaults::Defaults;
use crate::tokenizer::Settings;
use crate::{ChatTemplate, Error, Sampling, Tokenizer};

/// What `transformers` keeps when a model samples and does not say.
const DEFAULT_TOP_K: i64 = 50;

/// A model's tokenizer, chat template and defaults. The default has none, and serves token ids.
#[derive(Debug, Default)]
pub struct TextFiles {
    pub(crate) tokenizer: Option<Tokenizer>,
    pub(crate) template: Option<ChatTemplate>,
    /// The tokens that end a reply.
    pub(crate) end_ids: Vec<u32>,
    /// Whether the model samples unless told otherwise, and how it does when it does.
    pub(crate) samples: bool,
    pub(crate) sampling: Sampling,
}

impl TextFiles {
    /// Reads what a folder or a GGUF file has of them. One that is there and damaged is an error.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let found = fs::metadata(path).map_err(|cause| Error::Read { path: path.into(), cause })?;
        if found.is_dir() { Self::read_folder(path) } else { Self::read_gguf(path) }
    }

    fn read_folder(folder: &Path) -> Result<Self, Error> {
        let mut settings = Settings::read(folder)?;
        let tokenizer = Tokenizer::read(folder, &mut settings)?;
        let (names, mut end_ids) = (settings.names(), Vec::new());
        let defaults = Defaults::read(folder, &mut end_ids)?;
        if let (Some(tokenizer), Some(Value::String(end))) = (&tokenizer, names.get("eos_token")) {
            end_ids.extend(tokenizer.special_id(end));
        }
        let template = ChatTemplate::read(folder, settings.chat_template(), names)?;
        Ok(Self::new(tokenizer, template, end_ids, &defaults))
    }

    fn new(
        tokenizer: Option<Tokenizer>,
        template: Option<ChatTemplate>,
        end_ids: Vec<u32>,
        defaults: &Defaults,
    ) -> Self {
        let samples = defaults.do_sample == Some(true);
        let top_k = defaults.top_k.or(samples.then_some(DEFAULT_TOP_K));
        let sampling = Sampling {
            temperature: defaults.temperature,
            top_k: top_k.and_then(|k| k.try_into().ok()),
            top_p: defaults.top_p,
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
            ..Sampling::default()
        };
        Self { tokenizer, template, end_ids, samples, sampling }
    }

    /// The tokenizer, which a model that takes only token ids lacks.
    pub fn tokenizer(&self) -> Result<&Tokenizer, Error> {
        self.tokenizer.as_ref().ok_or(Error::NoTokenizer)
    }

    /// The chat template, which a base model lacks.
    pub fn template(&self) -> Result<&ChatTemplate, Error> {
        self.template.as_ref().ok_or(Error::NoTemplate)
    }
}
