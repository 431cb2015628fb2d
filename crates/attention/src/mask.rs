use std::ops::Range;

use crate::{BlockLayout, DenseMask, Error, Positions, Result, Sequence};

/// Which keys each query sees. A key is visible only if every part of the mask allows it.
///
/// Positions align bottom-right: the last query is at the position of the last key. Cloning is
/// cheap, since block layouts and dense masks are shared.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Mask {
    /// Hides the keys after the query's own position.
    pub causal: bool,
    /// Hides all but the query's own position and the `window − 1` before it. Implies `causal`.
    pub window: Option<usize>,
    /// The first keys, which stay visible when the window has left them behind.
    pub sinks: usize,
    /// Hides whole blocks.
    pub blocks: Option<BlockLayout>,
    /// Hides single keys, or adds to their scores.
    pub dense: Option<DenseMask>,
}

/// The keys that causality, the window and the sinks leave to one query.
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

    /// The global key positions that the query at global position `query` may see, before the
    /// block layout and the dense mask refine them.
    #[inline]
    pub fn interval(&self, sequence: &Sequence, query: usize) -> Interval {
        if !self.causal && self.window.is_none() {
            return Interval { sinks: 0, window: 0..sequence.total_keys };
        }
        let later_queries = sequence.total_queries.saturating_sub(query + 1);
        let end = sequence.total_keys.saturating_sub(later_queries);
        let start = self.window.map_or(0, |window| end.saturating_sub(window));
        Interval { sinks: self.sinks.min(start), window: start..end }
    }

    /// What is added to one score, or `None` if the key is hidden. All indices are global.
    pub fn bias(&self, sequence: &Sequence, head: usize, query: usize, key: usize) -> Option<f64> {
        let visible = self.interval(sequence, query).meets(key..key + 1)
            && self.blocks.as_ref().is_none_or(|blocks| blocks.is_visible(query, key));
        match &self.dense {
            Some(dense) if visible => dense.row(sequence.id, head, query).bias(key),
            _ => visible.then_some(0.0),
        }
    }

    pub(crate) fn validate(&self, sequence: &Sequence, heads: usize) -> Result<()> {
        if self.window == Some(0) {
            return Err(Error::Zero("the window"));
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
