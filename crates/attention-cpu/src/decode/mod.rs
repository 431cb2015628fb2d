//! The flash kernel's decode path, for sequences with too few rows to fill a vector.
//!
//! Here the lanes run along a head's width, and memory sets the pace. The query heads of a group
//! share one pass over the keys and values. The keys are cut into *splits*, so that every thread
//! has work, and the splits' partial results are merged in order.

mod rows;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use headspan_attention::{Mass, Problem, Sequence};
use headspan_simd::{Real, dispatch};

use crate::TILE;
use crate::aligned::Aligned;
use crate::call::{Call, Group, KeyValues};
use crate::sight::{self, Lanes, Sight};
use crate::source::{Number, STREAMS, Stored};

/// Up to this many rows, going token by token beats a stripe with mostly empty lanes.
const MOST_ROWS: usize = 8;
/// The fewest tiles in a split, whose first fetch and last pass overlap with nothing.
const SPLIT_TILES: usize = 8;
/// The most splits of one sequence, which bounds the merging.
const MOST_SPLITS: usize = 32;
/// Splits in flight before their results are merged, which bounds the scratch of a large batch.
const WAVE: usize = 256;

/// Whether a sequence takes this path. Only its global shape counts, so that every shard agrees.
pub(crate) fn suits(problem: &Problem, sequence: &Sequence) -> bool {
    sequence.total_queries == 1
        || sequence.total_queries.saturating_mul(problem.heads.group()) <= MOST_ROWS
}

#[derive(Default)]
pub(crate) struct Decode<R> {
    splits: Vec<Mutex<Split<R>>>,
    workers: Vec<Mutex<Worker<R>>>,
}

/// One token's rows of one group, on some tiles, and their partial results.
#[derive(Default)]
struct Split<R> {
    group: Group,
    rows: Range<usize>,
    tiles: Range<usize>,
    /// Whether it is the first split of these rows.
    leads: bool,
    /// `[rows, padded value_dim]`
    results: Aligned<R>,
    masses: Vec<Mass>,
}

#[derive(Default)]
struct Worker<R> {
    sight: Sight,
    /// `[rows, padded key_dim]`
    queries: Aligned<R>,
    /// `[rows, TILE]`
    scores: Aligned<R>,
}

fn unlocked<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

impl<R: Number> Decode<R> {
    /// # Safety
    /// No other thread may be writing the rows of the sequences that [`suits`] picks.
    pub(crate) unsafe fn run<E: Stored<Real = R>>(&mut self, call: &Call<R>, data: &KeyValues<E>) {
        let (problem, mut count) = (call.problem, 0);
        for group in call.groups(|sequence| suits(problem, sequence)) {
            let (sequence, size) = (call.sequence(group), problem.heads.group());
            let step = sequence.total_keys.div_ceil(TILE * MOST_SPLITS).max(SPLIT_TILES);
            for token in 0..group.queries.len {
                let interval = problem
                    .mask
                    .interval(sequence, sequence.queries.at(token))
                    .among(sequence.keys);
                let (first, tiles) = (count, group.keys.len.div_ceil(TILE));
                let splits = (0..tiles).step_by(step).map(|start| start..tiles.min(start + step));
                let mut splits =
                    splits.filter(|tiles| interval.meets(tiles.start * TILE..tiles.end * TILE));
                // Rows that see nothing still need one split, to be written.
                for tiles in [splits.next().unwrap_or(0..0)].into_iter().chain(splits) {
                    if self.splits.len() == count {
                        self.splits.push(Mutex::default());
                    }
                    let split = unlocked(&mut self.splits[count]);
                    (split.group, split.rows) = (group, token * size..(token + 1) * size);
                    (split.tiles, split.leads) = (tiles, count == first);
                    count += 1;
                }
                if count >= WAVE {
                    // SAFETY: the caller vouches for the rows.
                    unsafe { self.finish_wave(call, data, std::mem::take(&mut count)) };
                }
            }
        }
        // SAFETY: the caller vouches for the rows.
        unsafe { self.finish_wave(call, data, count) };
    }

