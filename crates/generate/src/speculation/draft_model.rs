//! Drafting by a smaller model, which follows each reply in a cache of its own.
//!
//! It samples with the reply's own noise, so it draws the same token whenever the two models
//! nearly agree, at any temperature.

use headspan_feed::{Input, Output, Values, Want};

use super::{HitRate, best_len};
use crate::Model;
use crate::scheduler::{Cache, Task, common_prefix};

/// The longest draft. Unlike a lookup's, each token of it takes a step of the draft model.
const MAX_DRAFT: usize = 7;

/// What such a step costs, as a part of the large model's.
const STEP_COST: f32 = 0.1;

/// The draft model samples from this many candidates at most.
const CANDIDATES: usize = 64;

/// The hit rate that a reply starts with.
const FIRST_RATE: f32 = 0.7;

/// While it has backed off, it tries one token in this many steps, to see if things have changed.
const PROBE_INTERVAL: usize = 8;

#[derive(Debug)]
pub(super) struct DraftModel<M> {
    pub(super) cache: Cache<M>,
}

/// The draft model's side of one reply.
#[derive(Debug)]
pub(super) struct Follower {
    sequence: Option<usize>,
    rate: HitRate,
    /// The last draft, and the position of its first token.
    last: (Vec<u32>, usize),
    /// The steps since it last drafted.
    rested: usize,
}

impl Default for Follower {
    fn default() -> Self {
        Self { sequence: None, rate: HitRate(FIRST_RATE), last: (Vec::new(), 0), rested: 0 }
    }
}

impl Follower {
    /// Holds the last draft against `tokens`, and says how long the next should be.
    fn next_len(&mut self, tokens: &[u32], cost: f32) -> usize {
        let (draft, start) = &mut self.last;
        let hits = common_prefix(draft, &tokens[*start..]);
        (0..draft.len().min(hits + 1)).for_each(|index| self.rate.record(index < hits));
        draft.clear();
        let len = best_len([self.rate.0; MAX_DRAFT].into_iter(), cost + STEP_COST);
        self.rested = if len == 0 { (self.rested + 1) % PROBE_INTERVAL } else { 0 };
        len.max(usize::from(self.rested == 0))
    }
}

/// A draft that is being written.
struct Attempt {
    /// The index of its task.
    task: usize,
    sequence: usize,
    len: usize,
    /// What the draft model must see before its next guess.
    unfed: Vec<u32>,
}

impl<M: Model> DraftModel<M> {
    pub(super) fn new(model: M) -> Self {
        Self { cache: Cache::new(model) }
    }

    /// Writes those of the tasks' `drafts` that are still empty, where that is likely to pay.
    pub(super) fn fill(
        &mut self,
        tasks: &mut [&mut Task],
        drafts: &mut [Vec<u32>],
        cost: f32,
    ) -> Result<(), M::Error> {
        let mut attempts = Vec::new();
        for (index, task) in tasks.iter_mut().enumerate() {
            let len = task.guesser.follower.next_len(&task.tokens, cost).min(task.growth());
            if len > 0 && drafts[index].is_empty() {
                attempts.extend(self.begin(task, index, len)?);
            }
        }
        while !attempts.is_empty() {
            for (attempt, guess) in self.step(&mut attempts, tasks)?.into_iter().enumerate() {
                let Attempt { task, len, ref mut unfed, .. } = attempts[attempt];
                drafts[task].extend(guess);
                tasks[task].guesser.follower.last =
                    (drafts[task].clone(), tasks[task].tokens.len());
                *unfed = guess.filter(|_| drafts[task].len() < len).into_iter().collect();
            }
            attempts.retain(|attempt| !attempt.unfed.is_empty());
        }
        Ok(())
    }

    pub(super) fn release(&mut self, follower: &mut Follower) {
        if let Some(sequence) = follower.sequence.take() {
            self.cache.release(sequence);
        }
    }

    /// Takes a task's sequence back to where it agrees with the reply, unless it has no room.
    fn begin(
        &mut self,
        task: &mut Task,
        index: usize,
        len: usize,
    ) -> Result<Option<Attempt>, M::Error> {
        let (limits, tokens) = (self.cache.model.limits(), &task.tokens);
        if tokens.len() + len > limits.context || limits.check(tokens).is_err() {
            return Ok(None);
        }
        let (follower, reusable) = (&mut task.guesser.follower, &tokens[..tokens.len() - 1]);
        if follower.sequence.is_none() {
            let offer = self.cache.offer(0, reusable, tokens.len() + len);
            let offer = offer.filter(|offer| !offer.is_pending);
            follower.sequence = offer.map(|offer| self.cache.open(offer)).transpose()?;
        }
        let Some(sequence) = follower.sequence else { return Ok(None) };
        let agreed = common_prefix(self.cache.tokens(sequence), reusable);
        self.cache.truncate(sequence, agreed)?;
        // A long prompt is caught up with over several steps.
        let unfed = tokens[agreed..].iter().take(self.cache.capabilities.step_tokens);
        Ok(Some(Attempt { task: index, sequence, len, unfed: unfed.copied().collect() }))
    }

    /// Feeds the attempts that have room, and gives a guess for each that has caught up.
    fn step(
        &mut self,
        attempts: &mut Vec<Attempt>,
        tasks: &[&mut Task],
    ) -> Result<Vec<Option<u32>>, M::Error> {
        let (mut inputs, mut positions) = (Vec::new(), Vec::new());
        for attempt in attempts.split_off(0) {
            let task = &tasks[attempt.task];
            let Some(writer) = task.writer() else { continue };
            if self.cache.extend(attempt.sequence, &attempt.unfed)? {
                let (position, sampler) =
                    (self.cache.tokens(attempt.sequence).len(), writer.rules.sampler);
                let k = sampler.top_k.map_or(CANDIDATES, |k| k.min(CANDIDATES));
                let want = match position >= task.tokens.len() {
                    true => Want::Top { last: 1, k, below: sampler.below },
                    false => Want::Nothing,
                };
                inputs.push(Input::new(attempt.sequence, attempt.unfed.clone(), want));
                positions.push((writer, position));
                attempts.push(attempt);
            }
        }
        let mut guesses = vec![None; inputs.len()];
        let mut guess = |Output { input, values, .. }: Output<'_>| {
            if let Values::Top(top) = values {
                let (writer, position) = positions[input];
                guesses[input] =
                    writer.rules.sampler.pick(top.iter().copied(), writer.noise, position).ok();
            }
        };
        if !inputs.is_empty() {
            self.cache.model.run(&inputs, &mut guess)?;
        }
        attempts.iter().for_each(|attempt| self.cache.commit(attempt.sequence));
        Ok(guesses)
    }
}
