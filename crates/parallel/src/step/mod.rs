//! One step of a model on a grid: who computes which tokens and rows, and the collectives between.
//!
//! Every matrix is split by output row, so no sum is ever split, and each product ends in an
//! all-gather of columns. The KV cache is split by head group and by span. What changes from step
//! to step is the [`StepLayout`]: how the spans share the work.

mod attend;
mod columns;

use std::fmt;
use std::ops::Range;

use headspan_attention::{Attention, CacheShape, Heads, Mask, Positions, Problem, Sequence};
use headspan_comm::{Comm, Op};
use headspan_tensor::{DType, Device};

use self::attend::Attender;
use self::columns::Columns;
use crate::{Error, Grid, Partition, Result};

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
    /// are merged, so the traffic does not depend on the length of the context.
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
        let (spans, Heads { query, kv, key_dim, value_dim }) =
            (partition.shape().spans, shape.heads);
        let tokens: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let keys: usize = chunks.iter().map(|chunk| chunk.tokens.end).sum();
        let (shared, shared_rows) =
            if partition.slow_link() { (Self::Replicated, 0) } else { (Self::Rows, layer_rows) };

        // Both are per layer, and less the common factor of `spans − 1`.
        let ring_bytes = keys * kv * (key_dim + value_dim) * wire_type(shape.dtype).size();
        let shared_bytes =
            tokens * (shared_rows + spans * query * (value_dim + 1)) * size_of::<f32>();
        // Fewer tokens than one round of turns would leave spans idle.
        let fills_spans = chunks.iter().any(|chunk| chunk.tokens.len() >= partition.period());
        if spans == 1 || (fills_spans && ring_bytes <= shared_bytes) {
            Self::Tokens
        } else {
            shared
        }
    }
}

/// The type that a cache's rows travel in.
const fn wire_type(cache: DType) -> DType {
    if cache.is_float() { cache } else { DType::F16 }
}

/// One rank's side of a model's steps: its part of the KV cache, and the collectives around the
/// products. The ranks of a [team](Partition::team) make the same calls.
pub struct Step<D: Device, A: Attention<D>, C> {
    grid: Grid<C>,
    /// Of the whole model.
    shape: CacheShape,
    layer_rows: usize,
    layout: StepLayout,
    /// This rank's queries on its own keys.
    problem: Problem,
    attender: Attender<D, A>,
    columns: Columns<D>,
}

impl<D: Device, A: Attention<D>, C> fmt::Debug for Step<D, A, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Step(rank {} of {:?})", self.grid.rank(), self.grid.partition())
    }
}

impl<D: Device, A: Attention<D>, C: Comm<D>> Step<D, A, C> {
    /// `shape` and `layer_rows` are as [`StepLayout::choose`] takes them.
    pub fn new(grid: Grid<C>, kernel: A, shape: CacheShape, layer_rows: usize) -> Result<Self> {
        let (held, group) =
            (grid.partition().kv_heads(grid.rank(), shape.heads.kv), shape.heads.group());
        let heads = Heads { query: held.len() * group, kv: held.len(), ..shape.heads };
        let mut problem = Problem::new(heads, []).with_mask(Mask::causal());
        problem.first_head = held.start * group;
        Ok(Self {
            columns: Columns::new(kernel.device())?,
            attender: Attender::new(kernel, CacheShape { heads, ..shape })?,
            layout: StepLayout::Tokens,
            grid,
            shape,
            layer_rows,
            problem,
        })
    }

    /// This rank's place.
    pub const fn grid(&self) -> &Grid<C> {
        &self.grid
    }

    /// The heads that this rank holds.
    pub const fn heads(&self) -> Heads {
        self.problem.heads
    }

    /// This rank's part of the cache.
    pub const fn cache(&self) -> &A::Cache {
        &self.attender.cache
    }

    /// Plans a step and makes room in the cache. Returns a key for [`Device::step`] if the step's
    /// launches could be replayed, which those with collectives cannot.
    pub fn begin(&mut self, chunks: &[Chunk]) -> Result<Option<u64>> {
        let (partition, span) = (self.grid.partition(), self.grid.spans.rank());
        self.layout = StepLayout::choose(partition, self.shape, self.layer_rows, chunks);
        self.problem.sequences.clear();
        self.problem.sequences.extend(chunks.iter().map(|Chunk { id, tokens }| {
            let whole = Sequence::whole(*id, tokens.len(), tokens.end);
            let queries = match self.layout {
                StepLayout::Tokens => {
                    partition.positions(span, tokens.clone()).relative_to(tokens.start)
                }
                _ => whole.queries,
            };
            Sequence { queries, keys: partition.positions(span, 0..tokens.end), ..whole }
        }));
        let key = self.attender.plan(&self.grid, &self.problem, self.layout)?;
        Ok((self.grid.team.size() == 1).then_some(key))
    }

