#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Tokens to append to one sequence.
#[derive(Debug, Clone, Copy)]
pub struct Feed<'a> {
    /// Any number that names the sequence. Under `data` it also decides the rank, so count from 0.
    pub sequence: usize,
    /// At least one token, to follow those that the sequence already has.
    pub tokens: &'a [u32],
}

/// A [`Feed`], and what it wants back.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Input<'a> {
    /// As in [`Feed`]. The inputs of one step name distinct sequences.
    pub sequence: usize,
    /// As in [`Feed`].
    pub tokens: Cow<'a, [u32]>,
    /// What to bring back.
    pub want: Want,
}

impl<'a> Input<'a> {
    /// Appends `tokens`, borrowed or owned, to `sequence`.
    pub fn new(sequence: usize, tokens: impl Into<Cow<'a, [u32]>>, want: Want) -> Self {
        Self { sequence, tokens: tokens.into(), want }
    }

    /// The indices of the tokens that each get an [`Output`].
    pub fn wanted_tokens(&self) -> Range<usize> {
        let last = match self.want {
            Want::Nothing => 0,
            Want::Top { last, .. }
            | Want::Logits { last }
            | Want::Chosen { last, .. }
            | Want::Hidden { last } => last,
        };
        self.tokens.len().saturating_sub(last)..self.tokens.len()
    }

    /// A copy that borrows nothing, to send to another thread.
    pub fn to_static(&self) -> Input<'static> {
        Input::new(self.sequence, self.tokens.to_vec(), self.want.clone())
    }
}

/// What to bring back after each of an input's last tokens.
///
/// This and [`Values`] are exhaustive on purpose: a model cannot overlook a kind.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Want {
    /// Nothing: only the KV cache is filled.
    Nothing,
    /// The largest logits. Each rank picks among its own, so little travels.
    Top {
        /// For how many tokens, or all of them if there are fewer.
        last: usize,
        /// How many logits.
        k: usize,
        /// Only ids below this count.
        below: usize,
    },
    /// The logit of every id.
    Logits {
        /// For how many tokens, or all of them if there are fewer.
        last: usize,
    },
    /// The logits of a few ids, such as a reranker's "yes" and "no".
    Chosen {
        /// For how many tokens, or all of them if there are fewer.
        last: usize,
        /// The ids.
        ids: Vec<u32>,
    },
    /// The hidden state after the final norm.
    Hidden {
        /// For how many tokens, or all of them if there are fewer.
        last: usize,
    },
}

/// What a model gives back after one token. An input's outputs come in order, but those of
/// different inputs may be mixed.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Output<'a> {
    /// The index of the input in its step.
    pub input: usize,
    /// The index of the token in that input.
    pub token: usize,
    /// What the input wanted.
    pub values: Values<'a>,
}

impl<'a> Output<'a> {
    /// The `values` after one token of one input.
    pub const fn new(input: usize, token: usize, values: Values<'a>) -> Self {
        Self { input, token, values }
    }

    /// The same, borrowing nothing.
    pub fn into_static(self) -> Output<'static> {
        let values = match self.values {
            Values::Top(top) => Values::Top(top.into_owned().into()),
            Values::Logits(logits) => Values::Logits(logits.into_owned().into()),
            Values::Chosen(logits) => Values::Chosen(logits.into_owned().into()),
            Values::Hidden(state) => Values::Hidden(state.into_owned().into()),
        };
        Output::new(self.input, self.token, values)
    }
}

/// The answer to the [`Want`] of the same name.
#[derive(Debug, Clone, PartialEq)]
pub enum Values<'a> {
    /// Largest first. NaN counts as largest, and of equals the lower id wins.
    Top(Cow<'a, [Candidate]>),
    /// One logit for each id of the vocabulary.
    Logits(Cow<'a, [f32]>),
    /// One logit for each chosen id, in their order.
    Chosen(Cow<'a, [f32]>),
    /// As wide as the residual stream.
    Hidden(Cow<'a, [f32]>),
}

/// A possible next token.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Candidate {
    /// The token.
    pub id: u32,
    /// Its logarithmic probability, plus any constant.
    pub logit: f32,
}
