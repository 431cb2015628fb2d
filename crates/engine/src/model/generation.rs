use std::sync::Arc;

use headspan_generate::{Event, Reply};

use super::budget::CacheBudget;
use super::{RankedModel, Result};

/// Replies in the making, as an iterator of events. Work is done only on demand, so dropping it
/// cancels the rest.
#[derive(Debug)]
#[must_use = "a generation does nothing until it is iterated"]
pub struct Generation<'a> {
    pub(super) events: headspan_generate::Generation<'a, RankedModel>,
    pub(super) budget: Arc<CacheBudget>,
}

impl Generation<'_> {
    /// Runs to the end, and gives the replies in the order of their prompts, and then of their
    /// choices.
    pub fn replies(self) -> Result<Vec<Reply>> {
        self.events.replies().map_err(|error| self.budget.explain(error))
    }

    /// Only the pieces of text, which suits a single prompt.
    pub fn text(self) -> impl Iterator<Item = Result<String>> {
        self.events.text().map(move |text| text.map_err(|error| self.budget.explain(error)))
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.events.next()?.map_err(|error| self.budget.explain(error)))
    }
}
