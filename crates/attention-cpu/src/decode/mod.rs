//! The flash kernel's decode path, for sequences with few queries.
//!
//! Memory sets the pace here. All the rows of a group share one pass over its keys and values, with
//! keys across the lanes for the scores, and the head across them for the weighted sum. Each number
//! goes through the same operations as in a stripe, so both paths give the same bits.
//!
//! A long group is cut into *splits* of a few streams each, so that every thread has work.

mod keys;
mod lookahead;
mod products;
mod streams;
mod weights;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use headspan_attention::{Problem, Sequence};
use headspan_simd::{dispatch, prefetch};

use self::keys::Transposed;
use self::lookahead::Lookahead;
use self::products::Values;
use self::streams::Streams;
use crate::TILE;
use crate::aligned::Aligned;
use crate::call::{Call, Group, KeyValues};
use crate::sight::{self, Lanes, Sight};
use crate::source::{Number, Stored};
use crate::tree::Tiles;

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
    meetings: Vec<Mutex<Meeting<R>>>,
    workers: Vec<Mutex<Worker<R>>>,
}

struct Split {
    group: Group,
    tiles: Tiles,
    /// Neighbours, so that their tiles are too.
    streams: Range<usize>,
    /// Its place in [`Decode::meetings`], unless it is the whole group.
    meeting: Option<usize>,
}

/// Where the splits of a group leave their results. The last to come finishes the group.
#[derive(Default)]
struct Meeting<R> {
    streams: Streams<R>,
    streams_done: usize,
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
    streams: Streams<R>,
}

fn unlocked<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

impl<R: Number> Decode<R> {
    /// # Safety
    /// No other thread may be writing the rows of the sequences that [`suits`] picks.
    pub(crate) unsafe fn run<E: Stored<Real = R>>(&mut self, call: &Call<R>, data: &KeyValues<E>) {
        self.cut_splits(call);
        let Self { splits, meetings, workers } = self;
        call.cpu.for_each_with(workers, splits.len(), |worker, index| {
            let split = &splits[index];
            worker.attend(call, data, split);
            let Some(meeting) = split.meeting else {
                // SAFETY: the caller vouches for the rows, and no other split has them.
                return unsafe { worker.streams.finish(call, split.group) };
            };
            let mut meeting = meetings[meeting].lock().unwrap_or_else(PoisonError::into_inner);
            meeting.streams.take_from(&mut worker.streams);
            meeting.streams_done =
                (meeting.streams_done + split.streams.len()) % split.tiles.streams;
            if meeting.streams_done == 0 {
                // SAFETY: the caller vouches for the rows, and their other splits have ended.
                unsafe { meeting.streams.finish(call, split.group) };
            }
        });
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
        let (threads, mut meetings) = (call.cpu.threads(), 0);
        let all_tiles: usize = groups().map(|group| tiles(group).len()).sum();
        let share = all_tiles.div_ceil(if threads == 1 { 1 } else { threads * SPLITS_PER_THREAD });
        self.splits.clear();
        for group in groups() {
            let tiles = tiles(group);
            let count = tiles.len().div_ceil(share.max(2 * SPLIT_TILES)).max(1);
            let step = tiles.streams.div_ceil(count.next_power_of_two());
            let meeting = (step < tiles.streams).then_some(meetings);
            meetings += usize::from(meeting.is_some());
            for first in (0..tiles.streams).step_by(step) {
                let (tiles, streams) = (tiles.clone(), first..first + step);
                self.splits.push(Split { group, tiles, streams, meeting });
            }
        }
        self.meetings.resize_with(meetings.max(self.meetings.len()), Mutex::default);
    }

    pub(crate) fn scratch_bytes(&mut self) -> usize {
        let meetings = self.meetings.iter_mut().map(|meeting| unlocked(meeting).streams.bytes());
        let workers = self.workers.iter_mut().map(unlocked).map(|worker| {
            let Worker { queries, keys, scores, widened, streams, .. } = worker;
            queries.bytes() + keys.bytes() + scores.bytes() + widened.bytes() + streams.bytes()
        });
        meetings.sum::<usize>() + workers.max().unwrap_or(0)
    }
}

impl<R: Number> Worker<R> {
    fn attend<E: Stored<Real = R>>(&mut self, call: &Call<R>, data: &KeyValues<E>, split: &Split) {
        let (heads, group, rows) = (call.problem.heads, split.group, call.rows(split.group));
        let Self { sight, queries, keys: transposed, scores, decay, widened, streams } = self;
        let stream_of = |tile: usize| tile & (split.tiles.streams - 1);
        let mut tiles =
            split.tiles.rising().filter(|&tile| split.streams.contains(&stream_of(tile)));
        let mut next = tiles.next().map(|tile| (tile, data.key_tile(group, tile)));
        if let Some((_, k)) = &next {
            (0..TILE).flat_map(|turn| k.lines(turn)).for_each(prefetch);
        }
        sight.reset(call, group, 0..rows);
        call.load_queries(group, 0..rows, queries.resize(rows * call.padded(heads.key_dim)));
        products::round_factors(call, queries);
        let scores = scores.resize(rows * TILE);
        decay.resize(rows, R::ZERO);

        while let Some((tile, k)) = next {
            next = tiles.next().map(|tile| (tile, data.key_tile(group, tile)));
            let seen = sight.look(call, tile);
            if seen == 0 {
                continue;
            }
            let (stream, keys) = (streams.get(call, group, stream_of(tile)), sight::span(seen));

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
            let ahead = Lookahead::new(next.as_ref().map_or(&v, |(_, k)| k));
            let values = Values { tile: v, seen, widened };
            products::accumulate(call, scores, values, ahead, decay, &mut stream.values);
        }
    }
}
