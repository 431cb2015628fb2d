//! What a generator needs of a model.

mod by_feeds;

use headspan_feed::{Candidate, Feed, Input, Output};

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

    /// Runs one step, and hands `deliver` what each input wants back.
    ///
    /// By default each wanted token of an input takes a [`feed`](Self::feed). That cannot give hidden
    /// states, so a model that has them should override this.
    fn run(
        &mut self,
        inputs: &[Input<'_>],
        deliver: &mut dyn FnMut(Output<'_>),
    ) -> Result<(), Self::Error> {
        by_feeds::run(self, inputs, deliver)
    }

    /// Empties the sequence `to`, and starts it with the first `len` tokens of `from` if the model
    /// can share their cache. Returns how many it then has, by default none: the caller feeds the rest.
    fn fork(&mut self, from: usize, to: usize, len: usize) -> Result<usize, Self::Error> {
        let _ = (from, len);
        self.truncate(to, 0).map(|()| 0)
    }

    /// What a scheduler may count on. By default the cache has no limit, and nothing is shared.
    fn capabilities(&self) -> Capabilities {
        Capabilities::new(self.limits().sequences)
    }

    /// Which of the [pools](Capabilities::pools) has a sequence's pages.
    fn pool(&self, sequence: usize) -> usize {
        let _ = sequence;
        0
    }
}

/// What a scheduler may count on in a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The sequences that may hold tokens, running or cached. Their ids count from 0.
    pub sequences: usize,
    /// The parts of the model that each have a cache of their own, and work at the same time.
    pub pools: usize,
    /// The pages that each pool has room for.
    pub pages: usize,
    /// The tokens in a page.
    pub page_tokens: usize,
    /// The most prompt tokens that a step should give one pool.
    pub step_tokens: usize,
    /// Whether [`Model::fork`] shares pages within a pool, and [`Model::truncate`] frees single
    /// pages. Otherwise a sequence is taken to keep its memory until it is emptied.
    pub forks: bool,
    /// Whether several tokens of a sequence in one step are cheap, and have the logits that they
    /// would have one by one.
    pub verifies_exactly: bool,
    /// The width of the hidden states that it gives, or 0 if it gives none.
    pub embedding_width: usize,
}

impl Capabilities {
    /// One pool without a limit, and none of the options.
    pub const fn new(sequences: usize) -> Self {
        Self {
            sequences,
            pools: 1,
            pages: usize::MAX,
            page_tokens: 128,
            step_tokens: usize::MAX,
            forks: false,
            verifies_exactly: false,
            embedding_width: 0,
        }
    }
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
