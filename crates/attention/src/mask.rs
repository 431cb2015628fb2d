use std::ops::Range;
use std::sync::Arc;

use crate::{BlockLayout, DenseMask, Error, Positions, Result, Sequence};

/// Which keys each query sees. A key is visible only if every part of the mask allows it.
///
/// Positions align bottom-right unless [`top_left`](Self::top_left) is set: the last query is at
/// the position of the last key. Cloning is cheap, since every list and array in it is shared.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Mask {
    /// Hides the keys after the query's own position.
    pub causal: bool,
    /// Hides all but the query's own position and the `window − 1` before it. Implies `causal`.
    pub window: Option<usize>,
    /// The keys after the query's own position that `causal` and `window` leave visible after all.
    pub lookahead: usize,
    /// Puts the first query at the position of the first key, as PyTorch's `is_causal` does.
    pub top_left: bool,
    /// For each [sequence id](Sequence::id), the number of keys before its padding. The rest are
    /// hidden, and no position moves.
    pub key_lengths: Option<Arc<[usize]>>,
    /// For each query head, the slope of ALiBi: `slope · |query's position − key's|` is subtracted
    /// from each score.
    pub alibi: Option<Arc<[f64]>>,
    /// The first keys, which stay visible when the window has left them behind.
    pub sinks: usize,
    /// Hides whole blocks.
    pub blocks: Option<BlockLayout>,
    /// Hides single keys, or adds to their scores.
    pub dense: Option<DenseMask>,
}

/// The keys that causality, the window, the sinks and the key length leave to one query.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Interval {
    /// The keys below this are visible. It is at most the start of the window.
    pub sinks: usize,
    /// These keys are visible.
    pub window: Range<usize>,
}

impl Interval {
    /// The same keys, as indices into a shard.
    #[inline]
    pub fn among(&self, keys: Positions) -> Self {
        Self {
            sinks: keys.count_below(self.sinks),
            window: keys.count_below(self.window.start)..keys.count_below(self.window.end),
        }
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.sinks + self.window.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether any of `keys` is visible.
    #[inline]
    pub fn meets(&self, keys: Range<usize>) -> bool {
        keys.start < self.sinks.min(keys.end)
            || keys.start.max(self.window.start) < keys.end.min(self.window.end)
    }
}

impl Mask {
    /// Every query sees every key.
    pub fn none() -> Self {
        Self::default()
    }

    /// Each query sees its own position and all before it.
    pub fn causal() -> Self {
        Self { causal: true, ..Self::none() }
    }

    /// Each query sees its own position and the `window − 1` before it.
    pub fn window(window: usize) -> Self {
        Self { window: Some(window), ..Self::causal() }
    }

    /// A two-sided window: each query sees its own position, and so many keys `before` and `after`
    /// it. `usize::MAX` leaves a side open.
    pub fn around(before: usize, after: usize) -> Self {
        Self { window: before.checked_add(1), lookahead: after, ..Self::causal() }
    }

    /// Sets [`top_left`](Self::top_left).
    pub fn with_top_left(self) -> Self {
        Self { top_left: true, ..self }
    }

    /// Sets [`key_lengths`](Self::key_lengths).
    pub fn with_key_lengths(self, lengths: impl IntoIterator<Item = usize>) -> Self {
        Self { key_lengths: Some(lengths.into_iter().collect()), ..self }
    }

    /// Sets [`alibi`](Self::alibi).
    pub fn with_alibi(self, slopes: impl IntoIterator<Item = f64>) -> Self {
        Self { alibi: Some(slopes.into_iter().collect()), ..self }
    }

    /// Keeps the first `sinks` keys visible from outside the window.
    pub fn with_sinks(self, sinks: usize) -> Self {
        Self { sinks, ..self }
    }

    /// Also hides the blocks that the layout hides.
    pub fn with_blocks(self, blocks: BlockLayout) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    /// Also applies a dense mask.
    pub fn with_dense(self, dense: DenseMask) -> Self {
        Self { dense: Some(dense), ..self }
    }

    /// Where the query at global position `query` stands among the keys. With more queries than
    /// keys, that may be before the first or after the last.
    #[inline]
    pub fn diagonal(&self, sequence: &Sequence, query: usize) -> i128 {
        let shift = sequence.total_keys as i128 - sequence.total_queries as i128;
        query as i128 + if self.top_left { 0 } else { shift }
    }

    /// The global key positions that the query at global position `query` may see, before the
    /// block layout and the dense mask refine them.
    #[inline]
    pub fn interval(&self, sequence: &Sequence, query: usize) -> Interval {
        let length = self.key_lengths.as_ref().and_then(|lengths| lengths.get(sequence.id));
        let keys = length.map_or(sequence.total_keys, |&length| length.min(sequence.total_keys));
        if !self.causal && self.window.is_none() {
            return Interval { sinks: 0, window: 0..keys };
        }
        let next = self.diagonal(sequence, query) + 1;
        let inside = |position: i128| position.clamp(0, keys as i128) as usize;
        let start = self.window.map_or(0, |window| inside(next - window as i128));
        let end = inside(next + self.lookahead as i128);
        Interval { sinks: self.sinks.min(start), window: start..end }
    }

    /// What is added to one score, or `None` if the key is hidden. All indices are global.
    pub fn bias(&self, sequence: &Sequence, head: usize, query: usize, key: usize) -> Option<f64> {
        let visible = self.interval(sequence, query).meets(key..key + 1)
            && self.blocks.as_ref().is_none_or(|blocks| blocks.is_visible(query, key));
        let bias = match &self.dense {
            Some(dense) if visible => dense.row(sequence.id, head, query).bias(key),
            _ => visible.then_some(0.0),
        }?;
        let Some(slopes) = &self.alibi else { return Some(bias) };
        let distance = self.diagonal(sequence, query).abs_diff(key as i128);
        Some(bias - slopes.get(head)? * distance as f64)
    }

    pub(crate) fn validate(&self, sequence: &Sequence, heads: usize) -> Result<()> {
        if self.window == Some(0) {
            return Err(Error::Zero("the window"));
        }
        if let Some(lengths) = &self.key_lengths {
            let ids = sequence.id.saturating_add(1);
            Error::check_eq("the number of key lengths", lengths.len().min(ids), ids)?;
            Error::check_at_most("a key length", lengths[sequence.id], sequence.total_keys)?;
        }
        if let Some(slopes) = &self.alibi {
            Error::check_eq("the number of ALiBi slopes", slopes.len().min(heads), heads)?;
            if let Some(&slope) = slopes.iter().find(|&&slope| !(slope as f32).is_finite()) {
                return Err(Error::Slope(slope));
            }
        }
        if let Some(blocks) = &self.blocks {
            blocks.check_covers(sequence.total_queries, sequence.total_keys)?;
        }
        if let Some(dense) = &self.dense {
            dense.check_covers([
                sequence.id.saturating_add(1),
                heads,
                sequence.total_queries,
                sequence.total_keys,
            ])?;
        }
        Ok(())
    }
}
