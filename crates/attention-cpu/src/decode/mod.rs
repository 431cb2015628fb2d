//! The flash kernel's decode path, for sequences with few queries.
//!
//! Memory sets the pace here. All the rows of a group share one pass over its keys and values, with
//! keys across the lanes for the scores, and the head across them for the weighted sum. Each number
//! goes through the same operations as in a stripe, so both paths give the same bits.
//!
//! A long group is cut into *splits*, nodes of the tree of streams, so that every thread has work.

mod keys;
mod lookahead;
mod products;
mod weights;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use headspan_attention::{Problem, Sequence};
use headspan_simd::{Target, dispatch};

use self::keys::Transposed;
use self::lookahead::Lookahead;
use self::products::Values;
use crate::TILE;
use crate::aligned::Aligned;
use crate::call::{Call, Group, KeyValues};
use crate::partial::Rows;
use crate::sight::{self, Lanes, Sight};
use crate::source::{Number, Stored};
use crate::tree::{Tiles, Tree, Visit};

/// Up to this many tokens, as when drafted ones are checked, a group's keys are read only once.
pub(crate) const FEW_TOKENS: usize = 16;
/// Above this many rows, stripes are faster: they widen a key once, and not for every few rows.
const MOST_ROWS: usize = 32;
/// The fewest tiles in a split, whose first fetch and last pass overlap with nothing.
const SPLIT_TILES: usize = 4;
/// Enough splits for the threads to finish together.
const SPLITS_PER_THREAD: usize = 4;

/// Whether a sequence takes this path.
pub(crate) fn suits(problem: &Problem, sequence: &Sequence) -> bool {
    let tokens = sequence.queries.len();
    tokens == 1 || (2..=FEW_TOKENS).contains(&tokens) && tokens * problem.heads.group() <= MOST_ROWS
}

#[derive(Default)]
pub(crate) struct Decode<R> {
    splits: Vec<Split>,
    /// The results of the splits that are not whole groups.
    parts: Vec<Mutex<Running<R>>>,
    workers: Vec<Mutex<Worker<R>>>,
}

struct Split {
    group: Group,
    tiles: Tiles,
    leaves: Range<usize>,
    /// Its place in [`Decode::parts`].
    part: Option<usize>,
}

/// A group's rows on the keys so far.
#[derive(Default)]
struct Running<R> {
    /// `[rows, padded value_dim]`
    values: Aligned<R>,
    max: Vec<R>,
    sum: Vec<R>,
}

#[derive(Default)]
struct Worker<R> {
    sight: Sight,
    /// `[rows, padded key_dim]`
    queries: Aligned<R>,
    keys: Transposed,
    /// `[rows, TILE]`
    scores: Aligned<R>,
    /// For each row, what the latest tile leaves of its values.
    decay: Vec<R>,
    /// A copy of values that cannot be read in place.
    widened: Aligned<R>,
    tree: Tree<Running<R>>,
}

fn unlocked<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

impl<R: Number> Decode<R> {
    /// # Safety
    /// No other thread may be writing the rows of the sequences that [`suits`] picks.
    pub(crate) unsafe fn run<E: Stored<Real = R>>(&mut self, call: &Call<R>, data: &KeyValues<E>) {
        self.cut_splits(call);
        let Self { splits, parts, workers } = self;
        call.cpu.for_each_with(workers, splits.len(), |worker, index| {
            let split = &splits[index];
            let result = worker.attend(call, data, split);
            match split.part {
                Some(part) => {
                    parts[part].lock().unwrap_or_else(PoisonError::into_inner).assign(result);
                }
                // SAFETY: the caller vouches for the rows, and no other split has them.
                None => unsafe { result.write(call, split.group) },
            }
        });

        for split in splits.iter().filter(|split| split.leaves.start == 0) {
            let Some(first) = split.part else { continue };
            let parts = &mut parts[first..][..split.tiles.streams / split.leaves.len()];
            for height in 0..parts.len().ilog2() {
                for siblings in parts.chunks_mut(2 << height) {
                    let (left, right) = siblings.split_at_mut(1 << height);
                    unlocked(&mut left[0]).join(call.target, unlocked(&mut right[0]));
                }
            }
            // SAFETY: the caller vouches for the rows.
            unsafe { unlocked(&mut parts[0]).write(call, split.group) };
        }
    }

    /// Where the cuts fall changes no bit, so they may depend on the threads and on the batch.
    fn cut_splits(&mut self, call: &Call<R>) {
        let groups = || call.groups(|sequence| suits(call.problem, sequence));
        let tiles = |group: Group| {
            let sequence = call.sequence(group);
            let [first, last] = [0, group.queries.len - 1].map(|token| {
                call.problem
                    .mask
                    .interval(sequence, sequence.queries.at(token))
                    .among(sequence.keys)
            });
            Tiles::new(sequence.keys, &first, &last)
        };
        let (threads, mut parts) = (call.cpu.threads(), 0);
        let all_tiles: usize = groups().map(|group| tiles(group).len()).sum();
        let share = all_tiles.div_ceil(if threads == 1 { 1 } else { threads * SPLITS_PER_THREAD });
        self.splits.clear();
        for group in groups() {
            let tiles = tiles(group);
            let count = tiles.len().div_ceil(share.max(2 * SPLIT_TILES)).next_power_of_two();
            let leaves = tiles.streams.div_ceil(count);
            for first in (0..tiles.streams).step_by(leaves) {
                let part = (leaves < tiles.streams).then_some(parts);
                parts += usize::from(part.is_some());
                let (tiles, leaves) = (tiles.clone(), first..first + leaves);
                self.splits.push(Split { group, tiles, leaves, part });
            }
        }
        self.parts.resize_with(parts.max(self.parts.len()), Mutex::default);
    }

