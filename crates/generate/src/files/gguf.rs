//! What a GGUF file says about text.

use std::path::Path;

use headspan_files::InputFile;
use headspan_gguf::{Gguf, Metadata};
use serde_json::Map;

use super::TextFiles;
use super::defaults::Defaults;
use crate::{ChatTemplate, Error, Tokenizer};

/// The keys of tokens that a template may name, with those names.
const NAMED: [(&str, &str); 4] = [
    ("bos", "bos_token"),
    ("eos", "eos_token"),
    ("unknown", "unk_token"),
    ("padding", "pad_token"),
];

/// The keys of tokens that end a reply.
const ENDS: [&str; 3] = ["eos", "eot", "eom"];

/// Converters keep one of a model's end tokens. These are the others of Qwen and Llama 3, and
/// count only as control tokens.
const OTHER_ENDS: [&str; 5] =
    ["<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"];

/// Settings that change the choice of a token unless they are 0.
const UNAPPLIED: [&str; 2] = ["general.sampling.mirostat", "general.sampling.xtc_probability"];

/// The values of `pooling_type` for none, and for the last token.
const APPLIED_POOLING: [i64; 2] = [0, 3];

impl TextFiles {
    /// Fails if a GGUF model's tokenizer is of a kind that [`from_gguf`](Self::from_gguf) refuses.
    /// This takes no time, so a program can ask before it fetches the weights.
    pub fn check_gguf(gguf: &Gguf) -> Result<(), Error> {
        Tokenizer::check_gguf(gguf.metadata())
    }

    pub(super) fn read_gguf(path: &Path) -> Result<Self, Error> {
        let gguf = Gguf::read(path, |path| {
            let file = InputFile::open(path)?;
            Ok((file.reader(), file.size()))
        })?;
        Self::from_gguf(&gguf)
    }

    /// Builds them from a GGUF model's header.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self, Error> {
        let metadata = gguf.metadata();
        let tokenizer = Tokenizer::from_gguf(metadata)?;
        let id = |key| metadata.integer::<u32>(&format!("tokenizer.ggml.{key}_token_id"));
        let mut end_ids = Vec::new();
        for key in ENDS {
            end_ids.extend(id(key)?);
        }
        let mut names = Map::new();
        if let Some(tokenizer) = &tokenizer {
            end_ids.extend(OTHER_ENDS.iter().filter_map(|text| tokenizer.special_id(text)));
            for (key, name) in NAMED {
                let text = id(key)?.and_then(|id| tokenizer.spelling(id));
                names.extend(text.map(|text| (name.into(), text.into())));
            }
        }
        let template = metadata.string("tokenizer.chat_template")?;
        let for_tools = metadata.string("tokenizer.chat_template.tool_use")?;
        let template =
            template.map(|source| ChatTemplate::new(source, names).with_tool_source(for_tools));
        Ok(Self::new(tokenizer, template, end_ids, &defaults(metadata)?))
    }
}

fn defaults(metadata: &Metadata) -> Result<Defaults, Error> {
    for key in UNAPPLIED {
        if metadata.float(key)?.is_some_and(|value| value != 0.0) {
            tracing::warn!("the model's `{key}` is not applied");
        }
    }
    if metadata
        .integers::<i64>("tokenizer.ggml.suppress_tokens")?
        .is_some_and(|ids| !ids.is_empty())
    {
        tracing::warn!("the model's `tokenizer.ggml.suppress_tokens` is not applied");
    }
    for key in metadata.keys().filter(|key| key.ends_with(".pooling_type")) {
        if metadata.integer(key)?.is_some_and(|pooling| !APPLIED_POOLING.contains(&pooling)) {
            tracing::warn!("the model's `{key}` is not applied: an embedding is the last token's");
        }
    }
    let number = |name| -> Result<_, Error> {
        Ok(metadata.float(&format!("general.sampling.{name}"))?.map(|number| number as f32))
    };
    let (temperature, top_p, min_p) = (number("temp")?, number("top_p")?, number("min_p")?);
    let top_k = metadata.integer("general.sampling.top_k")?;
    Ok(Defaults {
        eos_token_id: None,
        // The file has no switch for it.
        do_sample: Some(temperature.or(top_p).or(min_p).is_some() || top_k.is_some()),
        temperature,
        top_k,
        top_p,
        min_p,
        repetition_penalty: number("penalty_repeat")?,
    })
}
