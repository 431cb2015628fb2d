//! The unit that is scheduled: one reply, or one embedding.

use std::time::{Duration, Instant};

use headspan_feed::{Values, Want};

use super::RequestId;
use crate::speculation::Guesser;
use crate::writer::Writer;
use crate::{Embedding, Error, Event};

#[derive(Debug)]
pub(crate) struct Task {
    pub(crate) request: RequestId,
    /// Its place among all tasks ever submitted. An older task always goes first.
    pub(crate) arrival: u64,
    /// The prompt, and then the reply so far.
    pub(crate) tokens: Vec<u32>,
    pub(crate) goal: Goal,
    pub(crate) guesser: Guesser,
    /// Since when it has waited, until it is first admitted.
    pub(crate) queued: Option<Instant>,
}

#[derive(Debug)]
pub(crate) enum Goal {
    Reply(Box<Writer>),
    Embedding { input: usize, dimensions: usize, result: Option<Embedding> },
}

impl Task {
    pub(crate) fn new(tokens: Vec<u32>, goal: Goal) -> Self {
        let guesser = Guesser::default();
        Self { request: RequestId(0), arrival: 0, tokens, goal, guesser, queued: None }
    }

    pub(crate) fn writer(&self) -> Option<&Writer> {
        match &self.goal {
            Goal::Reply(writer) => Some(writer),
            Goal::Embedding { .. } => None,
        }
    }

    pub(crate) fn writer_mut(&mut self) -> Option<&mut Writer> {
        match &mut self.goal {
            Goal::Reply(writer) => Some(writer),
            Goal::Embedding { .. } => None,
        }
    }

    /// The most tokens that it may yet add to its cache, beyond those that it has. The last token
    /// of a reply is never fed.
    pub(crate) fn growth(&self) -> usize {
        self.writer().map_or(0, |w| (w.max_tokens - w.reply.tokens.len()).saturating_sub(1))
    }

    /// Whether its reply has a token.
    pub(crate) fn has_begun(&self) -> bool {
        self.writer().is_some_and(|writer| !writer.reply.tokens.is_empty())
    }

    pub(crate) fn has_ended(&self) -> bool {
        match &self.goal {
            Goal::Reply(writer) => writer.has_ended,
            Goal::Embedding { result, .. } => result.is_some(),
        }
    }

    /// The tokens whose outputs it does not need, which may therefore come from the cache.
    pub(crate) fn reusable(&self) -> &[u32] {
        &self.tokens[..self.writer().map_or(self.tokens.len() - 1, Writer::next_position)]
    }

    /// What it wants of an input that ends at position `end`.
    pub(crate) fn want(&self, end: usize) -> Want {
        match (end.saturating_sub(self.reusable().len()), self.writer()) {
            (0, _) => Want::Nothing,
            (last, Some(writer)) => writer.want(last),
            (last, None) => Want::Hidden { last },
        }
    }

    /// Takes the next output that it wanted, and gives any token that it adds.
    pub(crate) fn take(
        &mut self,
        values: &Values<'_>,
        events: &mut Vec<Event>,
    ) -> Result<Option<u32>, Error> {
        match (&mut self.goal, values) {
            (Goal::Reply(writer), _) => {
                writer.take(values, events).inspect(|&token| self.tokens.extend(token))
            }
            (Goal::Embedding { dimensions, result, .. }, Values::Hidden(state)) => {
                *result = Some(Embedding::new(state, *dimensions, self.tokens.len())?);
                Ok(None)
            }
            (Goal::Embedding { .. }, _) => Err(Error::WrongOutput),
        }
    }

    /// Counts a step's time towards its prefill or its decode.
    pub(crate) fn spend(&mut self, time: Duration, had_begun: bool) {
        if let Some(Writer { reply, .. }) = self.writer_mut() {
            *(if had_begun { &mut reply.decode_time } else { &mut reply.prefill_time }) += time;
        }
    }

    /// Its last event, once it [has ended](Self::has_ended).
    pub(crate) fn done(self) -> Option<Event> {
        match self.goal {
            Goal::Reply(writer) => Some(writer.done()),
            Goal::Embedding { input, result, .. } => {
                result.map(|embedding| Event::Embedding { prompt: input, embedding })
            }
        }
    }
}
