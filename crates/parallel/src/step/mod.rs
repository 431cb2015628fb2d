//! One step of a model on a grid: who computes which tokens and rows, and the collectives between.
//!
//! Every matrix is split by output row, so no sum is ever split, and each product ends in an
//! all-gather of columns. The KV cache is split by head group and by span. What changes from step
//! to step is the [`StepLayout`]: how the spans share the work.

mod attend;
mod columns;
mod layout;
mod new_keys;
mod relay;
mod tree;

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use headspan_attention::{Attention, CacheShape, Heads, Mask, Positions, Problem, Sequence};
use headspan_comm::{Comm, Op};
use headspan_tensor::Device;

use self::attend::Attender;
pub use self::columns::Rounder;
use self::columns::{Columns, Plain};
pub(crate) use self::layout::Deal;
pub use self::layout::{Chunk, StepLayout};
use crate::{Error, Grid, Result};

/// One rank's side of a model's steps: its part of the KV cache, and the collectives around the
/// products. The ranks of a [team](crate::Partition::team) make the same calls.
pub struct Step<D: Device, A: Attention<D>, C> {
    grid: Grid<C>,
    /// Of the whole model.
    shape: CacheShape,
    layer_rows: usize,
    layout: StepLayout,
    /// This rank's queries. The attender chooses the keys.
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
        let layers = grid.partition().layers(grid.rank(), shape.layers).len();
        Ok(Self {
            columns: Columns::new(kernel.device())?,
            attender: Attender::new(
                kernel,
                CacheShape { layers, heads, ..shape },
                grid.partition(),
                grid.spans.rank(),
            )?,
            layout: StepLayout::Tokens,
            grid,
            shape,
            layer_rows,
            problem,
        })
    }

    /// Replaces what attention multiplies its scores by, which is `1/√key_dim` by default.
    pub fn with_scale(mut self, scale: f64) -> Self {
        self.problem.scale = scale;
        self
    }

    /// This rank's place.
    pub const fn grid(&self) -> &Grid<C> {
        &self.grid
    }

    /// The heads that this rank holds.
    pub const fn heads(&self) -> Heads {
        self.problem.heads
    }

    /// This rank's part of the KV cache, or the first of its [parts](Self::caches).
    pub const fn cache(&self) -> &A::Cache {
        &self.caches()[0]
    }

    /// One for each of its span's [nodes](crate::Partition::nodes), and at least one.
    pub const fn caches(&self) -> &[A::Cache] {
        self.attender.caches()
    }

    /// Plans a step and makes room in the cache. Returns a key for [`Device::step`] if the step's
    /// launches could be replayed, which those with collectives cannot.
    pub fn begin(&mut self, chunks: &[Chunk]) -> Result<Option<u64>> {
        let (partition, span) = (self.grid.partition(), self.grid.spans.rank());
        self.layout = StepLayout::choose(partition, self.shape, self.layer_rows, chunks);
        let deal = Deal::of(self.layout, partition, chunks);
        self.problem.sequences.clear();
        self.problem.sequences.extend(chunks.iter().map(|Chunk { id, tokens }| Sequence {
            queries: deal.positions(partition, span, tokens.clone()).relative_to(tokens.start),
            ..Sequence::whole(*id, tokens.len(), tokens.end)
        }));
        let key = self.attender.plan(&self.problem, deal)?;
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
    /// `multiply` is given this rank's, counted from the first that it
    /// [holds](crate::Partition::held_rows).
    pub fn product<E: From<Error>>(
        &mut self,
        rows: usize,
        out: &mut D::Slice<f32>,
        multiply: impl FnOnce(Range<usize>, &mut D::Slice<f32>) -> Result<(), E>,
    ) -> Result<(), E> {
        let plain = &mut Plain(PhantomData);
        self.product_for(plain, rows, out, |_, rows, part| multiply(rows, part)).map(drop)
    }

    /// Like [`product`](Self::product), for a result that only the `next` product takes. If it
    /// travels rounded, this returns the words that start `out`.
    pub fn product_for<R: Rounder<D>>(
        &mut self,
        next: &mut R,
        rows: usize,
        out: &mut D::Slice<f32>,
        multiply: impl FnOnce(&mut R, Range<usize>, &mut D::Slice<f32>) -> Result<(), R::Error>,
    ) -> Result<Option<usize>, R::Error> {
        let (partition, shared) = (self.grid.partition(), self.layout == StepLayout::Rows);
        let first_held = partition.held_rows(self.grid.rank(), rows).start;
        let rows_of = |rank| {
            let held = partition.held_rows(rank, rows);
            if shared { partition.shared_rows(rank, held) } else { held }
        };
        let comm = if shared { &self.grid.team } else { &self.grid.heads };
        self.columns.gather_rounded(comm, rows, rows_of, next, out, |next, own, part| {
            multiply(next, own.start - first_held..own.end - first_held, part)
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

    /// Appends to one of this rank's layers of the cache and attends to it. `qkv` has its heads, as
    /// `[tokens, queries | keys | values]`, and `out` gets those of all ranks.
    pub fn attend(
        &mut self,
        layer: usize,
        qkv: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        self.attend_for(&mut Plain(PhantomData), layer, qkv, out).map(drop)
    }

    /// Like [`attend`](Self::attend), as [`product_for`](Self::product_for) is like a product.
    pub fn attend_for<R: Rounder<D>>(
        &mut self,
        next: &mut R,
        layer: usize,
        qkv: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<Option<usize>, R::Error> {
        let (partition, all) = (self.grid.partition(), self.shape.heads);
        let group_width = all.group() * all.value_dim;
        let columns_of = |head_group| {
            let held = partition.kv_heads(head_group, all.kv);
            held.start * group_width..held.end * group_width
        };
        let (comm, width) = (&self.grid.heads, all.kv * group_width);
        self.columns.gather_rounded(comm, width, columns_of, next, out, |_, _, part| {
            Ok(self.attender.attend(&self.grid, &self.problem, layer, qkv, part)?)
        })
    }

    /// Replaces sequence `to` by the first `len` tokens of `from`, without copying them. Returns
    /// whether this rank could share all that it holds of those.
    pub fn fork(&mut self, from: usize, to: usize, len: usize) -> bool {
        self.attender.fork(from, to, len)
    }

    /// Forgets all but the first `len` tokens of a sequence.
    pub fn truncate(&mut self, id: usize, len: usize) {
        self.attender.truncate(id, len);
    }
}
