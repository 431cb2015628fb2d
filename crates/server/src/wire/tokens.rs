//! `/tokenize` and `/detokenize`, as vLLM has them.

use headspan_engine::text::{Error as TextError, Event};
use serde_json::{Value, json};

use super::{Fields, Job, Usage, Work, Writer, chat};
use crate::Api;
use crate::error::Result;
use crate::limits::{self, MAX_TOKENIZE_BYTES};

pub(crate) fn tokenize(api: &Api, fields: &mut Fields) -> Result<Job> {
    let (files, context) = (api.engine.files(), api.engine.limits().context);
    let tokens = if fields.peek("messages").is_null() {
        let text: String = fields.require("prompt")?;
        limits::check("prompt", text.len(), MAX_TOKENIZE_BYTES, "bytes")?;
        match fields.take("add_special_tokens")? {
            Some(false) => files.tokenizer()?.encode_verbatim(&text)?,
            _ => files.tokenizer()?.encode(&text)?,
        }
    } else {
        files.encode_chat(&chat::conversation(api, fields)?, context)?.tokens
    };
    Ok(ready(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens})))
}

pub(crate) fn detokenize(api: &Api, fields: &mut Fields) -> Result<Job> {
    let tokens: Vec<u32> = fields.require("tokens")?;
    let vocabulary = api.engine.limits().vocabulary;
    if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        return Err(TextError::Token { token, vocabulary }.into());
    }
    Ok(ready(json!({"prompt": api.engine.files().tokenizer()?.decode_verbatim(&tokens)?})))
}

/// A response that needs nothing of the model.
struct Ready(Option<String>);

fn ready(body: Value) -> Job {
    Job { work: Work::Nothing, writer: Box::new(Ready(Some(body.to_string()))), streams: false }
}

impl Writer for Ready {
    fn push(&mut self, _: Event) -> Vec<String> {
        Vec::new()
    }

    fn finish(&mut self, _: Usage) -> Option<String> {
        self.0.take()
    }
}
