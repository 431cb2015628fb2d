//! The one order in which the CPU adds up attention, whoever computes which part.
//!
//! A sequence's keys are cut into *tiles* of [`TILE`] positions, and tile `t` belongs to *stream*
//! `t mod 16`. A stream folds its tiles in rising order, by the online softmax. A fixed binary tree
//! then joins the streams. Its top level separates the even tiles from the odd ones, and each level
//! below looks at one more bit of `t`:
//!
//! ```text
//!                          all tiles
//!               0 mod 2                 1 mod 2
//!         0 mod 4     2 mod 4     1 mod 4     3 mod 4
//!          0   4       2   6       1   5       3   7      mod 8
//!         0 8 4 12   2 10 6 14    1 9 5 13   3 11 7 15    mod 16: the streams, in tree order
//! ```
//!
//! Every [`Node`] is thus evenly spread over the sequence, and one [`Positions`] describes its keys.
//! Threads or ranks can each take some nodes, and
//! [join](crate::Attention::join_partials) their partial results up the tree.
//!
//! ```
//! use headspan_attention::streams::{Node, TILE};
//!
//! // A rank with three quarters of the keys holds the even tiles, and half of the odd ones.
//! let nodes: Vec<_> = Node::cover(0..12).collect();
//! assert_eq!(nodes.iter().map(|node| node.leaves()).collect::<Vec<_>>(), [0..8, 8..12]);
//! assert_eq!(nodes[1].positions(0..1000).at(0), TILE);
//! assert_eq!(nodes[1].positions(0..1000).at(TILE), 5 * TILE);
//! ```

use std::ops::Range;

use crate::Positions;

/// The positions in a tile. Shorter tiles share a prompt more evenly among ranks, but each one
/// costs a pass over the results.
pub const TILE: usize = 64;

/// The streams, and so the most ranks that can share one head's keys and keep the order.
pub const STREAMS: usize = 16;

/// A node of the tree: the streams below it, and their tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Node {
    first_leaf: usize,
    /// A power of two that divides `first_leaf`.
    leaves: usize,
}

impl Node {
    /// All the tiles.
    pub const ROOT: Self = Self { first_leaf: 0, leaves: STREAMS };

    /// The fewest nodes whose [leaves](Self::leaves) are exactly these, from left to right. Leaves
    /// past [`STREAMS`] are ignored.
    pub fn cover(leaves: Range<usize>) -> impl Iterator<Item = Self> + Clone {
        let (mut first_leaf, end) = (leaves.start, leaves.end.min(STREAMS));
        std::iter::from_fn(move || {
            let fits = end.checked_sub(first_leaf)?.checked_ilog2()?;
            let node = Self { first_leaf, leaves: 1 << fits.min(first_leaf.trailing_zeros()) };
            first_leaf += node.leaves;
            Some(node)
        })
    }

    /// The node that has these keys, if they are cut from its [`positions`](Self::positions).
    /// Keys without gaps count as the root's.
    pub fn of(keys: Positions) -> Option<Self> {
        let [first, run, gap, skip] = keys.pattern();
        if gap == 0 {
            return Some(Self::ROOT);
        }
        let period = run.checked_add(gap)? / TILE;
        let tiled = run == TILE && gap.is_multiple_of(TILE) && first % TILE == skip;
        (tiled && STREAMS.is_multiple_of(period))
            .then(|| Self { first_leaf: reversed(first / TILE % period), leaves: STREAMS / period })
    }

    /// Its streams' places in the tree, which count from 0 at the left.
    pub const fn leaves(self) -> Range<usize> {
        self.first_leaf..self.first_leaf + self.leaves
    }

    /// The positions in `range` that lie in its tiles.
    pub fn positions(self, range: Range<usize>) -> Positions {
        let (first, period) = (reversed(self.first_leaf), STREAMS / self.leaves);
        Positions::interleaved(range, period * TILE, first * TILE..(first + 1) * TILE)
    }

    /// The parent of both, if `other` is its sibling.
    pub fn joined(self, other: Self) -> Option<Self> {
        let siblings =
            self.leaves == other.leaves && self.first_leaf ^ other.first_leaf == self.leaves;
        let first_leaf = self.first_leaf.min(other.first_leaf);
        siblings.then_some(Self { first_leaf, leaves: 2 * self.leaves })
    }
}

/// The stream at a leaf, and also the leaf of a stream.
const fn reversed(index: usize) -> usize {
    index.reverse_bits() >> (usize::BITS - STREAMS.ilog2())
}
