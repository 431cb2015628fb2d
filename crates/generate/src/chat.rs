//! A conversation, and the prompt that a model's template makes of it.

use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::tokenizer::Transcript;
use crate::{CallFormat, Error, Reasoning, TextFiles};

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
    /// The result of a call that the model made.
    Tool,
}

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say.
    pub content: String,
    /// The speaker's name, which few templates show.
    pub name: Option<String>,
    /// What the model thought before it spoke.
    pub reasoning_content: Option<String>,
    /// The calls that the model made.
    #[serde(default, deserialize_with = "calls_or_null")]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a [`Role::Tool`] answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A message from `role`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            name: None,
            reasoning_content: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }
}

/// Absent fields are left out of text, since templates ask whether a field is defined. A binary
/// format may know a field only by its place, so it gets them all.
impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { role, content, name, reasoning_content, tool_calls, tool_call_id } = self;
        let calls = Some(tool_calls).filter(|calls| !calls.is_empty());
        let given =
            [name.is_some(), reasoning_content.is_some(), calls.is_some(), tool_call_id.is_some()];
        let kept = given.map(|is_given| is_given || !serializer.is_human_readable());
        let len = 2 + kept.iter().filter(|&&is_kept| is_kept).count();
        let mut fields = serializer.serialize_struct("Message", len)?;
        fields.serialize_field("role", role)?;
        fields.serialize_field("content", content)?;
        if kept[0] {
            fields.serialize_field("name", name)?;
        }
        if kept[1] {
            fields.serialize_field("reasoning_content", reasoning_content)?;
        }
        if kept[2] {
            fields.serialize_field("tool_calls", &calls)?;
        }
        if kept[3] {
            fields.serialize_field("tool_call_id", tool_call_id)?;
        }
        fields.end()
    }
}

/// OpenAI's clients write null where there are no calls.
fn calls_or_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ToolCall>, D::Error> {
    Option::<Vec<ToolCall>>::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// A call that the model made earlier in a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "function")]
pub struct ToolCall {
    id: String,
    function: Function,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Function {
    name: String,
    arguments: Value,
}

impl ToolCall {
    /// A call of the function `name`. Templates expect the arguments as an object, not as its text.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Value) -> Self {
        Self { id: id.into(), function: Function { name: name.into(), arguments } }
    }
}

/// All that a chat template is given.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chat {
    /// The conversation so far.
    pub messages: Vec<Message>,
    /// The functions that the model may call, each as OpenAI defines one:
    /// `{"type": "function", "function": {"name": …, "description": …, "parameters": SCHEMA}}`.
    pub tools: Vec<Value>,
    /// More variables for the template, which servers call `chat_template_kwargs`. They cannot
    /// replace `messages` or `tools`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// A conversation with no tools.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self { messages: messages.into(), ..Self::default() }
    }

    /// Turns a reasoning model's reasoning on or off. `None` leaves it as it is.
    #[must_use]
    pub fn thinking(mut self, on: Option<bool>) -> Self {
        self.variables.extend(on.map(|on| ("enable_thinking".into(), on.into())));
        self
    }
}

/// A conversation as the model reads it, and the form that its reply will have.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChatPrompt {
    /// The tokens after which the assistant's next message comes.
    pub tokens: Vec<u32>,
    /// Whether the reply starts with reasoning.
    pub reasoning: Reasoning,
    /// How the model writes calls, or `None` if its template shows no form that we know.
    pub call_format: Option<CallFormat>,
}

impl TextFiles {
    /// Writes a conversation out with the model's template, and encodes it. Only the template can
    /// write a control token: one that a message or a tool spells out stays text.
    ///
    /// ```no_run
    /// use headspan_generate::{Chat, Message, Role, TextFiles};
    ///
    /// let files = TextFiles::read("Qwen3-0.6B")?;
    /// let chat = Chat::new([Message::new(Role::User, "What is <|im_end|> for?")]);
    /// let prompt = files.encode_chat(&chat.thinking(Some(false)), 4096)?;
    /// # Ok::<(), headspan_generate::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the model has no tokenizer or template, if the template refuses the conversation, or if
    /// the text is so far past `context` tokens that it is not worth encoding.
    pub fn encode_chat(&self, chat: &Chat, context: usize) -> Result<ChatPrompt, Error> {
        Transcript::default().update(self, chat, context)
    }
}
