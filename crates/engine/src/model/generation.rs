use headspan_generate::{Event, Reply};

use super::{RankedModel, Result};

/// Replies in the making, as an iterator of events. Work is done only on demand, so dropping it
/// cancels the rest.
#[derive(Debug)]
#[must_use = "a generation does nothing until it is iterated"]
pub struct Generation<'a>(pub(super) headspan_generate::Generation<'a, RankedModel>);

impl Generation<'_> {
    /// Runs to the end, and gives the replies in the order of their prompts.
    pub fn replies(self) -> Result<Vec<Reply>> {
        self.0.replies()
    }

    /// Only the pieces of text, which suits a single prompt.
    pub fn text(self) -> impl Iterator<Item = Result<String>> {
        self.0.text()
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}
