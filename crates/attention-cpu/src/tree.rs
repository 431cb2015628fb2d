//! The order of [`streams`](headspan_attention::streams), for the tiles that some rows may see.

use std::ops::Range;

use headspan_attention::streams::{Node, STREAMS};
use headspan_attention::{Interval, Positions};

use crate::TILE;

/// The tiles of a shard that some rows may see. Tiles and leaves count the shard's own: a shard that
/// is one node of the tree has the same order as a whole sequence with fewer streams.
#[derive(Debug, Clone)]
pub(crate) struct Tiles {
    sinks: usize,
    window: Range<usize>,
    /// A power of two.
    pub(crate) streams: usize,
}

/// A tile, and its stream's place in the tree.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Visit {
    pub(crate) leaf: usize,
    pub(crate) tile: usize,
}

impl Tiles {
    /// The tiles for rows whose intervals, as indices into `keys`, rise from `first` to `last`.
    pub(crate) fn new(keys: Positions, first: &Interval, last: &Interval) -> Self {
        let sinks = last.sinks.div_ceil(TILE);
        let window = sinks.max(first.window.start / TILE)..last.window.end.div_ceil(TILE);
        Self { sinks, window, streams: Node::of(keys).map_or(STREAMS, |node| node.leaves().len()) }
    }

    pub(crate) fn len(&self) -> usize {
        self.sinks + self.window.len()
    }

    pub(crate) fn rising(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.sinks).chain(self.window.clone())
    }

    /// Stream by stream, from left to right.
    pub(crate) fn in_tree_order(&self) -> impl Iterator<Item = Visit> + use<> {
        let Self { sinks, window, streams } = self.clone();
        (0..streams).flat_map(move |leaf| {
            let stream = leaf.reverse_bits().rotate_left(streams.ilog2());
            let first = window.start + (stream.wrapping_sub(window.start) & (streams - 1));
            let tiles =
                (stream..sinks).step_by(streams).chain((first..window.end).step_by(streams));
            tiles.map(move |tile| Visit { leaf, tile })
        })
    }
}

/// The most results that a [`Tree`] holds: one for each level.
pub(crate) const LEVELS: usize = STREAMS.ilog2() as usize + 1;

/// The results of streams that come from left to right, joined as soon as the tree allows. Streams
/// that never come are skipped, which is exact: joining an empty result changes nothing.
#[derive(Default)]
pub(crate) struct Tree<T> {
    /// A stack, with the current stream on top and finished subtrees below it.
    results: [T; LEVELS],
    /// A bit for each of those subtrees: the height at which it waits for its sibling.
    waiting: usize,
    leaf: Option<usize>,
}

impl<T> Tree<T> {
    /// Starts again. The caller empties the result that this returns.
    pub(crate) fn restart(&mut self) -> &mut T {
        (self.waiting, self.leaf) = (0, None);
        self.current()
    }

    pub(crate) fn current(&mut self) -> &mut T {
        &mut self.results[self.waiting.count_ones() as usize]
    }

    /// Moves to the stream at `leaf`. If that leaves another behind, the caller empties the result
    /// that this returns.
    pub(crate) fn enter(&mut self, leaf: usize, join: impl FnMut(&mut T, &T)) -> Option<&mut T> {
        // Two leaves meet at the height of the highest bit in which they differ.
        let height = (self.leaf.replace(leaf)? ^ leaf).checked_ilog2()?;
        self.join_below(height, join);
        self.waiting |= 1 << height;
        Some(self.current())
    }

    /// Joins all the streams.
    pub(crate) fn root(&mut self, join: impl FnMut(&mut T, &T)) -> &mut T {
        self.join_below(usize::BITS, join);
        self.current()
    }

    fn join_below(&mut self, height: u32, mut join: impl FnMut(&mut T, &T)) {
        while self.waiting.trailing_zeros() < height {
            let (below, top) = self.results.split_at_mut(self.waiting.count_ones() as usize);
            join(&mut below[below.len() - 1], &top[0]);
            self.waiting &= self.waiting - 1;
        }
    }

    /// Every result that it has room for, in use or not.
    pub(crate) fn all(&self) -> &[T] {
        &self.results
    }
}
