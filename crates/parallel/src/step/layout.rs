//! How the spans share a step.

use std::ops::Range;

use headspan_attention::{CacheShape, Heads, Positions, partial_len};

use crate::Partition;

/// By tiles, a span may get this much more than its share of a step's tokens.
const TILE_IMBALANCE: f64 = 1.0 + 1.0 / 16.0;

/// New tokens of one sequence.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Chunk {
    /// The sequence's handle in the cache.
    pub id: usize,
    /// Their positions. The cache holds all before them.
    pub tokens: Range<usize>,
}

/// How the spans share a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepLayout {
    /// Each span takes its own tokens through the layers, and keys and values go round a ring.
    /// With one span, that is every token and no ring.
    Tokens,
    /// Every span has every token and computes a share of each product. Partial attention results
    /// are joined, so the traffic does not depend on the length of the context.
    Rows,
    /// Like [`Rows`](Self::Rows), but every span computes the products whole, for a slow link.
    Replicated,
}

impl StepLayout {
    /// The layout that moves the fewest bytes. `shape` is the whole model's cache, and
    /// `layer_rows` the outputs of one layer's products together.
    pub fn choose(
        partition: &Partition,
        shape: CacheShape,
        layer_rows: usize,
        chunks: &[Chunk],
    ) -> Self {
        // Fewer tokens than one round of turns would leave spans idle.
        let fills_spans = chunks.iter().any(|chunk| chunk.tokens.len() >= partition.period());
        let (shared, shared_rows) =
            if partition.slow_link() { (Self::Replicated, 0) } else { (Self::Rows, layer_rows) };
        match partition.shape().spans {
            1 => return Self::Tokens,
            _ if !fills_spans => return shared,
            _ => {}
        }

        // All are per layer, and less the common factor of `spans − 1`.
        let Heads { query, value_dim, .. } = shape.heads;
        let tokens: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let keys: usize = chunks.iter().map(|chunk| chunk.tokens.end).sum();
        let ring_bytes = keys * CacheShape { layers: 1, ..shape }.bytes_per_token();
        let new_key_bytes = match Deal::choose(partition, chunks) {
            Deal::Turns => shape.exported_len(tokens) * size_of::<f32>(),
            Deal::Tiles | Deal::All => 0,
        };
        let partials = partition.all_nodes().count() * partial_len(query, value_dim);
        let shared_bytes = tokens * (shared_rows + partials) * size_of::<f32>();
        if ring_bytes + new_key_bytes <= shared_bytes { Self::Tokens } else { shared }
    }
}

/// Which of a step's tokens a span takes through the layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Deal {
    /// Every one.
    All,
    /// Those of the tiles whose keys it holds, so that new keys are made where they are cached.
    Tiles,
    /// Those of its [turns](Partition::positions), which follow the shares more closely. The spans
    /// must then give each other their new keys.
    Turns,
}

impl Deal {
    pub(crate) fn of(layout: StepLayout, partition: &Partition, chunks: &[Chunk]) -> Self {
        match layout {
            StepLayout::Tokens if partition.shape().spans > 1 => Self::choose(partition, chunks),
            StepLayout::Tokens | StepLayout::Rows | StepLayout::Replicated => Self::All,
        }
    }

    /// Tiles, if each span's are evenly spaced and about its share.
    fn choose(partition: &Partition, chunks: &[Chunk]) -> Self {
        let suits = |span| {
            let load = |deal: Self| {
                let taken = |chunk: &Chunk| deal.positions(partition, span, chunk.tokens.clone());
                chunks.iter().map(|chunk| taken(chunk).len() as f64).sum::<f64>()
            };
            partition.nodes(span).count() <= 1
                && load(Self::Tiles) <= load(Self::Turns) * TILE_IMBALANCE
        };
        if (0..partition.shape().spans).all(suits) { Self::Tiles } else { Self::Turns }
    }

    /// The positions in `tokens` that a span takes.
    pub(crate) fn positions(
        self,
        partition: &Partition,
        span: usize,
        tokens: Range<usize>,
    ) -> Positions {
        match self {
            Self::All => tokens.into(),
            Self::Tiles => match partition.nodes(span).next() {
                Some(node) => node.positions(tokens),
                None => (tokens.start..tokens.start).into(),
            },
            Self::Turns => partition.positions(span, tokens),
        }
    }
}
