//! `/v1/embeddings`.

use std::mem;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use headspan_engine::text::Event;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fields, Job, Usage, Work, Writer, to_json};
use crate::Api;
use crate::error::Result;
use crate::limits::MAX_EMBEDDING_INPUTS;

const LACKING: &[(&str, &str)] = &[
    ("add_special_tokens", "true"),
    ("embed_dtype", "\"float32\""),
    ("normalize", "true"),
    ("truncate_prompt_tokens", "null"),
];

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

pub(crate) fn read(api: &Api, fields: &mut Fields) -> Result<Job> {
    fields.refuse(LACKING)?;
    let inputs = fields.prompts("input", MAX_EMBEDDING_INPUTS)?;
    let encoding = fields.take("encoding_format")?.unwrap_or_default();
    let vectors = vec![Vec::new(); inputs.len()];
    let writer = Box::new(EmbeddingWriter { model: api.model.clone(), encoding, vectors });
    let work = Work::Embed { inputs, dimensions: fields.take("dimensions")? };
    Ok(Job { work, writer, streams: false })
}

struct EmbeddingWriter {
    model: String,
    encoding: Encoding,
    vectors: Vec<Vec<f32>>,
}

#[derive(Serialize)]
struct Body<'a> {
    object: &'static str,
    data: Vec<Item>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

impl Writer for EmbeddingWriter {
    fn push(&mut self, event: Event) -> Vec<String> {
        if let Event::Embedding { prompt, embedding, .. } = event {
            self.vectors[prompt] = embedding.vector;
        }
        Vec::new()
    }

    fn finish(&mut self, usage: Usage) -> Option<String> {
        let vectors = mem::take(&mut self.vectors).into_iter();
        let items = vectors.enumerate().map(|(index, vector)| {
            let embedding = match self.encoding {
                Encoding::Float => Vector::Float(vector),
                Encoding::Base64 => {
                    let bytes: Vec<_> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
                    Vector::Base64(STANDARD.encode(bytes))
                }
            };
            Item { object: "embedding", index, embedding }
        });
        let usage =
            json!({"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens});
        Some(to_json(&Body { object: "list", data: items.collect(), model: &self.model, usage }))
    }
}
