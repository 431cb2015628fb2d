//! What a generator needs of a model.

use crate::Error;

/// A language model with a cache for each of several sequences, which start empty.
pub trait Model {
    /// What the model fails with, and so what a generator over it fails with.
    type Error: From<Error>;

    /// What it has room for.
    fn limits(&self) -> Limits;

    /// Appends tokens to distinct sequences, and gives the candidates for the next token of each.
    fn feed(
        &mut self,
        feeds: &[Feed<'_>],
        wanted: Wanted,
    ) -> Result<Vec<Vec<Candidate>>, Self::Error>;

    /// Forgets all but the first `len` tokens of a sequence.
    fn truncate(&mut self, sequence: usize, len: usize) -> Result<(), Self::Error>;
}

/// What a model has room for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The number of sequences. Further prompts of a batch wait for one to end.
    pub sequences: usize,
}

impl Limits {
    /// Fails unless `tokens` are some of this model's, and fit in one sequence.
    pub fn check(&self, tokens: &[u32]) -> Result<(), Error> {
        let Self { vocabulary, context, .. } = *self;
        match tokens.iter().find(|&&id| id as usize >= vocabulary) {
            Some(&token) => Err(Error::Token { token, vocabulary }),
            None if tokens.is_empty() => Err(Error::EmptyPrompt),
            None if tokens.len() > context => Err(Error::TooLong { tokens: tokens.len(), context }),
            None => Ok(()),
        }
    }
}

/// Tokens to append to one sequence.
#[derive(Debug, Clone, Copy)]
pub struct Feed<'a> {
    /// Which sequence.
    pub sequence: usize,
    /// At least one token.
    pub tokens: &'a [u32],
}

/// Which candidates sampling can use. A model need not return any others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wanted {
    /// Only ids below this have text.
    pub below: usize,
    /// Only this many with the highest logits, in any order, or else all.
    pub top: Option<usize>,
}

impl Wanted {
    /// The `top` candidates, or else all, among the ids `below` a limit.
    pub const fn new(below: usize, top: Option<usize>) -> Self {
        Self { below, top }
    }
}

/// A possible next token.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Candidate {
    /// The token.
    pub id: u32,
    /// Its logarithmic probability, plus any constant.
    pub logit: f32,
}
