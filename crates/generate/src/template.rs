//! Chat templates, rendered as `transformers` renders them.

mod dialect;
mod json;
mod limits;
mod worker;

use std::path::Path;
use std::sync::Arc;

use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use crate::{CallFormat, Chat, Error, Message, Options, read};
use worker::Worker;

/// A model's own way to write a conversation as one text.
#[derive(Debug, Clone)]
pub struct ChatTemplate {
    source: Arc<str>,
    /// The template that some models have for conversations with tools.
    tool_source: Option<Arc<str>>,
    special_tokens: Map<String, Value>,
    worker: Arc<Worker>,
}

impl ChatTemplate {
    /// A template from its Jinja source, and variables such as `bos_token`.
    pub(crate) fn new(source: &str, special_tokens: Map<String, Value>) -> Self {
        let source = dialect::translate(source).into();
        Self { source, tool_source: None, special_tokens, worker: Arc::default() }
    }

    /// Reads the folder's `chat_template.jinja`, or else takes the `chat_template` that its
    /// `tokenizer_config.json` has `configured`.
    pub(crate) fn read(
        folder: &Path,
        configured: Option<&Value>,
        special_tokens: Map<String, Value>,
    ) -> Result<Option<Self>, Error> {
        let file = |name| read::text(&folder.join(name), limits::SOURCE_BYTES as u64);
        let own_file = file("chat_template.jinja")?;
        let own_tool_file = file("additional_chat_templates/tool_use.jinja")?;
        let wrong = "`chat_template` is neither a template nor a list with one named `default`";
        let (source, tool_source) = match (&own_file, configured) {
            (Some(source), _) => (source.as_str(), own_tool_file.as_deref()),
            (None, None | Some(Value::Null)) => return Ok(None),
            (None, Some(configured)) => {
                let source = configured.as_str().or_else(|| named(configured, "default"));
                let damaged = || Error::damaged(&folder.join("tokenizer_config.json"), wrong);
                (source.ok_or_else(damaged)?, named(configured, "tool_use"))
            }
        };
        Ok(Some(Self::new(source, special_tokens).with_tool_source(tool_source)))
    }

    pub(crate) fn with_tool_source(self, source: Option<&str>) -> Self {
        Self { tool_source: source.map(|source| dialect::translate(source).into()), ..self }
    }

    /// The text after which the assistant's next message comes. Of the options, only
    /// [`thinking`](Options::thinking) has a say.
    pub fn render(&self, messages: &[Message], options: &Options) -> Result<String, Error> {
        self.render_chat(&Chat::new(messages).thinking(options.thinking))
    }

    /// The same for a conversation with tools or variables. The text does not tell the template's
    /// control tokens from any that a message spells out, so take the tokens from
    /// [`TextFiles::encode_chat`](crate::TextFiles::encode_chat).
    pub fn render_chat(&self, chat: &Chat) -> Result<String, Error> {
        self.render_with(chat, |_| {})
    }

    /// Whether the template shows tools to the model. One that does not would drop them in silence.
    pub fn takes_tools(&self) -> bool {
        self.tool_source.is_some() || self.source.contains("tools")
    }

    /// Renders after `prepare` has had its way with all that came from the conversation.
    pub(crate) fn render_with(
        &self,
        chat: &Chat,
        prepare: impl Fn(&mut Value),
    ) -> Result<String, Error> {
        let source = self.source_for(chat).clone();
        if source.len() > limits::SOURCE_BYTES {
            return Err(Error::template(format!("it has over {} bytes", limits::SOURCE_BYTES)));
        }
        let mut given = chat.variables.clone();
        given.insert("messages".into(), json!(chat.messages));
        given.insert("tools".into(), json!(Some(&chat.tools).filter(|tools| !tools.is_empty())));
        given.values_mut().for_each(prepare);
        let fuel = limits::fuel(given.values());

        let mut variables = self.special_tokens.clone();
        variables.insert("add_generation_prompt".into(), true.into());
        variables.insert("documents".into(), Value::Null);
        variables.extend(given);
        self.worker.run(limits::TIME, move || {
            dialect::environment(fuel)?.render_named_str("template", &source, Serde(&variables))
        })
    }

    pub(crate) fn knows_reasoning(&self) -> bool {
        self.source.contains("</think>")
    }

    pub(crate) fn call_format(&self, chat: &Chat) -> Option<CallFormat> {
        CallFormat::of_template(self.source_for(chat))
    }

    fn source_for(&self, chat: &Chat) -> &Arc<str> {
        self.tool_source.as_ref().filter(|_| !chat.tools.is_empty()).unwrap_or(&self.source)
    }
}

fn named<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    templates.as_array()?.iter().find(|template| template["name"] == name)?["template"].as_str()
}
