//! What some rows see of a tile, as one bit per row and key, and what that does to their scores.

// `MaskElement` is sealed by a method that names a type of this module.
#[allow(unreachable_pub)]
mod dense;
mod padding;
mod scores;

use std::ops::Range;

use headspan_attention::{Interval, Positions};
use headspan_simd::{MAX_LANES, Real, Vector, dispatch};

use self::dense::Row;
pub(crate) use self::dense::{Dense, with_four_axes};
pub use self::dense::{MaskElement, MaskView};
pub(crate) use self::padding::find_floor;
pub(crate) use self::scores::Lanes;
use self::scores::Scores;
use crate::TILE;
use crate::call::{Call, Group};
use crate::source::Number;

/// A set of the keys of one tile.
pub(crate) type Keys = u64;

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
    /// Its global indices.
    row: Row,
    /// Biases up to this cannot give a key any weight.
    floor: f64,
}

/// What some rows of a [`Group`] see, one tile at a time.
#[derive(Default)]
pub(crate) struct Sight {
    group: Group,
    viewers: Vec<Viewer>,
    /// Covers every row's interval.
    hull: Interval,
    /// The keys that every row's interval holds.
    core: Range<usize>,
    tile: usize,
    /// What each row sees of the current tile, before biases hide any more.
    rows: Vec<Keys>,
    /// What every row sees of it, likewise.
    all: Keys,
    /// The keys of it that any row may give a weight.
    pub(crate) any: Keys,
}

