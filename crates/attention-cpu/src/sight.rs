//! Every mask, reduced to one bit per row and key of a tile.

use std::ops::Range;

use headspan_attention::{Interval, Mask, Positions, Sequence};
use headspan_simd::Real;

use crate::TILE;
use crate::call::{Call, Group};
use crate::source::Number;

/// A set of the keys of one tile.
pub(crate) type Keys = u128;

const _: () = assert!(Keys::BITS as usize == TILE);

/// The keys below `end`, which may lie past the tile.
fn below(end: usize) -> Keys {
    if end >= TILE { Keys::MAX } else { (1 << end) - 1 }
}

pub(crate) fn between(keys: Range<usize>) -> Keys {
    below(keys.end) & !below(keys.start)
}

/// The shortest range that holds all of `keys`, of which there is at least one.
pub(crate) fn span(keys: Keys) -> Range<usize> {
    keys.trailing_zeros() as usize..TILE - keys.leading_zeros() as usize
}

/// The [`span`] of `keys` in whole pairs, so that a key's partner does not depend on the mask.
pub(crate) fn even_span(keys: Keys) -> Range<usize> {
    let Range { start, end } = span(keys);
    start / 2 * 2..end.next_multiple_of(2)
}

/// Each unbroken run of `keys`.
pub(crate) fn runs(mut keys: Keys) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = (keys != 0).then(|| keys.trailing_zeros() as usize)?;
        let end = start + (keys >> start).trailing_ones() as usize;
        keys &= !below(end);
        Some(start..end)
    })
}

struct Viewer {
    /// In the shard's own key indices.
    interval: Interval,
    head: usize,
    query: usize,
}

/// What some rows of a [`Group`] see, one tile at a time.
#[derive(Default)]
pub(crate) struct Sight {
    viewers: Vec<Viewer>,
    /// Covers every row's interval.
    hull: Interval,
    /// The keys that every row's interval holds.
    core: Range<usize>,
    /// What each row sees of the current tile.
    rows: Vec<Keys>,
    /// What any row sees of it.
    pub(crate) any: Keys,
    /// What every row sees of it.
    all: Keys,
}

impl Sight {
    pub(crate) fn reset<R: Number>(&mut self, call: &Call<R>, group: Group, rows: Range<usize>) {
        let (problem, sequence) = (call.problem, call.sequence(group));
        self.viewers.clear();
        self.viewers.extend(rows.map(|row| {
            let (head, token) = call.locate(group, row);
            let query = sequence.queries.at(token);
            let interval = problem.mask.interval(sequence, query).among(sequence.keys);
            Viewer { interval, head: problem.first_head + head, query }
        }));
        self.rows.resize(self.viewers.len(), 0);
        // Every bound of an interval rises with the query.
        if let (Some(Viewer { interval: first, .. }), Some(Viewer { interval: last, .. })) =
            (self.viewers.first(), self.viewers.last())
        {
            self.hull = Interval { sinks: last.sinks, window: first.window.start..last.window.end };
            self.core = last.window.start..first.window.end;
        }
    }

    /// Covers all that any row may see.
    pub(crate) fn hull(&self) -> &Interval {
        &self.hull
    }

    /// Moves to a tile, and returns what any row sees of it.
    pub(crate) fn look(&mut self, mask: &Mask, sequence: &Sequence, tile: usize) -> Keys {
        let keys = tile * TILE..(tile + 1) * TILE;
        let refined = mask.blocks.is_some() || mask.dense.is_some();
        if !self.hull.meets(keys.clone()) {
            self.any = 0;
        } else if !refined && self.core.start <= keys.start && keys.end <= self.core.end {
            (self.any, self.all) = (Keys::MAX, Keys::MAX);
        } else {
            self.look_row_by_row(mask, sequence, keys);
        }
        self.any
    }

    fn look_row_by_row(&mut self, mask: &Mask, sequence: &Sequence, keys: Range<usize>) {
        let within = |key: usize| key.saturating_sub(keys.start);
        let positions = sequence.keys.slice(keys.clone());
        // The rows of a query block come together, and share its keys.
        let (mut block_end, mut block_keys) = (0, Keys::MAX);
        (self.any, self.all) = (0, Keys::MAX);
        for (viewer, row) in self.viewers.iter().zip(&mut self.rows) {
            let Interval { sinks, window } = &viewer.interval;
            *row = below(within(*sinks)) | between(within(window.start)..within(window.end));
            if let Some(layout) = mask.blocks.as_ref().filter(|_| viewer.query >= block_end) {
                block_end = (viewer.query / layout.block() + 1).saturating_mul(layout.block());
                block_keys = by_blocks(positions, layout.block(), |key| {
                    layout.is_visible(viewer.query, key)
                });
            }
            *row &= block_keys;
            if let Some(dense) = mask.dense.as_ref().filter(|_| *row != 0) {
                let dense = dense.row(sequence.id, viewer.head, viewer.query);
                *row &= by_keys(positions, |key| dense.bias(key).is_some());
            }
            self.any |= *row;
            self.all &= *row;
        }
    }

    /// Applies the mask to the scores of `keys` of the current tile. A row's score for the first
    /// of them is at `row × row_stride`, and each next one `key_stride` further on.
    pub(crate) fn apply<R: Real>(
        &self,
        (mask, sequence, tile): (&Mask, &Sequence, usize),
        keys: Range<usize>,
        scores: &mut [R],
        [row_stride, key_stride]: [usize; 2],
    ) {
        if let Some(dense) = mask.dense.as_ref().filter(|dense| dense.is_additive()) {
            let positions = sequence.keys.slice(tile * TILE + keys.start..tile * TILE + keys.end);
            for (row, viewer) in self.viewers.iter().enumerate() {
                let dense = dense.row(sequence.id, viewer.head, viewer.query);
                for (first, run) in positions.runs() {
                    for (key, position) in (first..).zip(run) {
                        let score = &mut scores[row * row_stride + key * key_stride];
                        *score = *score + R::from_f64(dense.bias(position).unwrap_or(0.0));
                    }
                }
            }
        }
        let scored = between(keys.clone());
        if scored & !self.all != 0 {
            for (row, &visible) in self.rows.iter().enumerate() {
                // Selected, not added: the score of a hidden key may be NaN.
                for key in runs(scored & !visible).flatten() {
                    scores[row * row_stride + (key - keys.start) * key_stride] = R::NEG_INFINITY;
                }
            }
        }
    }
}

/// The keys whose block of positions is visible, asking once per block.
fn by_blocks(positions: Positions, block: usize, visible: impl Fn(usize) -> bool) -> Keys {
    let (mut keys, mut start) = (0, 0);
    while start < positions.len() {
        let position = positions.at(start);
        let end = positions.count_below((position / block + 1).saturating_mul(block));
        if visible(position) {
            keys |= between(start..end);
        }
        start = end;
    }
    keys
}

fn by_keys(positions: Positions, visible: impl Fn(usize) -> bool) -> Keys {
    let mut halves = [0_u64; 2];
    for (first, run) in positions.runs() {
        for (key, position) in (first..).zip(run) {
            halves[key / 64] |= u64::from(visible(position)) << (key % 64);
        }
    }
    Keys::from(halves[0]) | Keys::from(halves[1]) << 64
}
