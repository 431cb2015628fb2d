//! A model on its ranks, as the [`Model`] that an [`Engine`](super::Engine) generates with.

use headspan_generate::{Candidate, Feed, Input, Limits, Model, Output, Values, Want, Wanted};

use super::budget::CacheBudget;
use super::protocol::{Answer, Command, Order};
use super::{Error, Job, Result, Setup};

#[derive(Debug)]
pub(super) struct RankedModel {
    job: Job,
    pub(super) setup: Setup,
    pub(super) budget: CacheBudget,
    /// The tokens in each sequence that has been used.
    lengths: Vec<usize>,
}

impl RankedModel {
    pub(super) const fn new(job: Job, setup: Setup, budget: CacheBudget) -> Self {
        Self { job, setup, budget, lengths: Vec::new() }
    }

    pub(super) fn ask(&mut self, command: Command) -> Result<Answer> {
        self.job.send(Order::Obey(command));
        self.job.receive()
    }

    pub(super) fn end(&mut self) -> Result<()> {
        self.job.end()
    }
}

impl Model for RankedModel {
    type Error = Error;

    fn limits(&self) -> Limits {
        self.setup.limits
    }

    fn run(&mut self, inputs: &[Input<'_>], deliver: &mut dyn FnMut(Output<'_>)) -> Result<()> {
        let mut lengths = self.lengths.clone();
        for input in inputs {
            lengths.resize(lengths.len().max(input.sequence + 1), 0);
            lengths[input.sequence] += input.tokens.len();
        }
        self.budget.check(lengths.iter().copied())?;

        let mut answer = self.ask(Command::Run(inputs.iter().map(Input::to_static).collect()))?;
        while let Answer::Outputs(outputs) = answer {
            outputs.into_iter().for_each(&mut *deliver);
            answer = self.job.receive()?;
        }
        match answer {
            Answer::Ran(outputs) => outputs.into_iter().for_each(deliver),
            Answer::Refused(refusal) => return Err(refusal.into()),
            _ => return Err(Error::Ended),
        }
        self.lengths = lengths;
        Ok(())
    }

    fn feed(&mut self, feeds: &[Feed<'_>], wanted: Wanted) -> Result<Vec<Vec<Candidate>>> {
        let top = |k| Want::Top { last: 1, k, below: wanted.below };
        let want = wanted.top.map_or(Want::Logits { last: 1 }, top);
        let inputs: Vec<_> =
            feeds.iter().map(|feed| Input::new(feed.sequence, feed.tokens, want.clone())).collect();
        let mut candidates = vec![Vec::new(); feeds.len()];
        self.run(&inputs, &mut |Output { input, values, .. }| {
            let candidate = |(id, &logit)| Candidate { id, logit };
            candidates[input] = match values {
                Values::Top(top) => top.into_owned(),
                Values::Logits(logits) => (0..).zip(logits.iter()).map(candidate).collect(),
                Values::Chosen(_) | Values::Hidden(_) => unreachable!("neither was wanted"),
            };
        })?;
        Ok(candidates)
    }

    fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        if let Some(held) = self.lengths.get_mut(sequence) {
            *held = len.min(*held);
        }
        self.ask(Command::Truncate { sequence, len }).map(drop)
    }

    fn fork(&mut self, from: usize, to: usize, len: usize) -> Result<usize> {
        let Answer::Forked(shared) = self.ask(Command::Fork { from, to, len })? else {
            return Err(Error::Ended);
        };
        self.lengths.resize(self.lengths.len().max(to + 1), 0);
        self.lengths[to] = shared;
        Ok(shared)
    }
}
