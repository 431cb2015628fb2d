//! Guessing a reply's next tokens, so that one step can check them all.
//!
//! A decoding step waits for the weights to come from memory, and a few more tokens in it cost
//! little. Guesses come from a [lookup] in the context, or else from a [draft model](draft_model).
//! Each keeps an estimate of how often it is right, and stops guessing where that does not pay.

mod draft_model;
mod lookup;

use std::fmt;
use std::str::FromStr;

use crate::scheduler::Task;
use crate::{Error, Model};
use draft_model::{DraftModel, Follower};
use lookup::Lookup;

/// What one more token adds to a step of one, as a part of it, on a few cores.
const TOKEN_COST: f32 = 0.35;

/// What each other reply in the step adds to that, as arithmetic takes over from memory.
const COST_PER_REPLY: f32 = 0.1;

/// Whether to draft tokens by lookup in the context.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Speculation {
    /// Wherever it cannot change a reply.
    #[default]
    Auto,
    /// Never.
    Off,
    /// Also on a model whose rounding depends on the tokens in a step, such as one on a GPU.
    Lookup,
}

impl fmt::Display for Speculation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Off => "off",
            Self::Lookup => "lookup",
        })
    }
}

impl FromStr for Speculation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let (option, expected) = ("speculation", "auto, off or lookup");
        let known =
            [Self::Auto, Self::Off, Self::Lookup].into_iter().find(|s| s.to_string() == name);
        known.ok_or_else(|| Error::Option { option, expected, value: name.into() })
    }
}

/// What has been learnt about guessing one reply.
#[derive(Debug, Default)]
pub(crate) struct Guesser {
    lookup: Lookup,
    follower: Follower,
}

#[derive(Debug)]
pub(crate) struct Speculator<M> {
    pub(crate) speculation: Speculation,
    verifies_exactly: bool,
    model: Option<DraftModel<M>>,
}

impl<M: Model> Speculator<M> {
    pub(crate) fn new(verifies_exactly: bool) -> Self {
        Self { speculation: Speculation::Auto, verifies_exactly, model: None }
    }

    pub(crate) fn set_model(&mut self, model: M) {
        self.model = Some(DraftModel::new(model));
    }

    /// A draft, perhaps empty, for each of a step's decoding tasks.
    pub(crate) fn draft(&mut self, mut tasks: Vec<&mut Task>) -> Result<Vec<Vec<u32>>, M::Error> {
        let mut drafts = vec![Vec::new(); tasks.len()];
        let cost = TOKEN_COST + COST_PER_REPLY * tasks.len().saturating_sub(1) as f32;
        if cost >= 1.0 {
            return Ok(drafts);
        }
        let looks_up = match self.speculation {
            Speculation::Auto => self.verifies_exactly,
            Speculation::Off => false,
            Speculation::Lookup => true,
        };
        if looks_up {
            for (task, draft) in tasks.iter_mut().zip(&mut drafts) {
                *draft = task.guesser.lookup.draft(&task.tokens, cost);
                draft.truncate(task.growth());
            }
        }
        if let Some(model) = &mut self.model {
            model.fill(&mut tasks, &mut drafts, cost)?;
        }
        Ok(drafts)
    }

    /// For a task that stops running.
    pub(crate) fn release(&mut self, task: &mut Task) {
        if let Some(model) = &mut self.model {
            model.release(&mut task.guesser.follower);
        }
    }

    pub(crate) fn keep_only(&mut self, tokens: &[u32]) -> Result<(), M::Error> {
        self.model.as_mut().map_or(Ok(()), |model| model.cache.keep_only(tokens))
    }
}

/// The length of draft that gives the most tokens for the time. Each guess is right at its `rate`
/// if all before it are, and adds `cost` to a step of time 1.
fn best_len(rates: impl Iterator<Item = f32>, cost: f32) -> usize {
    let (mut chance, mut tokens, mut time) = (1.0, 1.0, 1.0);
    let pays = |rate: &f32| {
        chance *= rate;
        let is_faster = chance / cost > tokens / time;
        (tokens, time) = (tokens + chance, time + cost);
        is_faster
    };
    rates.take_while(pays).count()
}

/// A running estimate of how often a guess is right.
#[derive(Debug, Clone, Copy)]
struct HitRate(f32);

impl HitRate {
    /// About this many guesses are remembered.
    const MEMORY: f32 = 16.0;

    fn record(&mut self, hit: bool) {
        self.0 += (f32::from(hit) - self.0) / Self::MEMORY;
    }
}
