//! From tokens, one at a time, to pieces of text that will not be taken back.

use std::mem;

use crate::{Error, Tokenizer};

/// A character has at most this many bytes, and so spans at most this many tokens.
const CHARACTER_TOKENS: usize = 4;

/// After this many tokens that end no character, all but the last is settled, to stay linear.
const MAX_PENDING: usize = 64;

/// Decodes the new tokens after the previous few, because a token's text may depend on what comes
/// before it, and waits for the rest of a character that is split over tokens.
#[derive(Debug, Clone, Default)]
pub(crate) struct Decoder {
    previous: Vec<u32>,
    /// What is settled of the text of `previous`.
    settled: String,
    pending: Vec<u32>,
}

impl Decoder {
    pub(crate) fn after(prompt: &[u32], tokenizer: &Tokenizer) -> Result<Self, Error> {
        for len in 1..=CHARACTER_TOKENS.min(prompt.len()) {
            let tail = &prompt[prompt.len() - len..];
            let settled = tokenizer.decode(tail)?;
            if !settled.contains(char::REPLACEMENT_CHARACTER) {
                return Ok(Self { previous: tail.to_vec(), settled, pending: Vec::new() });
            }
        }
        Ok(Self::default())
    }

    /// The text that is now settled. At the `last` token that is all of it.
    pub(crate) fn push(
        &mut self,
        token: Option<u32>,
        last: bool,
        tokenizer: &Tokenizer,
    ) -> Result<String, Error> {
        self.pending.extend(token);
        let both = tokenizer.decode(&[&self.previous[..], &self.pending].concat())?;
        let mut text = match both.strip_prefix(&self.settled) {
            Some(text) => text.to_owned(),
            None => tokenizer.decode(&self.pending)?,
        };
        let is_split = !last && text.ends_with(char::REPLACEMENT_CHARACTER);
        if (is_split || text.is_empty()) && self.pending.len() < MAX_PENDING {
            return Ok(String::new());
        }
        self.previous = mem::take(&mut self.pending);
        self.settled = tokenizer.decode(&self.previous)?;
        if is_split {
            text.pop();
            self.settled.pop();
        }
        Ok(text)
    }
}

/// Holds back the end of the text for as long as it could be the start of a stop string.
#[derive(Debug, Default)]
pub(crate) struct StopFilter {
    held: String,
}

impl StopFilter {
    /// The text that may be shown, and whether a stop string follows it.
    pub(crate) fn push(&mut self, text: &str, last: bool, stops: &[String]) -> (String, bool) {
        self.held += text;
        let stop = stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let starts_a_stop = |&at: &usize| stops.iter().any(|s| s.starts_with(&self.held[at..]));
        let doubtful = || self.held.char_indices().map(|(at, _)| at).find(starts_a_stop);
        let end = stop.or_else(|| doubtful().filter(|_| !last)).unwrap_or(self.held.len());
        (self.held.drain(..end).collect(), stop.is_some())
    }
}
