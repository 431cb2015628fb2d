//! Chat templates, rendered as `transformers` renders them.

mod dialect;
mod limits;

use std::path::Path;
use std::sync::Arc;

use minijinja::value::Serde;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Error, Options, read};

/// Who speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
}

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say.
    pub content: String,
}

impl Message {
    /// A message from `role`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into() }
    }
}

/// A model's own way to write a conversation as one text.
#[derive(Debug, Clone)]
pub struct ChatTemplate {
    source: Arc<str>,
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// Reads the folder's `chat_template.jinja`, or else takes the `chat_template` that its
    /// `tokenizer_config.json` has `configured`.
    pub(crate) fn read(
        folder: &Path,
        configured: Option<&Value>,
        special_tokens: Map<String, Value>,
    ) -> Result<Option<Self>, Error> {
        let own_file =
            read::text(&folder.join("chat_template.jinja"), limits::SOURCE_BYTES as u64)?;
        let wrong = "`chat_template` is neither a template nor a list with one named `default`";
        let source = match (&own_file, configured) {
            (Some(source), _) => source,
            (None, None | Some(Value::Null)) => return Ok(None),
            (None, Some(configured)) => default_of(configured)
                .ok_or_else(|| Error::damaged(&folder.join("tokenizer_config.json"), wrong))?,
        };
        Ok(Some(Self { source: dialect::translate(source).into(), special_tokens }))
    }

    /// The text after which the assistant's next message comes. Of the options, only
    /// [`thinking`](Options::thinking) has a say.
    pub fn render(&self, messages: &[Message], options: &Options) -> Result<String, Error> {
        let mut variables = self.special_tokens.clone();
        variables.extend([
            ("messages".into(), json!(messages)),
            ("add_generation_prompt".into(), true.into()),
            ("tools".into(), Value::Null),
            ("documents".into(), Value::Null),
        ]);
        variables.extend(options.thinking.map(|on| ("enable_thinking".into(), on.into())));
        if self.source.len() > limits::SOURCE_BYTES {
            return Err(Error::template(format!("it has over {} bytes", limits::SOURCE_BYTES)));
        }
        let (source, fuel) = (self.source.clone(), limits::fuel(messages));
        limits::confine(limits::TIME, move || {
            dialect::environment(fuel)?.render_named_str("template", &source, Serde(&variables))
        })
    }
}

fn default_of(configured: &Value) -> Option<&str> {
    match configured {
        Value::Array(named) => named.iter().find(|t| t["name"] == "default")?["template"].as_str(),
        template => template.as_str(),
    }
}
