//! OpenAI's wire format. Each route reads a request's [`Fields`] into a [`Job`]: work for the
//! engine, and a [`Writer`] that turns the engine's events into the response.

pub(crate) mod chat;
mod chat_reply;
pub(crate) mod completions;
pub(crate) mod embeddings;
mod fields;
mod options;
pub(crate) mod tokens;
mod tools;

use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};

use headspan_engine::SharedEngine;
use headspan_engine::text::{Event, FinishReason, Options, Prompt};
use serde::Serialize;
use serde_json::{Value, json};

use crate::Api;
use crate::error::Result;
pub(crate) use fields::Fields;

pub(crate) struct Job {
    pub(crate) work: Work,
    pub(crate) writer: Box<dyn Writer>,
    pub(crate) streams: bool,
}

pub(crate) enum Work {
    Nothing,
    Generate { prompts: Vec<Prompt>, options: Box<Options> },
    Embed { inputs: Vec<Prompt>, dimensions: Option<usize> },
}

/// Writes one response, as JSON.
pub(crate) trait Writer: Send {
    /// The chunks that open a stream.
    fn open(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// The chunks that an event adds to a stream. A whole response keeps the event for later.
    fn push(&mut self, event: Event) -> Vec<String>;

    /// The whole response, or a stream's last chunk if it has one.
    fn finish(&mut self, usage: Usage) -> Option<String>;
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) prompt_tokens: usize,
    pub(crate) cached_tokens: usize,
    pub(crate) completion_tokens: usize,
}

/// What all the chunks of a completion have in common, and how it is delivered.
#[derive(Serialize)]
struct Envelope {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    #[serde(skip)]
    streams: bool,
    #[serde(skip)]
    ends_with_usage: bool,
}

impl Envelope {
    fn read(api: &Api, fields: &mut Fields, id_prefix: &str, object: &'static str) -> Result<Self> {
        let streams = fields.flag("stream")?;
        let options = fields.object("stream_options")?;
        let ends_with_usage =
            options.map_or(Ok(false), |mut options| options.flag("include_usage"))?;
        let (id, model) = (new_id(id_prefix), api.model.clone());
        Ok(Self { id, object, created: now(), model, streams, ends_with_usage })
    }

    fn chunk(&self, choice: impl Serialize) -> String {
        self.wrap(&[choice], None)
    }

    /// The whole response with its `choices`, or the chunk that ends a stream.
    fn finish(&self, choices: &[impl Serialize], usage: Usage) -> Option<String> {
        let Usage { prompt_tokens, cached_tokens, completion_tokens } = usage;
        let usage = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        });
        match self.streams {
            true => self.ends_with_usage.then(|| self.wrap(&choices[..0], Some(usage))),
            false => Some(self.wrap(choices, Some(usage))),
        }
    }

    fn wrap<C: Serialize>(&self, choices: &[C], usage: Option<Value>) -> String {
        #[derive(Serialize)]
        struct Body<'a, C> {
            #[serde(flatten)]
            envelope: &'a Envelope,
            choices: &'a [C],
            #[serde(skip_serializing_if = "Option::is_none")]
            usage: Option<Value>,
        }
        to_json(&Body { envelope: self, choices, usage })
    }
}

fn to_json(body: &impl Serialize) -> String {
    serde_json::to_string(body).expect("our bodies have only strings as keys")
}

/// An id that does not repeat. It is no secret.
fn new_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub(crate) fn finish_reason(reason: FinishReason) -> &'static str {
    if reason == FinishReason::Length { "length" } else { "stop" }
}

/// A token, as log-probabilities show it.
#[derive(Serialize)]
struct Spelling {
    /// Distinct for distinct bytes, since completions use it as a key.
    token: String,
    bytes: Vec<u8>,
}

impl Spelling {
    fn of(id: u32, engine: &SharedEngine) -> Self {
        let bytes = engine.files().tokenizer().map(|t| t.token_bytes(id)).unwrap_or_default();
        let token = match str::from_utf8(&bytes) {
            Ok("") => format!("token_id:{id}"),
            Ok(text) => text.to_owned(),
            Err(_) => {
                bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"))
            }
        };
        Self { token, bytes }
    }
}
