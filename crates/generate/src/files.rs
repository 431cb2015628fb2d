//! The files of a model's folder that are about text.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{ChatTemplate, Error, Sampling, Tokenizer, read};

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

/// `generation_config.json`, or the same fields of `config.json`.
#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    /// Some files say -1 for all.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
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
        fs::metadata(folder).map_err(|cause| Error::Read { path: folder.into(), cause })?;
        let tokenizer = Tokenizer::read(folder)?;
        let object = |file| read::json(&folder.join(file)).map(Option::unwrap_or_default);
        let (legacy, settings): (Map<_, _>, Map<_, _>) =
            (object("special_tokens_map.json")?, object("tokenizer_config.json")?);
        let special: Map<_, _> = legacy.iter().chain(&settings).filter_map(special_token).collect();
        let mut end_ids = Vec::new();
        let mut defaults = GenerationConfig::default();
        // Each file may list an end that the others do not.
        for file in ["config.json", "generation_config.json"] {
            defaults = read::json(&folder.join(file))?.unwrap_or(defaults);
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
        let samples = defaults.do_sample == Some(true);
        let top_k = defaults.top_k.or(samples.then_some(DEFAULT_TOP_K));
        Ok(Self {
            tokenizer,
            template: ChatTemplate::read(folder, settings.get("chat_template"), special)?,
            end_ids,
            samples,
            sampling: Sampling {
                temperature: defaults.temperature,
                top_k: top_k.and_then(|k| k.try_into().ok()),
                top_p: defaults.top_p,
                min_p: defaults.min_p,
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

/// The name and text of a field such as `bos_token`, which older files write as an object.
fn special_token((name, token): (&String, &Value)) -> Option<(String, Value)> {
    let text = token.get("content").unwrap_or(token);
    (name.ends_with("_token") && text.is_string()).then(|| (name.clone(), text.clone()))
}
