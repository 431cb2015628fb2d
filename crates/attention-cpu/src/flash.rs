//! The flash kernel's prefill path: each task takes a few stripes through the keys, stream by stream
//! and tile by tile, and never holds more than one stripe's scores on one tile.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use headspan_attention::Sequence;

use crate::aligned::Aligned;
use crate::call::{Call, Group, KeyValues};
use crate::decode::FEW_TOKENS;
use crate::source::{Number, Stored};
use crate::stripe::{self, Stripe, Wide};
use crate::tree::{LEVELS, Visit};
use crate::{TILE, sight};

/// The most bytes of stripes in a task. More stripes share each fetch of a tile, until what they use
/// of this at one time, about half, no longer fits in L2 beside it.
const TASK_BYTES: usize = 768 << 10;

#[derive(Default)]
pub(crate) struct Flash<R: Number> {
    tasks: Vec<(Group, Range<usize>)>,
    workers: Vec<Mutex<Worker<R>>>,
}

#[derive(Default)]
struct Worker<R: Number> {
    stripes: Vec<Stripe<R>>,
    keys: Wide<R>,
    values: Wide<R>,
    scores: Aligned<R>,
    spare: Aligned<R>,
    /// The addresses to prefetch.
    lines: Vec<usize>,
}

impl<R: Number> Flash<R> {
    pub(crate) fn run<E: Stored<Real = R>>(
        &mut self,
        call: &Call<R>,
        data: &KeyValues<E>,
        wanted: impl Fn(&Sequence) -> bool,
    ) {
        self.cut_tasks(call, wanted);
        let tasks = &self.tasks;
        call.cpu.for_each_with(&mut self.workers, tasks.len(), |worker, index| {
            // SAFETY: the tasks partition the rows.
            unsafe { worker.attend(call, data, tasks[index].clone()) };
        });
    }

    /// Late rows come first, as they see the most keys, and tasks shrink towards the end, so that
    /// the threads finish together.
    fn cut_tasks(&mut self, call: &Call<R>, wanted: impl Fn(&Sequence) -> bool) {
        let (heads, width) = (call.problem.heads, stripe::full_width(call));
        let stripe_bytes = width * (heads.key_dim + LEVELS * heads.value_dim) * size_of::<R>();
        let most = (TASK_BYTES / stripe_bytes).max(1);
        let mut left: usize =
            call.groups(&wanted).map(|group| call.rows(group).div_ceil(width)).sum();
        // A few tokens share one pass over the keys, unless that would leave threads idle.
        let together = (left / call.cpu.threads()).clamp(1, most);
        self.tasks.clear();
        for group in call.groups(&wanted) {
            let mut end = call.rows(group);
            let fewest = if group.queries.len <= FEW_TOKENS { together } else { 1 };
            while end > 0 {
                let stripes = (left / (2 * call.cpu.threads() - 1))
                    .clamp(fewest, most)
                    .min(end.div_ceil(width));
                let start = (end.div_ceil(width) - stripes) * width;
                self.tasks.push((group, start..end));
                (end, left) = (start, left - stripes);
            }
        }
    }

    /// The scratch of the thread that has the most.
    pub(crate) fn scratch_bytes(&self) -> usize {
        let bytes = |worker: &Mutex<Worker<R>>| {
            let Worker { stripes, keys, values, scores, spare, lines } =
                &*worker.lock().unwrap_or_else(PoisonError::into_inner);
            let stripes: usize = stripes.iter().map(Stripe::bytes).sum();
            stripes
                + keys.bytes()
                + values.bytes()
                + scores.bytes()
                + spare.bytes()
                + size_of_val(&**lines)
        };
        size_of_val(&*self.tasks) + self.workers.iter().map(bytes).max().unwrap_or(0)
    }
}

impl<R: Number> Worker<R> {
    /// # Safety
    /// No other task may have any of these rows.
    unsafe fn attend<E: Stored<Real = R>>(
        &mut self,
        call: &Call<R>,
        data: &KeyValues<E>,
        task: (Group, Range<usize>),
    ) {
        let group = task.0;
        let stripes = stripe::start_all(&mut self.stripes, call, task, &mut self.spare);
        self.scores.resize(TILE * stripe::full_width(call));
        let mut visits = stripe::tiles(stripes, call).in_tree_order().peekable();
        while let Some(Visit { leaf, tile }) = visits.next() {
            let seen = stripe::look_all(stripes, call, tile);
            if seen == 0 {
                continue;
            }
            self.keys.load_keys(call, &data.key_tile(group, tile), seen);
            self.values.load_values(call, &data.value_tile(group, tile), seen);
            let next = visits.peek().map(|&Visit { tile, .. }| {
                (tile, [data.key_tile(group, tile), data.value_tile(group, tile)])
            });
            let share = TILE.div_ceil(stripes.len());
            for index in 0..stripes.len() {
                if stripes[index].sight.any == 0 {
                    continue;
                }
                // Its products hide the fetching of its share of the next tile, and of the next
                // stripe's biases. More of those would not stay in L2: their rows share a few sets.
                self.lines.clear();
                if let Some((next_tile, sides)) = &next {
                    for side in sides {
                        for turn in index * share..TILE.min((index + 1) * share) {
                            self.lines.extend(side.lines(turn).map(<*const E>::addr));
                        }
                    }
                    // Looking at a tile usually reads one row.
                    stripes[index].sight.list_biases(call, *next_tile, 1, &mut self.lines);
                }
                let after = stripes.get(index + 1).map(|stripe| (stripe, tile));
                if let Some((stripe, tile)) = after.or(next.map(|(tile, _)| (&stripes[0], tile))) {
                    stripe.sight.list_biases(call, tile, usize::MAX, &mut self.lines);
                }
                let stripe = &mut stripes[index];
                let (early, late) = self.lines.split_at(self.lines.len() / 2);
                let keys = sight::even_span(stripe.sight.any);
                let scores = &mut self.scores[..keys.len() * stripe.width];
                stripe.enter(call, leaf);
                stripe.score(call, keys.clone(), &self.keys, scores, early);
                stripe.raise_max(call, scores);
                stripe.exponentiate(call, scores);
                stripe.accumulate(call, keys, &self.values, scores, late);
            }
        }
        for stripe in stripes {
            // SAFETY: the stripes partition this task's rows.
            unsafe { stripe.finish(call, &mut self.spare) };
        }
    }
}
