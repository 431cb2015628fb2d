//! What a generator needs of a model.

use headspan_feed::{Candidate, Feed, Input, Output, Values, Want};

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
    /// By default each wanted token is a [`feed`](Self::feed) of its own. That cannot give hidden
    /// states, so a model that has them should override this.
    fn run(
        &mut self,
        inputs: &[Input<'_>],
        deliver: &mut dyn FnMut(Output<'_>),
    ) -> Result<(), Self::Error> {
        let vocabulary = self.limits().vocabulary;
        for (index, input @ Input { sequence, tokens, want, .. }) in inputs.iter().enumerate() {
            let mut feed = |tokens, wanted| {
                let mut candidates = self.feed(&[Feed { sequence: *sequence, tokens }], wanted)?;
                Ok::<_, Self::Error>(candidates.pop().unwrap_or_default())
            };
            let (all, mut fed) = (Wanted::new(vocabulary, None), 0);
            for token in input.wanted_tokens() {
                let new = &tokens[fed..=token];
                fed = token + 1;
                let values = match *want {
                    Want::Top { k, below, .. } => {
                        let wanted = Wanted::new(below.min(vocabulary), Some(k));
                        Values::Top(wanted.select(feed(new, wanted)?).into())
                    }
                    Want::Logits { .. } => {
                        Values::Logits(by_id(feed(new, all)?, vocabulary).into())
                    }
                    Want::Chosen { ref ids, .. } => {
                        let logits = by_id(feed(new, all)?, vocabulary);
                        let logit = |&token: &u32| {
                            logits.get(token as usize).ok_or(Error::Token { token, vocabulary })
                        };
                        Values::Chosen(
                            ids.iter().map(|id| logit(id).copied()).collect::<Result<_, _>>()?,
                        )
                    }
                    Want::Hidden { .. } => return Err(Error::NoHiddenStates.into()),
                    Want::Nothing => continue,
                };
                deliver(Output::new(index, token, values));
            }
            if fed < tokens.len() {
                feed(&tokens[fed..], Wanted::new(vocabulary, Some(1)))?;
            }
        }
        Ok(())
    }

    /// Empties the sequence `to`, and starts it with the first `len` tokens of `from` if the model
    /// can share their cache. Returns how many it then has, by default none: the caller feeds the rest.
    fn fork(&mut self, from: usize, to: usize, len: usize) -> Result<usize, Self::Error> {
        let _ = (from, len);
        self.truncate(to, 0).map(|()| 0)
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

    /// Just these of a model's `candidates`, in the order of [`Values::Top`].
    fn select(self, mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        candidates.retain(|candidate| (candidate.id as usize) < self.below);
        candidates.sort_by(|a, b| {
            let nan_first = || b.logit.is_nan().cmp(&a.logit.is_nan());
            b.logit.partial_cmp(&a.logit).unwrap_or_else(nan_first).then(a.id.cmp(&b.id))
        });
        candidates.truncate(self.top.unwrap_or(usize::MAX));
        candidates
    }
}

/// One logit for each id. A token that is no candidate is impossible.
fn by_id(candidates: Vec<Candidate>, vocabulary: usize) -> Vec<f32> {
    let mut logits = vec![f32::NEG_INFINITY; vocabulary];
    for Candidate { id, logit } in candidates {
        if let Some(place) = logits.get_mut(id as usize) {
            *place = logit;
        }
    }
    logits
}
