use std::io;
use std::path::{Path, PathBuf};

/// What generating text can fail at.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the model's files could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// One of the model's files is not in its format.
    #[error("{} is damaged: {reason}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        reason: String,
    },
    /// The model's GGUF file was refused.
    #[error(transparent)]
    Gguf(#[from] headspan_gguf::Error),
    /// A GGUF file has a tokenizer that cannot be built exactly.
    #[error("{what} is not supported (only byte-level BPE is, for {supported})")]
    UnsupportedTokenizer {
        /// Its name in the file.
        what: String,
        /// The names of the pre-tokenizers that are supported.
        supported: String,
    },
    /// Text was given to a model that has no tokenizer.
    #[error("the model has no tokenizer.json, so it takes only token ids")]
    NoTokenizer,
    /// Messages were given to a model that has no chat template.
    #[error("the model has no chat template, so it takes only raw text")]
    NoTemplate,
    /// The tokenizer failed.
    #[error("the tokenizer failed: {reason}")]
    Tokenizer {
        /// What went wrong.
        reason: String,
    },
    /// The chat template is wrong, refused the messages, or went past its limits.
    #[error("the chat template failed: {reason}")]
    Template {
        /// What went wrong.
        reason: String,
    },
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
    #[error("the token id {token} is past the vocabulary of {vocabulary}")]
    Token {
        /// The id.
        token: u32,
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
    /// A prompt is so far from fitting that its tokens were not counted to the end.
    #[error("the prompt has {bytes} bytes, far more than fit the context of {context} tokens")]
    FarTooLong {
        /// The length of the prompt's text.
        bytes: usize,
        /// The most tokens that fit.
        context: usize,
    },
    /// The model gave nothing to sample from.
    #[error("the model's logits are not finite: its weights are damaged or a value overflowed")]
    NotFinite,
    /// The model does not give its hidden states.
    #[error("this model gives no hidden states, and so no embeddings")]
    NoHiddenStates,
    /// The model gave back something other than it was asked for.
    #[error("the model's output is not of the kind that was asked for")]
    WrongOutput,
    /// A schema or a grammar is wrong, unsupported or too complex.
    #[error("the format cannot be enforced: {reason}")]
    Format {
        /// What is wrong.
        reason: String,
    },
    /// A prompt, with the reply that was asked for, would not fit in the KV cache even alone.
    #[error("{tokens} tokens are more than the {capacity} that the KV cache has room for")]
    CacheTooSmall {
        /// The tokens that it would have to hold.
        tokens: usize,
        /// The most that it can.
        capacity: usize,
    },
}

impl Error {
    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn template(reason: impl ToString) -> Self {
        Self::Template { reason: reason.to_string() }
    }
}