    /// # Safety
    /// No other thread may be writing the rows of the first `count` splits.
    unsafe fn finish_wave<E: Stored<Real = R>>(
        &mut self,
        call: &Call<R>,
        data: &KeyValues<E>,
        count: usize,
    ) {
        let splits = &self.splits;
        call.cpu.for_each_with(&mut self.workers, count, |worker, index| {
            worker.attend(
                call,
                data,
                &mut splits[index].lock().unwrap_or_else(PoisonError::into_inner),
            );
        });

        let dim = call.padded(call.problem.heads.value_dim);
        let mut splits = self.splits[..count].iter_mut().map(unlocked).peekable();
        while let Some(whole) = splits.next() {
            while let Some(part) = splits.next_if(|split| !split.leads) {
                let ours = whole.masses.iter_mut().zip(whole.results.chunks_mut(dim));
                for ((mass, result), (&other, other_result)) in
                    ours.zip(part.masses.iter().zip(part.results.chunks(dim)))
                {
                    mass.merge(result, other, other_result);
                }
            }
            for (row, (&mass, result)) in
                whole.rows.clone().zip(whole.masses.iter().zip(whole.results.chunks(dim)))
            {
                // SAFETY: the caller vouches for the rows.
                unsafe { call.write(whole.group, row, result, mass) };
            }
        }
    }

    pub(crate) fn scratch_bytes(&mut self) -> usize {
        let splits: usize =
            self.splits.iter_mut().map(|split| unlocked(split).results.bytes()).sum();
        let worker = self
            .workers
            .iter_mut()
            .map(unlocked)
            .map(|worker| worker.queries.bytes() + worker.scores.bytes());
        splits + worker.max().unwrap_or(0)
    }
}

impl<R: Number> Worker<R> {
    fn attend<E: Stored<Real = R>>(
        &mut self,
        call: &Call<R>,
        data: &KeyValues<E>,
        split: &mut Split<R>,
    ) {
        let (heads, group) = (call.problem.heads, split.group);
        let (key_dim, value_dim) = (call.padded(heads.key_dim), call.padded(heads.value_dim));
        let count = split.rows.len();

        self.sight.reset(call, group, split.rows.clone());
        call.load_queries(group, split.rows.clone(), self.queries.resize(count * key_dim));
        let (queries, scores) = (&*self.queries, self.scores.resize(count * TILE));
        let results = split.results.resize(count * value_dim);
        results.fill(R::ZERO);
        split.masses.clear();
        split.masses.resize(count, Mass::EMPTY);

        for tile in split.tiles.clone() {
            let seen = self.sight.look(call, tile);
            if seen == 0 {
                continue;
            }
            // Each pass prefetches what the next will read.
            let (k, v) = (data.key_tile(group, tile), data.value_tile(group, tile));
            let next = if tile + 1 < split.tiles.end { data.key_tile(group, tile + 1) } else { v };
            let keys = sight::span(seen);
            if tile == split.tiles.start {
                (0..TILE).for_each(|turn| k.prefetch(turn, STREAMS));
            }

            scores.fill(R::NEG_INFINITY);
            dispatch!(call.target, |simd| rows::score(simd, queries, &k, keys.clone(), &v, scores));
            self.sight.apply(
                call,
                keys.clone(),
                &mut scores[keys.start..],
                Lanes::Keys { stride: TILE },
            );
            let rows = scores.chunks_mut(TILE).zip(results.chunks_mut(value_dim));
            for ((scores, result), mass) in rows.zip(&mut split.masses) {
                dispatch!(call.target, |simd| rows::softmax::<R::Vector<_>>(
                    simd, scores, result, mass
                ));
            }
            for keys in sight::runs(seen) {
                dispatch!(call.target, |simd| rows::accumulate(
                    simd, scores, &v, keys, &next, results
                ));
            }
        }
        for (result, mass) in results.chunks_mut(value_dim).zip(&split.masses) {
            let inverse = Real::from_f64(mass.sum.recip());
            result.iter_mut().for_each(|value| *value = *value * inverse);
        }
    }
}
