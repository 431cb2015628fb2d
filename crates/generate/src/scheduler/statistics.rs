//! What a scheduler is doing, and has done.

use super::Scheduler;
use crate::{Event, Model};

/// A scheduler's load, and its totals since it began. Replies and embeddings count alike.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The replies that wait to start, or to go on after pre-emption.
    pub waiting: usize,
    /// The replies that have a place in the cache.
    pub running: usize,
    /// The tokens in a page of the KV cache.
    pub page_tokens: usize,
    /// The pages that it has room for.
    pub pages: usize,
    /// The pages of running replies. A shared one counts once.
    pub held_pages: usize,
    /// The other pages in use, which are kept for later prompts until their room is needed.
    pub cached_pages: usize,
    /// The tokens of all prompts that have started.
    pub prompt_tokens: u64,
    /// How many of those came from the cache.
    pub cached_tokens: u64,
    /// The tokens of all replies.
    pub generated_tokens: u64,
    /// The replies that came to their end.
    pub finished: u64,
    /// How often a reply had to give up its pages.
    pub preemptions: u64,
    /// The tokens that speculation guessed.
    pub drafted_tokens: u64,
    /// How many of those were right.
    pub accepted_tokens: u64,
}

impl Statistics {
    pub(super) fn count(&mut self, events: &[Event], drafted: usize, accepted: usize) {
        let tokens = events.iter().filter(|event| matches!(event, Event::Token { .. }));
        self.generated_tokens += tokens.count() as u64;
        self.drafted_tokens += drafted as u64;
        self.accepted_tokens += accepted as u64;
    }
}

impl<M: Model> Scheduler<M> {
    /// Its load and its totals.
    pub fn statistics(&self) -> Statistics {
        let (capabilities, held_pages) = (self.cache.capabilities, self.cache.held_pages());
        Statistics {
            waiting: self.waiting.len(),
            running: self.running.len(),
            page_tokens: capabilities.page_tokens,
            pages: capabilities.pages.saturating_mul(capabilities.pools),
            held_pages,
            cached_pages: self.cache.used_pages() - held_pages,
            ..self.totals
        }
    }
}
