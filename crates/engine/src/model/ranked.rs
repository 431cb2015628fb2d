//! A model on its ranks, as the [`Model`] that an [`Engine`](super::Engine) generates with.

use std::sync::Arc;

use headspan_attention_cpu::Algorithm;
use headspan_generate::{
    Candidate, Capabilities, Feed, Input, Limits, Model, Output, Values, Want, Wanted,
};
use headspan_parallel::Strategy;

use super::budget::CacheBudget;
use super::protocol::{Answer, Command, Loaded, Order};
use super::{Error, Job, Result, Setup};

/// The sequences that only the prefix cache has, beyond those that may run. Each prompt is compared
/// with all of them, and they bound the memory that finished requests keep.
const IDLE_SEQUENCES: usize = 64;

/// The scheduler keeps within the budget, and whoever else runs the model checks it first.
#[derive(Debug)]
pub(super) struct RankedModel {
    job: Job,
    pub(super) setup: Setup,
    pub(super) budget: Arc<CacheBudget>,
    capabilities: Capabilities,
}

impl RankedModel {
    pub(super) fn new(job: Job, loaded: Loaded) -> Self {
        let Loaded { setup, budget, hidden, step_tokens } = loaded;
        let is_on_cpu = setup.gpu.is_none();
        let idle = if is_on_cpu { IDLE_SEQUENCES } else { 0 };
        let mut capabilities = Capabilities::new(setup.limits.sequences + idle);
        capabilities.pools = if setup.strategy == Strategy::Data { setup.ranks } else { 1 };
        (capabilities.pages, capabilities.page_tokens) = (budget.pages(), budget.page_tokens());
        (capabilities.step_tokens, capabilities.embedding_width) = (step_tokens, hidden);
        capabilities.forks = is_on_cpu;
        capabilities.verifies_exactly = is_on_cpu && job.options.algorithm == Algorithm::default();
        Self { job, setup, budget: Arc::new(budget), capabilities }
    }

    /// Whether the ranks have ended, between two commands.
    pub(super) fn has_ended(&self) -> bool {
        self.job.has_ended()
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

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn pool(&self, sequence: usize) -> usize {
        self.budget.partition.team_of_sequence(sequence)
    }

    fn run(&mut self, inputs: &[Input<'_>], deliver: &mut dyn FnMut(Output<'_>)) -> Result<()> {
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
        self.ask(Command::Truncate { sequence, len }).map(drop)
    }

    fn fork(&mut self, from: usize, to: usize, len: usize) -> Result<usize> {
        let Answer::Forked(shared) = self.ask(Command::Fork { from, to, len })? else {
            return Err(Error::Ended);
        };
        Ok(shared)
    }
}
