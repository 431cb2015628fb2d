use std::path::{Path, PathBuf};

/// What generating text can fail at.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the model's files is unreadable or damaged.
    #[error("cannot read {}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        reason: String,
    },
    /// Text was given to a model that has no tokenizer.
    #[error("the model has no tokenizer.json, so it takes only token ids")]
    NoTokenizer,
    /// Messages were given to a model that has no chat template.
    #[error("the model has no chat template, so it takes only raw text")]
    NoTemplate,
    /// The tokenizer failed.
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    /// The chat template is wrong, refused the messages, or ran for too long.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// An option is out of its range.
    #[error("{option} must be {expected}, not {value}")]
    Option {
        /// The option.
        option: &'static str,
        /// What it may be.
        expected: &'static str,
        /// What it is.
        value: String,
    },
    /// A prompt has no tokens.
    #[error("the prompt is empty")]
    EmptyPrompt,
    /// A token id is not one of the model's.
    #[error("the token id {id} is past the vocabulary of {vocabulary}")]
    Token {
        /// The id.
        id: u32,
        /// The number of ids.
        vocabulary: usize,
    },
    /// A prompt does not fit.
    #[error("the prompt has {tokens} tokens, more than the context of {context}")]
    TooLong {
        /// The prompt's length.
        tokens: usize,
        /// The most that fit.
        context: usize,
    },
    /// The model gave nothing to sample from.
    #[error("the model's logits are not finite: its weights are damaged or a value overflowed")]
    NotFinite,
}

impl Error {
    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }
}
