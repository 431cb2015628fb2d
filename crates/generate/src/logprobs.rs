//! Log-probabilities, as the model gives them: before temperature, penalties and any format.

use serde::Serialize;

use crate::Error;
use crate::sampling::{candidates, top_k};

/// What OpenAI reports for a token that is all but impossible. JSON has no infinity.
const FLOOR: f32 = -9999.0;

/// How likely a token was, and which tokens were likeliest in its place.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token.
    pub id: u32,
    /// The natural logarithm of its probability, and at least -9999.
    pub logprob: f32,
    /// Likeliest first.
    pub top: Vec<Logprob>,
}

/// One of the likeliest tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Logprob {
    /// The token.
    pub id: u32,
    /// The natural logarithm of its probability, and at least -9999.
    pub logprob: f32,
}

/// The logarithm of the softmax of one token's logits.
pub(crate) struct LogSoftmax<'a> {
    logits: &'a [f32],
    normaliser: f64,
}

impl<'a> LogSoftmax<'a> {
    pub(crate) fn new(logits: &'a [f32]) -> Result<Self, Error> {
        let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from(libm::expf(logit - max))).sum();
        let normaliser = f64::from(max) + libm::log(sum);
        normaliser.is_finite().then_some(Self { logits, normaliser }).ok_or(Error::NotFinite)
    }

    /// Those of `id`, and of the `top` likeliest among the ids `below` a limit.
    pub(crate) fn logprobs(&self, id: u32, top: usize, below: usize) -> Logprobs {
        let of = |id| ((f64::from(self.logits[id as usize]) - self.normaliser) as f32).max(FLOOR);
        let likeliest = top_k(candidates(self.logits).take(below), top).into_iter();
        let top =
            likeliest.map(|candidate| Logprob { id: candidate.id, logprob: of(candidate.id) });
        Logprobs { id, logprob: of(id), top: top.collect() }
    }
}
