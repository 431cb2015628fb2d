//! What a caller gets back.

use std::time::Duration;

use serde::Serialize;

use crate::{Error, Logprobs};

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// At an end token, a stop string, or the end of its [`Format`](crate::Format).
    Stop,
    /// At the most tokens allowed, or at the end of the context or of the cache.
    Length,
}

/// A finished reply.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The prompt, as the model saw it.
    pub prompt_tokens: Vec<u32>,
    /// How many of those were in the cache already.
    pub cached_tokens: usize,
    /// Every token that was sampled, those of the end or the stop string included.
    pub tokens: Vec<u32>,
    /// The text, without special tokens or the stop string. Empty if there is no tokenizer.
    pub text: String,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The time to the first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last.
    pub decode_time: Duration,
    /// The time that it waited before its first step, which the other times leave out.
    pub queue_time: Duration,
    /// One for each of `tokens`, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// One for each of `prompt_tokens` but the first, if they were asked for.
    pub prompt_logprobs: Vec<Logprobs>,
    /// The tokens that speculation guessed.
    pub drafted_tokens: usize,
    /// How many of those were right.
    pub accepted_tokens: usize,
}

/// A text as a vector: its last token's final hidden state, as Qwen3-Embedding defines it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Embedding {
    /// Of length 1.
    pub vector: Vec<f32>,
    /// The number of the text's tokens.
    pub tokens: usize,
}

/// Progress on one prompt.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// One more token.
    #[non_exhaustive]
    Token {
        /// The prompt's index.
        prompt: usize,
        /// The token.
        id: u32,
        /// The text that it settles, often its own and sometimes none. These join to the whole.
        text: String,
        /// Which of the prompt's replies this is.
        choice: usize,
        /// Its log-probability, if that was asked for.
        logprobs: Option<Logprobs>,
    },
    /// The reply has ended.
    #[non_exhaustive]
    Done {
        /// The prompt's index.
        prompt: usize,
        /// All of it.
        reply: Reply,
        /// Which of the prompt's replies this is.
        choice: usize,
    },
    /// The prompt's log-probabilities, before the first token, if they were asked for.
    #[non_exhaustive]
    PromptLogprobs {
        /// The prompt's index.
        prompt: usize,
        /// Which of the prompt's replies follows.
        choice: usize,
        /// One for each token but the first.
        logprobs: Vec<Logprobs>,
    },
    /// The only event of an input that was to be embedded.
    #[non_exhaustive]
    Embedding {
        /// The input's index.
        prompt: usize,
        /// The result.
        embedding: Embedding,
    },
}

impl Event {
    /// The index of the prompt that this is about.
    pub const fn prompt(&self) -> usize {
        match *self {
            Self::Token { prompt, .. }
            | Self::Done { prompt, .. }
            | Self::PromptLogprobs { prompt, .. }
            | Self::Embedding { prompt, .. } => prompt,
        }
    }
}

impl Reply {
    /// A reply that has not begun.
    pub(crate) const fn to(prompt_tokens: Vec<u32>) -> Self {
        Self {
            prompt_tokens,
            cached_tokens: 0,
            tokens: Vec::new(),
            text: String::new(),
            finish_reason: FinishReason::Length,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
            queue_time: Duration::ZERO,
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
            drafted_tokens: 0,
            accepted_tokens: 0,
        }
    }
}

impl Embedding {
    /// Cuts a hidden state to `dimensions`, and only then normalises it.
    pub(crate) fn new(state: &[f32], dimensions: usize, tokens: usize) -> Result<Self, Error> {
        let state = state.iter().take(dimensions).map(|&value| f64::from(value));
        let norm = state.clone().map(|value| value * value).sum::<f64>().sqrt();
        if !norm.is_finite() {
            return Err(Error::NotFinite);
        }
        let vector = state.map(|value| (value / norm.max(f64::MIN_POSITIVE)) as f32).collect();
        Ok(Self { vector, tokens })
    }
}
