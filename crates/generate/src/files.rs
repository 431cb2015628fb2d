//! The files of a model's folder that are about text.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{ChatTemplate, Error, Sampling, Tokenizer};

/// The largest tokenizers have about 35 MB.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// What `transformers` keeps when a model samples and does not say.
const DEFAULT_TOP_K: usize = 50;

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

/// `generation_config.json`, or the same fields of `config.json`.
#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl TextFiles {
    /// Reads what the folder has of them. A file that is there and damaged is an error.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref();
        let tokenizer = Tokenizer::read(folder)?;
        let special = special_tokens(folder)?;
        let mut end_ids = Vec::new();
        let mut defaults = GenerationConfig::default();
        // Each file may list an end that the others do not.
        for file in ["config.json", "generation_config.json"] {
            defaults = read_json(&folder.join(file))?.unwrap_or(defaults);
            match defaults.eos_token_id.take() {
                Some(Ids::One(id)) => end_ids.push(id),
                Some(Ids::Many(ids)) => end_ids.extend(ids),
                None => {}
            }
        }
        if let (Some(tokenizer), Some(Value::String(end))) = (&tokenizer, special.get("eos_token"))
        {
            end_ids.extend(tokenizer.special_id(end));
        }
        if defaults.repetition_penalty.is_some_and(|penalty| penalty != 1.0) {
            tracing::warn!("the model's `repetition_penalty` is not applied");
        }
        Ok(Self {
            tokenizer,
            template: ChatTemplate::read(folder)?,
            end_ids,
            samples: defaults.do_sample == Some(true),
            sampling: Sampling {
                temperature: defaults.temperature,
                top_k: defaults
                    .top_k
                    .or(defaults.do_sample.filter(|&on| on).and(Some(DEFAULT_TOP_K))),
                top_p: defaults.top_p,
            },
        })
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

/// The text of `bos_token`, `eos_token` and the like, by those names.
pub(crate) fn special_tokens(folder: &Path) -> Result<Map<String, Value>, Error> {
    let mut tokens = Map::new();
    for file in ["special_tokens_map.json", "tokenizer_config.json"] {
        let fields: Map<String, Value> = read_json(&folder.join(file))?.unwrap_or_default();
        for (name, token) in fields.iter().filter(|(name, _)| name.ends_with("_token")) {
            if let Some(text) = token.get("content").unwrap_or(token).as_str() {
                tokens.insert(name.clone(), text.into());
            }
        }
    }
    Ok(tokens)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let parse = |text: String| serde_json::from_str(&text).map_err(|e| Error::file(path, e));
    read_text(path)?.map(parse).transpose()
}

/// Reads UTF-8, or whatever a byte-order mark says. An absent file gives `None`.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(error) => Err(Error::file(path, error)),
        Ok(len) if len as u64 == MAX_FILE_BYTES => {
            Err(Error::file(path, format!("it is over {} MiB", MAX_FILE_BYTES >> 20)))
        }
        Ok(_) if bytes.starts_with(b"version https://git-lfs") => {
            Err(Error::file(path, "it is a Git LFS pointer: fetch it with `git lfs pull`"))
        }
        Ok(_) => match encoding_rs::UTF_8.decode(&bytes) {
            (text, _, false) => Ok(Some(text.into_owned())),
            (_, encoding, true) => Err(Error::file(path, format!("it is not {}", encoding.name()))),
        },
    }
}