    /// The tokens that this rank takes through the step.
    pub fn tokens(&self) -> usize {
        self.problem.queries()
    }

    /// Which those are, for each chunk, counted from the chunk's start.
    pub fn token_positions(&self) -> impl Iterator<Item = Positions> {
        self.problem.sequences.iter().map(|sequence| sequence.queries)
    }

    /// The same one by one, each as its chunk's index and its own in that chunk.
    pub fn own_tokens(&self) -> impl Iterator<Item = (usize, usize)> {
        self.token_positions().enumerate().flat_map(|(chunk, positions)| {
            positions.runs().flat_map(|(_, run)| run).map(move |offset| (chunk, offset))
        })
    }

    /// Where this rank has a chunk's token among its [`tokens`](Self::tokens), if it has it.
    pub fn token_row(&self, chunk: usize, token: usize) -> Option<usize> {
        let (sequence, queries, _) = self.problem.placed().nth(chunk)?;
        Some(queries.first + sequence.queries.index_of(token)?)
    }

    /// Sums the head groups' `values`, of which all but one are zero at each place.
    pub fn sum_over_heads(&self, values: &mut D::Slice<f32>) -> Result<()> {
        Ok(self.grid.heads.all_reduce::<f32>(None, values, Op::Sum)?)
    }

    /// Gives every span the tokens that only one has, where the others have left zeros.
    pub fn share_tokens(&self, values: &mut D::Slice<f32>) -> Result<()> {
        if self.layout == StepLayout::Tokens {
            self.grid.spans.all_reduce::<f32>(None, values, Op::Sum)?;
        }
        Ok(())
    }

    /// Fills `out`, `[tokens, rows]`, with a product of which each rank computes some rows.
    /// `multiply` is given this rank's, counted from the first that it [holds](Partition::held_rows).
    pub fn product<E: From<Error>>(
        &mut self,
        rows: usize,
        out: &mut D::Slice<f32>,
        multiply: impl FnOnce(Range<usize>, &mut D::Slice<f32>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (partition, shared) = (self.grid.partition(), self.layout == StepLayout::Rows);
        let first_held = partition.held_rows(self.grid.rank(), rows).start;
        let rows_of = |rank| {
            let held = partition.held_rows(rank, rows);
            if shared { partition.shared_rows(rank, held) } else { held }
        };
        let comm = if shared { &self.grid.team } else { &self.grid.heads };
        self.columns.gather(comm, rows, rows_of, out, |own, part| {
            multiply(own.start - first_held..own.end - first_held, part)
        })
    }

    /// Like [`product`](Self::product), for `rows` that belong to this rank's heads alone.
    pub fn head_product<E: From<Error>>(
        &mut self,
        rows: usize,
        out: &mut D::Slice<f32>,
        multiply: impl FnOnce(Range<usize>, &mut D::Slice<f32>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.layout != StepLayout::Rows {
            return multiply(0..rows, out);
        }
        let partition = self.grid.partition();
        let rows_of = |span| partition.shared_rows(span * partition.shape().heads, 0..rows);
        self.columns.gather(&self.grid.spans, rows, rows_of, out, multiply)
    }

    /// Appends to one layer of the cache and attends to it. `qkv` has this rank's heads, as
    /// `[tokens, queries | keys | values]`, and `out` gets those of all ranks.
    pub fn attend(
        &mut self,
        layer: usize,
        qkv: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        let (partition, all) = (self.grid.partition(), self.shape.heads);
        let group_width = all.group() * all.value_dim;
        let columns_of = |head_group| {
            let held = partition.kv_heads(head_group, all.kv);
            held.start * group_width..held.end * group_width
        };
        self.columns.gather(&self.grid.heads, all.kv * group_width, columns_of, out, |_, part| {
            self.attender.attend(&self.grid.spans, &self.problem, self.layout, layer, qkv, part)
        })
    }

    /// Replaces sequence `to` by the first `len` tokens of `from`, without copying them. Returns
    /// whether this rank could share all that it holds of those.
    pub fn fork(&mut self, from: usize, to: usize, len: usize) -> bool {
        let held = self.grid.partition().positions(self.grid.spans.rank(), 0..len).len();
        self.attender.kernel.fork(&mut self.attender.cache, from, to, held) == held
    }

    /// Forgets all but the first `len` tokens of a sequence.
    pub fn truncate(&mut self, id: usize, len: usize) {
        let kept = self.grid.partition().positions(self.grid.spans.rank(), 0..len).len();
        self.attender.kernel.truncate(&mut self.attender.cache, id, kept);
    }
}
