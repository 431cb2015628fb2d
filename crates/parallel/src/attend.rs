//! Attention alone, split over ranks.
//!
//! Each rank has a *shard* of the problem: some heads, and some queries and keys of each sequence.
//! Under `rows` and `headwise` a shard holds every key that its queries see, so the ranks never
//! talk while they compute and the result has the bits of one rank. Under `sequence` and `hybrid`
//! the ranks of a *ring* share heads and each holds a span of the tokens, so partial results are
//! joined, in a fixed order.

mod agree;
mod from_root;
mod shards;
mod spans;
mod tensors;

use std::fmt;

pub use headspan_attention::Call;
use headspan_attention::{Attention, Problem, Storage};
use headspan_comm::Comm;
use headspan_tensor::Device;

use self::from_root::Post;
use self::shards::Shards;
use self::spans::Spans;
use crate::{Error, Grid, Partition, Result, Split, Work};

fn check<D: Device, Q: Storage, K: Storage>(call: &Call<D, Q, K>, problem: &Problem) -> Result<()> {
    problem.check_queries(&call.q, &call.out)?;
    Ok(problem.check_keys(&call.k, &call.v)?)
}

/// One problem, planned on the ranks of a communicator, with queries of type `Q` and keys and
/// values of type `K`. It can run any number of times, and keeps its buffers in between.
///
/// Every rank makes the same calls. Like collectives they may return before the device has done
/// the work: call [`Comm::wait`] before reading a result back.
pub struct SplitAttention<D: Device, A: Attention<D>, C, Q: Storage, K: Storage> {
    grid: Grid<C>,
    shards: Shards,
    spans: Spans<D, A, Q, K>,
    post: Post<D, Q, K>,
}

impl<D: Device, A: Attention<D>, C, Q: Storage, K: Storage> fmt::Debug
    for SplitAttention<D, A, C, Q, K>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SplitAttention(rank {} of {:?})", self.grid.rank(), self.grid.partition())
    }
}

impl<D, A, C, Q, K> SplitAttention<D, A, C, Q, K>
where
    D: Device,
    A: Attention<D>,
    C: Comm<D>,
    Q: Storage,
    K: Storage<Accumulator = Q::Accumulator>,
{
    /// Plans `problem`, which has whole sequences and is the same on every rank, masks included.
    ///
    /// # Errors
    /// On every rank, if any has another problem or `split` than rank 0, or they are wrong.
    pub fn new(kernel: A, comm: &C, problem: &Problem, split: &Split) -> Result<Self> {
        if comm.size() > 1 {
            let settings = agree::settings(problem, split, [Q::DTYPE, K::DTYPE]);
            agree::check(kernel.device(), comm, &settings)?;
        }
        let work = Work::Attention { kv_heads: problem.heads.kv, queries: problem.queries() };
        let grid = Grid::new(kernel.device(), comm, split, work)?;
        let shards = Shards::new(problem, grid.partition())?;
        let post = Post::new(kernel.device(), comm)?;
        let spans = Spans::new(kernel, &grid, &shards)?;
        Ok(Self { grid, shards, spans, post })
    }

    /// The strategy and the grid in use, with `auto` resolved.
    pub fn partition(&self) -> &Partition {
        self.grid.partition()
    }

    /// This rank's heads, queries and keys. It may have none.
    pub fn shard(&self) -> &Problem {
        &self.shards.of_rank[self.grid.rank()]
    }

    /// Computes from data that is already sharded: `call` holds this rank's
    /// [`shard`](Self::shard), and receives the rows of its queries.
    ///
    /// Layouts may differ between ranks, but not the order of the output or the number of scales
    /// on a row.
    pub fn attend_sharded(&mut self, call: Call<'_, D, Q, K>) -> Result<()> {
        let _span = tracing::debug_span!("attend_sharded").entered();
        check(&call, self.shard())?;
        self.spans.attend(&self.grid, call)
    }

    /// Computes from data on rank 0, whose `call` holds the whole problem and receives the whole
    /// result. The other ranks give `None`.
    pub fn attend_from_root(&mut self, call: Option<Call<'_, D, Q, K>>) -> Result<()> {
        let _span = tracing::debug_span!("attend_from_root").entered();
        let Self { grid, shards, spans, post } = self;
        match (grid.rank(), call) {
            (0, Some(call)) => {
                check(&call, &shards.whole)?;
                if grid.world().size() == 1 {
                    spans.attend(grid, call)
                } else {
                    post.lead(grid, shards, spans, call)
                }
            }
            (1.., None) => post.follow(grid, shards, spans),
            (rank, _) => Err(Error::NotOnRoot { rank }),
        }
    }
}
