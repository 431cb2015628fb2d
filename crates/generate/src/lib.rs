#![doc = include_str!("../README.md")]

mod chat;
mod error;
mod files;
mod generation;
mod generator;
#[cfg(feature = "hub")]
pub mod hub;
mod model;
mod parser;
mod read;
mod sampling;
mod stream;
mod template;
mod tokenizer;

pub use chat::{Chat, ChatPrompt, Message, Role, ToolCall};
pub use error::Error;
pub use files::TextFiles;
pub use generation::{Event, FinishReason, Generation, Reply};
pub use generator::{Generator, Options, Prompt};
pub use headspan_feed::{Candidate, Feed, Input, Output, Values, Want};
pub use model::{Limits, Model, Wanted};
pub use parser::{CallFormat, Otherwise, Part, Reasoning, ReplyParser};
pub use sampling::Sampling;
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
