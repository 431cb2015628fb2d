//! The three-pass kernel: all the scores of a block of rows, then their softmax, then the weighted
//! sum. Each pass is a parallel loop of its own, so that a profile can tell them apart.

use std::ops::Range;

use tracing::debug_span;

use crate::aligned::Aligned;
use crate::call::{Call, Group, KeyValues};
use crate::sight::{self, Keys};
use crate::source::{Number, Stored};
use crate::stripe::{self, Stripe, Wide};

/// The bytes of scores in a block, unless one stripe needs more.
const BLOCK_BYTES: usize = 4 << 20;
/// The most stripes in a block: enough to share each fetch of a tile, and still leave many blocks.
const BLOCK_STRIPES: usize = 4;
/// Blocks per thread between two passes, to even out their unequal sizes.
const BLOCKS_PER_THREAD: usize = 4;

#[derive(Default)]
pub(crate) struct Standard<R: Number> {
    blocks: Vec<Block<R>>,
}

#[derive(Default)]
struct Block<R: Number> {
    task: (Group, Range<usize>),
    stripes: Vec<Stripe<R>>,
    /// Each tile that is seen, with what is seen of it.
    tiles: Vec<(usize, Keys)>,
    /// For each stripe in use, its scores on those tiles.
    scores: Vec<Scores<R>>,
    wide: Wide<R>,
    spare: Aligned<R>,
}

#[derive(Default)]
struct Scores<R> {
    values: Aligned<R>,
    /// For each of the block's tiles, the keys that were scored and where their scores are.
    parts: Vec<(Range<usize>, Range<usize>)>,
}

impl<R: Number> Standard<R> {
    pub(crate) fn run<E: Stored<Real = R>>(&mut self, call: &Call<R>, data: &KeyValues<E>) {
        let width = stripe::full_width(call);
        let mut tasks = call.groups(|_| true).flat_map(|group| {
            let stripe_bytes = width * group.keys.len.max(1) * size_of::<R>();
            let (rows, step) =
                (call.rows(group), width * (BLOCK_BYTES / stripe_bytes).clamp(1, BLOCK_STRIPES));
            (0..rows).step_by(step).map(move |first| (group, first..rows.min(first + step)))
        });
        self.blocks.resize_with(BLOCKS_PER_THREAD * call.cpu.threads(), Block::default);
        loop {
            let count = self
                .blocks
                .iter_mut()
                .zip(&mut tasks)
                .map(|(block, task)| block.task = task)
                .count();
            if count == 0 {
                return;
            }
            let mut pass = |work: &(dyn Fn(&mut Block<R>) + Sync)| {
                call.cpu
                    .for_each_chunk(&mut self.blocks[..count], 1, |_, block| work(&mut block[0]));
            };
            debug_span!("scores").in_scope(|| pass(&|block| block.score(call, data)));
            debug_span!("softmax").in_scope(|| pass(&|block| block.softmax(call)));
            // SAFETY: the tasks partition the rows.
            debug_span!("weighted_sum")
                .in_scope(|| pass(&|block| unsafe { block.sum(call, data) }));
        }
    }
}

impl<R: Number> Block<R> {
    fn score<E: Stored<Real = R>>(&mut self, call: &Call<R>, data: &KeyValues<E>) {
        let stripes =
            stripe::start_all(&mut self.stripes, call, self.task.clone(), &mut self.spare);
        self.tiles.clear();
        self.scores.resize_with(stripes.len(), Scores::default);
        for (stripe, scores) in stripes.iter().zip(&mut self.scores) {
            scores.values.resize(self.task.0.keys.len.next_multiple_of(2) * stripe.width);
            scores.parts.clear();
        }
        for tile in stripe::tiles(stripes, call).rising() {
            let seen = stripe::look_all(stripes, call, tile);
            if seen == 0 {
                continue;
            }
            self.tiles.push((tile, seen));
            self.wide.load_keys(call, &data.key_tile(self.task.0, tile), seen);
            for (stripe, scores) in stripes.iter().zip(&mut self.scores) {
                let keys =
                    if stripe.sight.any == 0 { 0..0 } else { sight::even_span(stripe.sight.any) };
                let place = scores.len()..scores.len() + keys.len() * stripe.width;
                if !keys.is_empty() {
                    stripe.score(
                        call,
                        keys.clone(),
                        &self.wide,
                        &mut scores.values[place.clone()],
                        &[],
                    );
                }
                scores.parts.push((keys, place));
            }
        }
    }

    fn softmax(&mut self, call: &Call<R>) {
        for (stripe, scores) in self.stripes.iter_mut().zip(&mut self.scores) {
            stripe.raise_max(call, &scores.values[..scores.len()]);
            // A sum per tile, and then of the tiles, keeps the rounding of a long row small.
            for (_, place) in &scores.parts {
                stripe.exponentiate(call, &mut scores.values[place.clone()]);
            }
        }
    }

    /// # Safety
    /// No other block may have any of this one's rows.
    unsafe fn sum<E: Stored<Real = R>>(&mut self, call: &Call<R>, data: &KeyValues<E>) {
        for (index, &(tile, seen)) in self.tiles.iter().enumerate() {
            self.wide.load_values(call, &data.value_tile(self.task.0, tile), seen);
            for (stripe, weights) in self.stripes.iter_mut().zip(&self.scores) {
                let (keys, place) = weights.parts[index].clone();
                if !keys.is_empty() {
                    stripe.accumulate(call, keys, &self.wide, &weights.values[place], &[]);
                }
            }
        }
        for stripe in &mut self.stripes[..self.scores.len()] {
            // SAFETY: the stripes partition this block's rows.
            unsafe { stripe.finish(call, &mut self.spare) };
        }
    }
}

impl<R> Scores<R> {
    fn len(&self) -> usize {
        self.parts.last().map_or(0, |(_, place)| place.end)
    }
}
