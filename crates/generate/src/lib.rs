#![doc = include_str!("../README.md")]

mod error;
mod files;
mod generation;
mod generator;
#[cfg(feature = "hub")]
pub mod hub;
mod model;
mod read;
mod sampling;
mod stream;
mod template;
mod tokenizer;

pub use error::Error;
pub use files::TextFiles;
pub use generation::{Event, FinishReason, Generation, Reply};
pub use generator::{Generator, Options, Prompt};
pub use headspan_feed::{Candidate, Feed, Input, Output, Values, Want};
pub use model::{Limits, Model, Wanted};
pub use sampling::Sampling;
pub use template::{ChatTemplate, Message, Role};
pub use tokenizer::Tokenizer;