    pub(crate) fn scratch_bytes(&mut self) -> usize {
        let parts: usize = self.parts.iter_mut().map(|part| unlocked(part).values.bytes()).sum();
        let worker = self.workers.iter_mut().map(unlocked).map(|worker| {
            let tree: usize = worker.tree.all().iter().map(|result| result.values.bytes()).sum();
            tree + worker.queries.bytes()
                + worker.keys.bytes()
                + worker.scores.bytes()
                + worker.widened.bytes()
        });
        parts + worker.max().unwrap_or(0)
    }
}

impl<R: Number> Running<R> {
    fn clear(&mut self, rows: usize, dim: usize) {
        self.values.resize(rows * dim).fill(R::ZERO);
        for (part, empty) in [(&mut self.max, R::NEG_INFINITY), (&mut self.sum, R::ZERO)] {
            part.clear();
            part.resize(rows, empty);
        }
    }

    fn assign(&mut self, other: &Self) {
        self.values.resize(other.values.len()).copy_from_slice(&other.values);
        self.max.clone_from(&other.max);
        self.sum.clone_from(&other.sum);
    }

    fn rows(&self) -> Rows<&[R]> {
        Rows { values: &self.values, max: &self.max, sum: &self.sum }
    }

    fn join(&mut self, target: Target, other: &Self) {
        let ours = Rows { values: &mut *self.values, max: &mut self.max, sum: &mut self.sum };
        ours.join(target, other.rows(), 0);
    }

    /// # Safety
    /// No other thread may be writing the group's rows.
    unsafe fn write(&self, call: &Call<R>, group: Group) {
        let dim = self.values.len() / self.max.len();
        for row in 0..self.max.len() {
            // SAFETY: the caller vouches for the rows.
            unsafe { call.write(group, row, self.rows().row(row, dim)) };
        }
    }
}

impl<R: Number> Worker<R> {
    fn attend<E: Stored<Real = R>>(
        &mut self,
        call: &Call<R>,
        data: &KeyValues<E>,
        split: &Split,
    ) -> &Running<R> {
        let (heads, group, rows) = (call.problem.heads, split.group, call.rows(split.group));
        let (key_dim, value_dim) = (call.padded(heads.key_dim), call.padded(heads.value_dim));
        let Self { sight, queries, keys: transposed, scores, decay, widened, tree } = self;
        let join = |ours: &mut Running<R>, theirs: &Running<R>| ours.join(call.target, theirs);

        let with_keys = |visit: Visit| (visit, data.key_tile(group, visit.tile));
        let mut visits = split.tiles.in_tree_order(split.leaves.clone()).map(with_keys).peekable();
        if let Some((_, k)) = visits.peek() {
            (0..TILE).for_each(|turn| k.prefetch(turn));
        }
        sight.reset(call, group, 0..rows);
        call.load_queries(group, 0..rows, queries.resize(rows * key_dim));
        products::round_factors(call, queries);
        let scores = scores.resize(rows * TILE);
        decay.resize(rows, R::ZERO);
        tree.restart().clear(rows, value_dim);

        while let Some((Visit { leaf, tile }, k)) = visits.next() {
            let seen = sight.look(call, tile);
            if seen == 0 {
                continue;
            }
            if let Some(stream) = tree.enter(leaf, join) {
                stream.clear(rows, value_dim);
            }
            let (stream, keys) = (tree.current(), sight::span(seen));

            // The passes over the keys prefetch the values, and that over the values the next keys.
            let v = data.value_tile(group, tile);
            let mut ahead = Lookahead::new(&v);
            let columns = transposed.load(call, &k, keys.clone(), &mut ahead);
            products::score(call, queries, columns, ahead, scores);
            sight.apply(
                call,
                keys.clone(),
                &mut scores[keys.start..],
                Lanes::Keys { stride: TILE },
            );
            for row in scores.chunks_exact_mut(TILE).filter(|_| keys.len() < TILE) {
                row[..keys.start].fill(R::NEG_INFINITY);
                row[keys.end..].fill(R::NEG_INFINITY);
            }
            dispatch!(call.target, |simd| weights::exponentiate::<R::Vector<_>>(
                simd, scores, stream, decay
            ));
            products::round_factors(call, scores);
            let ahead = Lookahead::new(visits.peek().map_or(&v, |(_, k)| k));
            let values = Values { tile: v, seen, widened };
            products::accumulate(call, scores, values, ahead, decay, &mut stream.values);
        }
        tree.root(join)
    }
}
