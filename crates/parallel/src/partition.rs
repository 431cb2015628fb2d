use std::ops::Range;

use headspan_attention::Positions;
use headspan_attention::streams::{Node, STREAMS};

use crate::cost::{Machine, Placement, Workload};
use crate::{Error, GridShape, Result, Shares, Split, Strategy, Work};

/// The tokens that a span takes at a turn, with equal shares. Short turns keep causal work even;
/// this is still long enough that a kernel's rows have nearly the same keys.
const SPAN_BLOCK: usize = 16;

/// Shares of a matrix are multiples of this many rows: whole panels of any kernel, and whole runs of
/// activations that travel as bytes.
const ROW_UNIT: usize = 32;

/// A model's step: long enough that fetching the weights costs little, and short enough that the
/// activations stay in a CPU's last cache.
const STEP_TOKENS: usize = 512;

/// The same for each span of a ring. Every step sends the whole cache round, so steps are long.
const RING_STEP_TOKENS: usize = 2048;

/// A pipeline cuts a batch into so many steps for each stage, so that few stand idle at its ends.
const STEPS_PER_STAGE: usize = 4;

/// But no step of it is shorter than this, below which reading the weights sets the pace.
const LEAST_STAGE_TOKENS: usize = 8;

/// Who holds what: a [`Split`] resolved for some ranks. Plain arithmetic, the same on every rank.
///
/// Rank `r` is in head group `r % heads` and span `r / heads`. So the head groups of one span,
/// which talk the most, are neighbours, and share a node where they can. Under `rows`, `data`
/// and `pipeline` the grid is 1 × 1: every rank is in head group 0 and span 0, and only the shares matter.
#[derive(Debug, Clone, PartialEq)]
pub struct Partition {
    strategy: Strategy,
    shape: GridShape,
    slow_link: bool,
    ranks: Shares,
    heads: Shares,
    spans: Shares,
}

impl Partition {
    /// Resolves `split` for `ranks`, of which rank 0's node has `node_ranks`.
    pub fn new(split: &Split, ranks: usize, node_ranks: usize, work: Work) -> Result<Self> {
        work.check(split.strategy)?;
        // First, since `auto` finds no strategy for shares that do not match the ranks.
        let shares = split.shares.clone().unwrap_or_else(|| Shares::equal(ranks));
        if ranks > 0 && shares.weights().len() != ranks {
            return Err(Error::ShareCount { shares: shares.weights().len(), ranks });
        }
        let strategy = match (split.strategy, split.grid) {
            (Strategy::Auto | Strategy::Hybrid, Some(_)) => Strategy::Hybrid,
            (strategy, Some(_)) => return Err(Error::GridUnused(strategy)),
            (Strategy::Auto, None) if ranks > 0 => {
                return Self::new(&choose(split, ranks, node_ranks, work), ranks, node_ranks, work);
            }
            (strategy, None) => strategy,
        };
        let shape = match strategy {
            Strategy::Headwise => GridShape { heads: ranks, spans: 1 },
            Strategy::Sequence => GridShape { heads: 1, spans: ranks },
            Strategy::Hybrid => split.grid.unwrap_or_else(|| default_grid(ranks, node_ranks)),
            _ => GridShape { heads: 1, spans: 1 },
        };
        if ranks == 0
            || (strategy == Strategy::Hybrid && shape.heads.checked_mul(shape.spans) != Some(ranks))
        {
            return Err(Error::GridSize { grid: shape, ranks });
        }
        // A head group or a span gets the work of all its ranks together.
        let (mut heads, mut spans) = (vec![0.0; shape.heads], vec![0.0; shape.spans]);
        for (rank, weight) in shares.weights().iter().enumerate() {
            heads[rank % shape.heads] += weight;
            spans[rank / shape.heads % shape.spans] += weight;
        }
        let (heads, spans) = (Shares::of(heads), Shares::of(spans));
        Ok(Self { strategy, shape, slow_link: split.slow_link, ranks: shares, heads, spans })
    }

    /// The strategy, which is never [`Strategy::Auto`].
    pub const fn strategy(&self) -> Strategy {
        self.strategy
    }

    /// The grid.
    pub const fn shape(&self) -> GridShape {
        self.shape
    }

    /// Each rank's share.
    pub const fn shares(&self) -> &Shares {
        &self.ranks
    }

    /// See [`Split::slow_link`].
    pub const fn slow_link(&self) -> bool {
        self.slow_link
    }

    /// A rank's head group.
    pub const fn head_group(&self, rank: usize) -> usize {
        rank % self.shape.heads
    }

    /// A rank's span.
    pub const fn span(&self, rank: usize) -> usize {
        rank / self.shape.heads % self.shape.spans
    }

