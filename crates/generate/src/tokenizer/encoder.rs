//! Encoding a text of any length in bounded memory.
//!
//! A token depends on its neighbours, so pieces cannot simply be encoded one by one. Instead each
//! round encodes a stretch that overlaps the last one, and keeps only tokens far from both ends.

use super::{Tokenizer, failed, guarded};
use crate::Error;

/// How far a token must lie from a cut in the text. No real word or merge reaches this far.
const MARGIN_BYTES: usize = 2 << 10;
/// The new text in a round. Encoding takes over a hundred times this in memory.
const ROUND_BYTES: usize = 32 << 10;

/// Gives the tokens of [`Tokenizer::encode`] for a text that comes in pieces. Every call takes
/// the same tokenizer.
#[derive(Debug, Default)]
pub struct Encoder {
    /// The end of what has been encoded, and all that has not.
    text: String,
    /// The last token that was given out, at its place in `text`.
    last: Option<Placed>,
    /// How much of `text` the last round left.
    left: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Placed {
    id: u32,
    start: usize,
    end: usize,
}

impl Encoder {
    /// Takes the next piece of the text, and gives the tokens that are now settled.
    pub fn push(&mut self, tokenizer: &Tokenizer, mut piece: &str) -> Result<Vec<u32>, Error> {
        let mut ids = Vec::new();
        while let Some((some, rest)) = split_round(piece) {
            self.text += some;
            piece = rest;
            if self.text.len() >= ROUND_BYTES.max(2 * self.left) {
                self.settle(tokenizer, &mut ids)?;
                self.left = self.text.len();
            }
        }
        Ok(ids)
    }

    /// Gives the rest of the tokens.
    pub fn finish(self, tokenizer: &Tokenizer) -> Result<Vec<u32>, Error> {
        if self.last.is_none() {
            return tokenizer.encode(&self.text);
        }
        let tokens = self.encode(tokenizer)?;
        let ending = tokenizer.encode("")?.into_iter().skip(tokenizer.beginning().len());
        Ok(tokens[self.first_new(&tokens)..].iter().map(|token| token.id).chain(ending).collect())
    }

    fn settle(&mut self, tokenizer: &Tokenizer, ids: &mut Vec<u32>) -> Result<(), Error> {
        let tokens = self.encode(tokenizer)?;
        let first = self.first_new(&tokens);
        // The tokens of one character's bytes share its place, and stay together.
        let cut_before = |limit: usize| {
            let is_cut = |pair: &[Placed]| pair[0].end <= pair[1].start && pair[0] != pair[1];
            tokens.windows(2).rposition(|pair| pair[1].start <= limit && is_cut(pair))
        };
        let Some(last) = cut_before(self.text.len() - MARGIN_BYTES).filter(|&last| last >= first)
        else {
            return Ok(());
        };
        if self.last.is_none() {
            ids.extend(tokenizer.beginning());
        }
        ids.extend(tokens[first..=last].iter().map(|token| token.id));
        let Placed { id, start, end } = tokens[last];
        let kept = cut_before(start.saturating_sub(MARGIN_BYTES)).map_or(0, |cut| tokens[cut].end);
        let kept = self.text.floor_char_boundary(kept.min(start));
        self.text.drain(..kept);
        self.last = Some(Placed { id, start: start - kept, end: end - kept });
        Ok(())
    }

    /// The index of the first token that has not been given out.
    fn first_new(&self, tokens: &[Placed]) -> usize {
        let Some(last) = self.last else { return 0 };
        // Only in a run of one letter that is longer than the margin can the rounds disagree.
        let after = || tokens.partition_point(|token| token.start < last.end);
        tokens.iter().rposition(|token| *token == last).map_or_else(after, |index| index + 1)
    }

    fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<Placed>, Error> {
        let encoding = guarded(|| tokenizer.inner.encode(&*self.text, false));
        let encoding = encoding.map_err(failed)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.map(|(&id, &(start, end))| Placed { id, start, end }).collect())
    }
}

/// At most a round's worth of `text`, and the rest. `None` if it is empty.
fn split_round(text: &str) -> Option<(&str, &str)> {
    (!text.is_empty()).then(|| text.split_at(text.floor_char_boundary(ROUND_BYTES)))
}
