//! Choosing the work of a step.
//!
//! Tasks are served oldest first. A decoding task always gets its token, and prompts share a budget
//! that keeps the step short. When pages run out, the newest task gives up its own and waits to be
//! computed again. The oldest is never pre-empted and always advances, so nobody starves.

use std::ops::Range;

use super::{Running, Scheduler};
use crate::Model;

/// Beside running replies, a step takes only this part of its prompt tokens, so that they flow.
const BUDGET_DIVISOR_WHILE_DECODING: usize = 4;

/// When pools are compared, a running task counts as this many tokens of work.
const TASK_TOKENS: usize = 32;

/// One task's part of a step.
#[derive(Debug)]
pub(super) struct Chunk {
    /// The task's index among the running.
    pub(super) running: usize,
    /// The positions of the task's own tokens that are fed.
    pub(super) positions: Range<usize>,
    /// Guesses at the tokens that follow, which are fed after them.
    pub(super) draft: Vec<u32>,
}

struct Plan {
    chunks: Vec<Chunk>,
    /// By pool: the prompt tokens that the step can still take.
    budgets: Vec<usize>,
    has_preempted: bool,
}

impl<M: Model> Scheduler<M> {
    /// Reserves the pages of the next step, and gives its chunks.
    pub(super) fn plan(&mut self) -> Result<Vec<Chunk>, M::Error> {
        self.running.sort_by_key(|running| running.task.arrival);
        let capabilities = self.cache.capabilities;
        let decoding: Vec<_> = self.running.iter().map(|one| self.is_decoding(one)).collect();
        let divisor = if decoding.contains(&true) { BUDGET_DIVISOR_WHILE_DECODING } else { 1 };
        let budgets = vec![capabilities.step_tokens.div_ceil(divisor); capabilities.pools];
        let mut plan = Plan { chunks: Vec::new(), budgets, has_preempted: false };

        let tasks = self.running.iter_mut().zip(&decoding).filter(|(_, decodes)| **decodes);
        let tasks = tasks.map(|(running, _)| &mut running.task).collect();
        let mut drafts = self.speculator.draft(tasks)?.into_iter();
        let work: Vec<_> = (self.running.iter().zip(decoding))
            .map(|(running, decodes)| {
                (running.task.arrival, decodes.then(|| drafts.next()).flatten())
            })
            .collect();
        for (arrival, draft) in work {
            // It is gone if an older task has pre-empted it.
            if let Ok(index) = self.running.binary_search_by_key(&arrival, |one| one.task.arrival) {
                self.schedule(index, draft, &mut plan)?;
            }
        }
        while !plan.has_preempted && self.admit(&mut plan)? {}
        Ok(plan.chunks)
    }

    fn is_decoding(&self, Running { task, sequence }: &Running) -> bool {
        task.has_begun() && self.cache.tokens(*sequence).len() + 1 == task.tokens.len()
    }

    /// Gives a running task its chunk. Only a decoding task has a `draft`, which may be empty.
    fn schedule(
        &mut self,
        index: usize,
        draft: Option<Vec<u32>>,
        plan: &mut Plan,
    ) -> Result<(), M::Error> {
        let Running { sequence, ref task } = self.running[index];
        let (pool, start) = (self.cache.pool(sequence), self.cache.tokens(sequence).len());
        let mut positions = start..task.tokens.len();
        if draft.is_none() {
            positions.end = start + positions.len().min(plan.budgets[pool]);
            plan.budgets[pool] -= positions.len();
        }
        if positions.is_empty() {
            return Ok(());
        }
        while !self.cache.extend(sequence, &self.running[index].task.tokens[positions.clone()])? {
            let is_in_pool = |running: &Running| self.cache.pool(running.sequence) == pool;
            let newest = self.running.iter().rposition(is_in_pool).unwrap_or(index);
            self.preempt(newest);
            plan.has_preempted = true;
            if newest == index {
                return Ok(());
            }
        }
        let mut draft = draft.unwrap_or_default();
        if !draft.is_empty() && !self.cache.extend(sequence, &draft)? {
            draft.clear();
        }
        plan.chunks.push(Chunk { running: index, positions, draft });
        Ok(())
    }

    /// What is not evicted of its tokens in the meantime, it finds in the cache again.
    fn preempt(&mut self, index: usize) {
        let task = self.retire(index);
        let place = self.waiting.partition_point(|other| other.arrival < task.arrival);
        self.waiting.insert(place, task);
        self.totals.preemptions += 1;
    }

    /// Starts the oldest waiting task where it has least to wait for, if there is room.
    fn admit(&mut self, plan: &mut Plan) -> Result<bool, M::Error> {
        let Some(task) = self.waiting.front() else { return Ok(false) };
        if self.running.len() >= self.most_running || plan.budgets.iter().all(|&left| left == 0) {
            return Ok(false);
        }
        let mut loads = vec![0; plan.budgets.len()];
        for Running { task, sequence } in &self.running {
            let unplanned = task.tokens.len().saturating_sub(self.cache.tokens(*sequence).len());
            loads[self.cache.pool(*sequence)] += TASK_TOKENS + unplanned;
        }
        let (pools, len) = (0..loads.len(), task.tokens.len());
        let offers = pools.filter_map(|pool| self.cache.offer(pool, task.reusable(), len));
        let best = offers.min_by_key(|offer| loads[offer.pool] + len - offer.cached);
        let offer = best.filter(|offer| !offer.is_pending && plan.budgets[offer.pool] > 0);
        let Some(offer) = offer else { return Ok(false) };

        let sequence = self.cache.open(offer)?;
        let Some(mut task) = self.waiting.pop_front() else { return Ok(false) };
        if let Some(queued) = task.queued.take() {
            let cached = self.cache.tokens(sequence).len();
            self.totals.prompt_tokens += len as u64;
            self.totals.cached_tokens += cached as u64;
            if let Some(writer) = task.writer_mut() {
                (writer.reply.queue_time, writer.reply.cached_tokens) = (queued.elapsed(), cached);
            }
        }
        self.running.push(Running { task, sequence });
        self.schedule(self.running.len() - 1, None, plan)?;
        Ok(true)
    }
}