    /// The ranks that compute a model's step together, named by the first of them: every rank on
    /// its own under `data`, and otherwise all as one.
    pub fn team(&self, rank: usize) -> usize {
        if self.strategy == Strategy::Data { rank } else { 0 }
    }

    /// The [team](Self::team) that computes a sequence.
    pub fn team_of_sequence(&self, id: usize) -> usize {
        self.team(self.ranks.deal(id))
    }

    /// The stages of a model: one for each rank under `pipeline`, and otherwise one.
    pub fn stages(&self) -> usize {
        if self.strategy == Strategy::Pipeline { self.ranks.weights().len() } else { 1 }
    }

    /// A rank's stage. The first embeds the tokens, and the last computes the logits.
    pub fn stage(&self, rank: usize) -> usize {
        rank % self.stages()
    }

    /// Whether a rank is in the last stage.
    pub fn is_last_stage(&self, rank: usize) -> bool {
        self.stage(rank) + 1 == self.stages()
    }

    /// The layers that a rank holds, of `total`.
    pub fn layers(&self, rank: usize, total: usize) -> Range<usize> {
        if self.stages() == 1 { 0..total } else { self.ranks.cut(rank, total, 1) }
    }

    /// The KV heads that a rank holds, of `total`.
    pub fn kv_heads(&self, rank: usize, total: usize) -> Range<usize> {
        self.heads.cut(self.head_group(rank), total, 1)
    }

    /// The rows that a rank holds of a matrix with `total`.
    pub fn held_rows(&self, rank: usize, total: usize) -> Range<usize> {
        self.heads.cut(self.head_group(rank), total, ROW_UNIT)
    }

    /// The rows that a rank computes when the spans share the work on the `held` rows.
    pub fn shared_rows(&self, rank: usize, held: Range<usize>) -> Range<usize> {
        let part = self.spans.cut(self.span(rank), held.len(), ROW_UNIT);
        held.start + part.start..held.start + part.end
    }

    /// The most tokens in one step of a model, by default.
    pub const fn step_tokens(&self) -> usize {
        match self.shape.spans {
            1 => STEP_TOKENS,
            spans => spans * RING_STEP_TOKENS,
        }
    }

    /// The most tokens in one step of a batch of `total`, so that a pipeline's stages all have work.
    pub fn stage_tokens(&self, total: usize) -> usize {
        match self.stages() {
            1 => usize::MAX,
            stages => total.div_ceil(STEPS_PER_STAGE * stages).max(LEAST_STAGE_TOKENS),
        }
    }

    /// The tokens after which the spans' turns repeat.
    pub const fn period(&self) -> usize {
        SPAN_BLOCK * self.shape.spans
    }

    /// The nodes of the tree of streams whose keys a span holds in a model's KV cache.
    pub fn nodes(&self, span: usize) -> impl Iterator<Item = Node> + use<> {
        Node::cover(self.spans.cut(span, STREAMS, 1))
    }

    /// The nodes of all spans.
    pub(crate) fn all_nodes(&self) -> impl Iterator<Item = Node> {
        (0..self.shape.spans).flat_map(|span| self.nodes(span))
    }

    /// A span's part of the work that the spans share.
    pub(crate) fn span_share(&self, span: usize) -> f64 {
        self.spans.weights()[span] / self.spans.total()
    }

    /// A span's part of a long KV cache.
    pub fn key_share(&self, span: usize) -> f64 {
        self.spans.cut(span, STREAMS, 1).len() as f64 / STREAMS as f64
    }

    /// The positions in `tokens` that a span takes in its turns. They do not depend on where
    /// `tokens` starts or ends.
    pub fn positions(&self, span: usize, tokens: Range<usize>) -> Positions {
        Positions::interleaved(tokens, self.period(), self.spans.cut(span, self.period(), 1))
    }
}

/// Whole nodes as head groups if there are several, and otherwise as square as can be, with more
/// head groups than spans.
fn default_grid(ranks: usize, node_ranks: usize) -> GridShape {
    let by_node = (2..ranks).contains(&node_ranks) && ranks.is_multiple_of(node_ranks);
    let squarest = (1..=ranks.isqrt()).rfind(|&spans| ranks.is_multiple_of(spans)).unwrap_or(1);
    let spans = if by_node { ranks / node_ranks } else { squarest };
    GridShape { heads: ranks / spans, spans }
}

/// What the cost model chooses for typical work of this kind on a typical machine. A caller that
/// knows more of either calls [`Workload::resolve`] itself.
fn choose(split: &Split, ranks: usize, node_ranks: usize, work: Work) -> Split {
    let placement = Placement::new(ranks, node_ranks, 1);
    Workload::typical(work).resolve(split, &Machine::default(), placement)
}
