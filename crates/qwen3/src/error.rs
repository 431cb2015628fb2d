use crate::CheckpointError;

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A token id is past the vocabulary.
    #[error("token id {token} is past the vocabulary of {vocabulary}")]
    Token {
        /// The id.
        token: u32,
        /// The number of ids.
        vocabulary: usize,
    },
    /// A sequence would outgrow the context.
    #[error("{tokens} tokens do not fit the context of {context}")]
    TooLong {
        /// The sequence's length with the new tokens.
        tokens: usize,
        /// The most that it may have.
        context: usize,
    },
    /// A feed has no tokens, so there is nothing to predict from.
    #[error("sequence {0} was fed no tokens")]
    EmptyFeed(usize),
    /// Two feeds of one call name the same sequence.
    #[error("sequence {0} was fed twice in one call")]
    RepeatedFeed(usize),
    /// Logits were wanted of a model that can only give hidden states.
    #[error(
        "the checkpoint has no tensor `lm_head.weight`, and `tie_word_embeddings` is false, \
        so it gives embeddings but no logits"
    )]
    NoOutputLayer,
    /// Not returned: Q, K and V may each have their own type.
    #[error("{first} and {other} must have the same type")]
    MixedTypes {
        /// One tensor.
        first: String,
        /// Another.
        other: String,
    },
    /// The checkpoint is missing something, or cannot be read.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// An operation failed.
    #[error(transparent)]
    Ops(#[from] headspan_ops::Error),
    /// Attention or a transfer failed.
    #[error(transparent)]
    Parallel(#[from] headspan_parallel::Error),
    /// The device failed, or ran out of memory.
    #[error(transparent)]
    Device(#[from] headspan_tensor::Error),
}

impl Error {
    /// Whether a feed was refused before anything ran. Every rank then gives the same error, and
    /// the model is as it was.
    pub const fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::Token { .. }
                | Self::TooLong { .. }
                | Self::EmptyFeed(_)
                | Self::RepeatedFeed(_)
                | Self::NoOutputLayer
        )
    }
}

impl From<headspan_comm::Error> for Error {
    fn from(error: headspan_comm::Error) -> Self {
        Self::Parallel(error.into())
    }
}

/// The result of loading or running a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;