impl Sight {
    pub(crate) fn reset<R: Number>(&mut self, call: &Call<R>, group: Group, rows: Range<usize>) {
        let (problem, sequence) = (call.problem, call.sequence(group));
        self.group = group;
        self.viewers.clear();
        self.viewers.extend(rows.map(|row| {
            let (head, token) = call.locate(group, row);
            let query = sequence.queries.at(token);
            let interval = problem.mask.interval(sequence, query).among(sequence.keys);
            let row = [sequence.id, problem.first_head + head, query];
            let floor = padding::floor_of_row(call, row, sequence.keys, interval.window.clone());
            Viewer { interval, row, floor }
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

    /// Moves to a tile, and returns the keys of it that any row may give a weight.
    pub(crate) fn look<R: Number>(&mut self, call: &Call<R>, tile: usize) -> Keys {
        let keys = tile * TILE..(tile + 1) * TILE;
        self.tile = tile;
        let flags = call.dense.as_ref().filter(|dense| !dense.is_additive());
        let refined = call.problem.mask.blocks.is_some() || flags.is_some();
        if !self.hull.meets(keys.clone()) {
            self.any = 0;
        } else if !refined && self.core.start <= keys.start && keys.end <= self.core.end {
            (self.any, self.all) = (Keys::MAX, Keys::MAX);
        } else {
            self.look_row_by_row(call, flags);
        }
        if let Some(biases) = call.dense.as_ref().filter(|_| flags.is_none() && self.any != 0) {
            self.any = dispatch!(call.target, |_simd| self.above_floor(call, biases));
        }
        self.any
    }

    /// Adds the addresses of the cache lines with the biases of up to `rows` rows on `tile`.
    pub(crate) fn list_biases<R: Number>(
        &self,
        call: &Call<R>,
        tile: usize,
        rows: usize,
        lines: &mut Vec<usize>,
    ) {
        let biases =
            call.dense.as_ref().filter(|dense| dense.is_additive() && !dense.has_one_row());
        if let Some(biases) = biases.filter(|_| self.hull.meets(tile * TILE..(tile + 1) * TILE)) {
            let rows = self.viewers.iter().take(rows).map(|viewer| viewer.row);
            biases.list_lines(rows, call.sequence(self.group).keys.at(tile * TILE), lines);
        }
    }

    /// The global positions of the current tile's keys.
    fn positions<R: Number>(&self, call: &Call<R>) -> Positions {
        call.sequence(self.group).keys.slice(self.tile * TILE..(self.tile + 1) * TILE)
    }

    fn look_row_by_row<R: Number>(&mut self, call: &Call<R>, flags: Option<&Dense>) {
        let (positions, first_key) = (self.positions(call), self.tile * TILE);
        let within = |key: usize| key.saturating_sub(first_key);
        let (shared, own) = match flags {
            Some(flags) if flags.has_one_row() => {
                (flags.visible(self.viewers[0].row, positions), None)
            }
            flags => (Keys::MAX, flags),
        };
        // The rows of a query block come together, and share its keys.
        let (blocks, mut block_end, mut block_keys) = (&call.problem.mask.blocks, 0, Keys::MAX);
        (self.any, self.all) = (0, Keys::MAX);
        for (viewer, seen) in self.viewers.iter().zip(&mut self.rows) {
            let (Interval { sinks, window }, [.., query]) = (&viewer.interval, viewer.row);
            *seen = below(within(*sinks)) | between(within(window.start)..within(window.end));
            if let Some(layout) = blocks.as_ref().filter(|_| query >= block_end) {
                block_end = (query / layout.block() + 1).saturating_mul(layout.block());
                block_keys =
                    by_blocks(positions, layout.block(), |key| layout.is_visible(query, key));
            }
            *seen &= block_keys & shared;
            if let Some(flags) = own.filter(|_| *seen != 0) {
                *seen &= flags.visible(viewer.row, positions);
            }
            self.any |= *seen;
            self.all &= *seen;
        }
    }

    /// The keys that some row sees with a bias above its floor. The first row usually settles that,
    /// so a large mask is read only once, when it is added.
    #[inline(always)]
    fn above_floor<R: Number>(&self, call: &Call<R>, dense: &Dense) -> Keys {
        let (positions, has_one_row) = (self.positions(call), dense.has_one_row());
        let (mut found, mut above, mut last_floor) = (0, 0, None);
        for (viewer, &seen) in self.viewers.iter().zip(&self.rows) {
            let seen = if self.all == Keys::MAX { Keys::MAX } else { seen };
            if seen & !found == 0 {
                continue;
            }
            if !has_one_row || last_floor != Some(viewer.floor) {
                let mut spare = None;
                let biases = dense.biases::<R>(call.target, viewer.row, positions, &mut spare);
                above = !at_most(biases, Real::from_f64(viewer.floor));
                last_floor = Some(viewer.floor);
            }
            found |= seen & above;
            if found == self.any {
                break;
            }
        }
        found
    }

    /// Caps, biases and hides the `scores` of `keys` of the current tile, which start at the first
    /// of those keys.
    pub(crate) fn apply<R: Number>(
        &self,
        call: &Call<R>,
        keys: Range<usize>,
        scores: &mut [R],
        lanes: Lanes,
    ) {
        let (problem, rows) = (call.problem, self.viewers.len());
        let hides = between(keys.clone()) & !self.all != 0;
        let biases = call.dense.as_ref().filter(|dense| dense.is_additive());
        if !hides && biases.is_none() && problem.softcap.is_none() && problem.mask.alibi.is_none() {
            return;
        }
        dispatch!(call.target, |simd| {
            let mut scores = Scores::<R::Vector<_>> { simd, values: scores, rows, keys, lanes };
            if let Some(cap) = problem.softcap {
                scores.soft_cap(cap);
            }
            if let Some(biases) = biases {
                self.add_biases(call, biases, &mut scores);
            }
            if let Some(slopes) = &problem.mask.alibi {
                self.add_alibi(call, slopes, &mut scores);
            }
            if hides {
                scores.hide(&self.rows);
            }
        });
    }

    #[inline(always)]
    fn add_biases<R: Number, V: Vector<Scalar = R>>(
        &self,
        call: &Call<R>,
        dense: &Dense,
        scores: &mut Scores<V>,
    ) {
        let (positions, last) = (self.positions(call), self.viewers.len() - 1);
        let row = |index: usize| self.viewers[index.min(last)].row;
        if dense.has_one_row() {
            return scores.add_to_all(dense.biases(call.target, row(0), positions, &mut None));
        }
        let zeros = [R::ZERO; TILE];
        for first in (0..=last).step_by(V::LANES) {
            let (mut spares, mut biases) = ([None; MAX_LANES], [&zeros; MAX_LANES]);
            for (lane, spare) in spares[..V::LANES].iter_mut().enumerate() {
                biases[lane] = dense.biases(call.target, row(first + lane), positions, spare);
            }
            scores.add(first, &biases);
        }
    }

    #[inline(always)]
    fn add_alibi<R: Number, V: Vector<Scalar = R>>(
        &self,
        call: &Call<R>,
        slopes: &[f64],
        scores: &mut Scores<V>,
    ) {
        // Counted from the tile's first key, the positions near it are exact in any sequence.
        let (sequence, positions) = (call.sequence(self.group), self.positions(call));
        let (origin, mut keys) = (positions.at(0), [R::ZERO; TILE]);
        for (first, run) in positions.runs() {
            for (key, position) in keys[first..].iter_mut().zip(run) {
                *key = Real::from_f64((position - origin) as f64);
            }
        }
        let of_row = |index: usize| {
            let [_, head, query] = self.viewers[index].row;
            let position = call.problem.mask.diagonal(sequence, query) - origin as i128;
            [slopes[head], position as i64 as f64].map(Real::from_f64)
        };
        scores.alibi(of_row, &keys);
    }
}

/// The keys whose bias is at most `floor`. In most tiles that is none or all, which is quick to see.
#[inline(always)]
fn at_most<R: Real>(biases: &[R; TILE], floor: R) -> Keys {
    match biases.iter().map(|&bias| u32::from(bias <= floor)).sum::<u32>() as usize {
        0 => 0,
        TILE => Keys::MAX,
        _ => biases.iter().rev().fold(0, |keys, &bias| keys << 1 | Keys::from(bias <= floor)),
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
