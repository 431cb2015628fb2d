//! What a caller asks for.

use serde_json::Value;

use crate::{Message, Role, Sampling};

/// What a reply follows.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, which the model's chat template writes out.
    Chat(Vec<Message>),
    /// Text to continue.
    Raw(String),
    /// Token ids to continue. This needs no tokenizer.
    Tokens(Vec<u32>),
    /// The token ids of a conversation. Unlike a continuation, its reply is a text of its own,
    /// which a SentencePiece tokenizer does not start with a space.
    ChatTokens(Vec<u32>),
}

impl From<&str> for Prompt {
    /// A conversation of one message from the user.
    fn from(message: &str) -> Self {
        Self::Chat(vec![Message::new(Role::User, message)])
    }
}

/// How to reply. The default is the model's own.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens in a reply. Without it, a reply may fill the context or the cache.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Makes sampling repeat. A prompt's reply does not depend on the other prompts of its batch,
    /// except that copies of one prompt are sampled independently. Every CPU draws the same.
    pub seed: Option<u64>,
    /// A reply ends just before the first of these.
    pub stop: Vec<String>,
    /// Turns a reasoning model's reasoning on or off.
    pub thinking: Option<bool>,
    /// The replies to each prompt, from 1, the default, to 128.
    pub choices: Option<usize>,
    /// Token ids, each with a number from -100 to 100 to add to its logit.
    pub logit_bias: Vec<(u32, f32)>,
    /// Asks for the log-probability of each token of the reply, and of this many of the likeliest
    /// tokens in its place, up to 20.
    pub logprobs: Option<usize>,
    /// The same for the tokens of the prompt, which then cannot come from the prefix cache.
    pub prompt_logprobs: Option<usize>,
    /// Goes on past the model's end tokens.
    pub ignore_eos: bool,
    /// What the answer must conform to. Reasoning before it is free.
    pub format: Option<Format>,
}

/// A form that an answer must have. A schema or a grammar may be 1 MiB long.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Any JSON object.
    Json,
    /// JSON that conforms to this JSON Schema.
    JsonSchema(Value),
    /// Text that this grammar accepts, in `llguidance`'s dialect of Lark.
    Lark(String),
}
