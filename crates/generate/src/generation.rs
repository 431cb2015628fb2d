//! One request on a scheduler of its own, as an iterator.

use std::collections::VecDeque;
use std::panic::RefUnwindSafe;

use crate::{Error, Event, Model, Reply, Request, Scheduler};

/// Replies in the making, as an iterator of events. Work is done only on demand, so dropping it
/// cancels the rest.
#[derive(Debug)]
#[must_use = "a generation does nothing until it is iterated"]
pub struct Generation<'a, M> {
    scheduler: &'a mut Scheduler<M>,
    events: VecDeque<Result<Event, Error>>,
}

// Only a stored error keeps this from being derived.
impl<M: RefUnwindSafe> RefUnwindSafe for Generation<'_, M> {}

impl<'a, M: Model> Generation<'a, M> {
    /// The scheduler must be idle.
    pub(crate) fn new(scheduler: &'a mut Scheduler<M>, mut request: Request) -> Self {
        // Here `max_tokens` is only an upper limit: a reply ends with the cache, as with the context.
        request.is_open_ended = true;
        let refusal = scheduler.submit(request).err();
        Self { scheduler, events: refusal.into_iter().map(Err).collect() }
    }

    /// Runs to the end, and gives the replies in the order of their prompts, and then of their
    /// choices.
    pub fn replies(self) -> Result<Vec<Reply>, M::Error> {
        let mut replies = Vec::new();
        for event in self {
            if let Event::Done { prompt, choice, reply } = event? {
                replies.push(((prompt, choice), reply));
            }
        }
        replies.sort_by_key(|&(place, _)| place);
        Ok(replies.into_iter().map(|(_, reply)| reply).collect())
    }

    /// Only the pieces of text, which suits a single prompt.
    pub fn text(self) -> impl Iterator<Item = Result<String, M::Error>> {
        self.filter_map(|event| match event {
            Ok(Event::Token { text, .. }) if !text.is_empty() => Some(Ok(text)),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        })
    }
}

impl<M: Model> Iterator for Generation<'_, M> {
    type Item = Result<Event, M::Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.events.is_empty() && !self.scheduler.is_idle() {
            match self.scheduler.step() {
                Ok(updates) => self.events.extend(updates.into_iter().map(|update| update.event)),
                Err(error) => return Some(Err(error)),
            }
        }
        self.events.pop_front().map(|event| event.map_err(Into::into))
    }
}
