#![doc = include_str!("../README.md")]

mod chat;
mod error;
mod event;
mod files;
mod generation;
mod generator;
mod grammar;
#[cfg(feature = "hub")]
pub mod hub;
mod intake;
mod logprobs;
mod model;
mod options;
mod parser;
mod read;
mod sampling;
mod scheduler;
mod speculation;
mod stream;
mod template;
mod tokenizer;
mod writer;

pub use chat::{Chat, ChatPrompt, Message, Role, ToolCall};
pub use error::Error;
pub use event::{Embedding, Event, FinishReason, Reply};
pub use files::TextFiles;
pub use generation::Generation;
pub use generator::Generator;
pub use headspan_feed::{Candidate, Feed, Input, Output, Values, Want};
pub use intake::{Intake, Request};
pub use logprobs::{Logprob, Logprobs};
pub use model::{Capabilities, Limits, Model, Wanted};
pub use options::{Format, Options, Prompt};
pub use parser::{CallFormat, Otherwise, Part, Reasoning, ReplyParser};
pub use sampling::Sampling;
pub use scheduler::{RequestId, Scheduler, Statistics, Update};
pub use speculation::Speculation;
pub use template::ChatTemplate;
pub use tokenizer::{Encoder, Tokenizer};
