//! Drafting by lookup: where the last few tokens have occurred before, guess what followed then.

use super::{HitRate, best_len};

/// The longest draft. With its own token, a reply then feeds 16 in a step.
const MAX_DRAFT: usize = 15;

/// A match is followed back this far, which tells apart the lines of repetitive code.
const MAX_MATCH: usize = 64;

/// The hit rates that a reply starts with, for matches of 1, 2 to 3, 4 to 7, 8 to 15, and more
/// tokens.
const FIRST_RATES: [f32; 5] = [0.15, 0.3, 0.5, 0.7, 0.9];

#[derive(Debug)]
pub(super) struct Lookup {
    rates: [HitRate; FIRST_RATES.len()],
    last: Option<Match>,
}

/// The `len` tokens before `end` are also those before `source`.
#[derive(Debug, Clone, Copy)]
struct Match {
    source: usize,
    end: usize,
    len: usize,
}

impl Default for Lookup {
    fn default() -> Self {
        Self { rates: FIRST_RATES.map(HitRate), last: None }
    }
}

impl Lookup {
    /// The guesses after `tokens` that are worth their `cost`.
    pub(super) fn draft(&mut self, tokens: &[u32], cost: f32) -> Vec<u32> {
        self.learn(tokens);
        self.last = longest_match(tokens);
        let Some(Match { source, end, len }) = self.last else { return Vec::new() };
        let guesses = best_len((len..len + MAX_DRAFT).map(|matched| self.rate(matched).0), cost);
        // A match that runs into the end of the text goes round again.
        tokens[source..end].iter().copied().cycle().take(guesses).collect()
    }

    /// Holds the last match against what has come since. That is free, and works as well where it
    /// was not drafted, so lookup recovers after it has backed off.
    fn learn(&mut self, tokens: &[u32]) {
        let Some(Match { source, end, len }) = self.last else { return };
        for (offset, (guess, actual)) in tokens[source..].iter().zip(&tokens[end..]).enumerate() {
            self.rate(len + offset).record(guess == actual);
            if guess != actual {
                break;
            }
        }
    }

    fn rate(&mut self, matched: usize) -> &mut HitRate {
        &mut self.rates[(matched.ilog2() as usize).min(FIRST_RATES.len() - 1)]
    }
}

/// The latest of the longest. A scan is far quicker than the step that attends to the same tokens.
fn longest_match(tokens: &[u32]) -> Option<Match> {
    let mut best = Match { source: 0, end: tokens.len(), len: 0 };
    for source in (1..tokens.len()).rev() {
        let pairs = tokens[..source].iter().rev().zip(tokens.iter().rev());
        let len = pairs.take(MAX_MATCH).take_while(|(a, b)| a == b).count();
        if len > best.len {
            (best.source, best.len) = (source, len);
        }
        if len == MAX_MATCH {
            break;
        }
    }
    (best.len > 0).then_some(best)
}
