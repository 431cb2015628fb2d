//! From data on rank 0 to shards, and from the shards' results back.

use headspan_attention::{Accumulator, Attention, Order, Output, Problem, Storage};
use headspan_comm::{Comm, Counts};
use headspan_tensor::{Block, DType, Device, Slice};

use super::Call;
use super::shards::Shards;
use super::spans::Spans;
use crate::wire::{Mail, Parcel, Peer, Place, Role, Run, copy, key_shapes, scales_per_row};
use crate::{Grid, Result, Strategy};

const ROOT: usize = 0;

/// The order in which results travel, which keeps the rows of a [`Run`] together.
const ORDER: Order = Order::HeadMajor;

pub(super) struct Post<D: Device, Q: Storage, K: Storage> {
    device: D,
    /// For each rank on the root; elsewhere, only this rank's.
    q: Vec<Parcel<D, Q>>,
    kv: Vec<[Parcel<D, K>; 2]>,
    results: D::Buffer<Q::Accumulator>,
}

impl<D, Q, K> Post<D, Q, K>
where
    D: Device,
    Q: Storage,
    K: Storage<Accumulator = Q::Accumulator>,
{
    pub(super) fn new(device: &D, comm: &impl Comm<D>) -> Result<Self> {
        let parcels = 0..if comm.rank() == ROOT { comm.size() } else { 1 };
        Ok(Self {
            device: device.clone(),
            q: parcels.clone().map(|_| Parcel::new(device)).collect::<Result<_>>()?,
            kv: parcels.map(|_| Parcel::pair(device)).collect::<Result<_>>()?,
            results: device.zeros(0)?,
        })
    }

    /// The root's part.
    pub(super) fn lead<A: Attention<D>>(
        &mut self,
        grid: &Grid<impl Comm<D>>,
        shards: &Shards,
        spans: &mut Spans<D, A, Q, K>,
        Call { q, k, v, mut out }: Call<'_, D, Q, K>,
    ) -> Result<()> {
        let (device, comm, whole) = (&self.device, grid.world(), &shards.whole);
        share_scales_per_row::<D, K>(device, comm, [k, v].each_ref().map(scales_per_row))?;

        let mut queries = Vec::new();
        for (shard, parcel) in shards.of_rank.iter().zip(&mut self.q) {
            queries.push(parcel.pack(device, q, Role::Q, [whole, shard])?);
        }
        let mut keys = Vec::new();
        let different_keys = if all_hold_every_key(grid) { 1 } else { comm.size() };
        for (shard, parcels) in shards.of_rank.iter().zip(&mut self.kv).take(different_keys) {
            keys.push(Parcel::pack_pair(parcels, device, [k, v], [whole, shard])?);
        }

        let (mut q_mail, mut kv_mail) = (Mail::new(), Mail::new());
        for (rank, &q) in queries.iter().enumerate().skip(1) {
            q_mail.send(q, Peer::Rank(rank));
        }
        if all_hold_every_key(grid) {
            kv_mail.send_pair(keys[ROOT], Peer::Broadcast { root: ROOT });
        }
        for (rank, &pair) in keys.iter().enumerate().skip(1) {
            kv_mail.send_pair(pair, Peer::Rank(rank));
        }

        let counts = result_counts(shards);
        let results = device.scratch::<Q::Accumulator>(&mut self.results, counts.iter().sum())?;
        let own = &mut results[0..counts[ROOT]];
        let mut own = ShardResult::within(own, &shards.of_rank[ROOT]);
        // A ring would wait for ranks that are still waiting for their shards.
        let overlaps = spans.is_alone();
        let (q, [k, v]) = (queries[ROOT], keys[ROOT]);
        let mut compute = || spans.attend(grid, Call { q, k, v, out: own.output() });
        kv_mail.during_both(q_mail, device, two_worlds(grid), || {
            if overlaps { compute() } else { Ok(()) }
        })?;
        if !overlaps {
            compute()?;
        }

        comm.gather::<Q::Accumulator>(None, results, Counts::PerRank(&counts), ROOT)?;
        let mut rest = results;
        for (shard, count) in shards.of_rank.iter().zip(counts) {
            let result;
            (result, rest) = rest.split_at_mut(count);
            unpack(device, &ShardResult::within(result, shard), [whole, shard], &mut out)?;
        }
        Ok(())
    }

    /// The part of every other rank.
    pub(super) fn follow<A: Attention<D>>(
        &mut self,
        grid: &Grid<impl Comm<D>>,
        shards: &Shards,
        spans: &mut Spans<D, A, Q, K>,
    ) -> Result<()> {
        let (device, comm, shard) = (&self.device, grid.world(), &shards.of_rank[grid.rank()]);
        let per_row = share_scales_per_row::<D, K>(device, comm, [0; 2])?;
        let (q, kv) = (&mut self.q[0], &mut self.kv[0]);
        let root = Peer::Rank(ROOT);
        let keys_from =
            if all_hold_every_key(grid) { Peer::Broadcast { root: ROOT } } else { root };
        let (mut q_mail, mut kv_mail) = (Mail::new(), Mail::new());
        q_mail.receive(device, q, Role::Q.shape(shard), 0, root)?;
        kv_mail.receive_pair(device, kv, key_shapes(shard), per_row, keys_from)?;
        kv_mail.during_both(q_mail, device, two_worlds(grid), || Ok(()))?;

        let result = device.scratch::<Q::Accumulator>(&mut self.results, result_len(shard))?;
        let mut own = ShardResult::within(result, shard);
        let [k, v] = kv.each_ref().map(Parcel::received);
        spans.attend(grid, Call { q: q.received(), k, v, out: own.output() })?;

        let (nothing, result) = result.split_at_mut(0);
        let counts = result_counts(shards);
        Ok(comm.gather::<Q::Accumulator>(Some(result), nothing, Counts::PerRank(&counts), ROOT)?)
    }
}

fn all_hold_every_key<C>(grid: &Grid<C>) -> bool {
    grid.partition().strategy() == Strategy::Rows
}

/// Two communicators of all ranks. Transfers that start together on one must have one type, and
/// the queries' may differ from the keys'.
fn two_worlds<C>(grid: &Grid<C>) -> [&C; 2] {
    [grid.world(), &grid.team]
}

fn result_counts(shards: &Shards) -> Vec<usize> {
    shards.of_rank.iter().map(result_len).collect()
}

/// The root's number of scales on a row of K and of V, which only int8 has.
fn share_scales_per_row<D: Device, K: Storage>(
    device: &D,
    comm: &impl Comm<D>,
    per_row: [usize; 2],
) -> Result<[usize; 2]> {
    if K::DTYPE != DType::I8 {
        return Ok(per_row);
    }
    let mut per_row = per_row.map(|count| count as u64);
    let mut buffer = device.buffer(&per_row)?;
    comm.broadcast::<u64>(&mut buffer, ROOT)?;
    comm.wait()?;
    device.download::<u64>(&buffer, &mut per_row)?;
    Ok(per_row.map(|count| count as usize))
}

/// Copies the rows of a shard's result to their places in the whole.
fn unpack<D: Device, T: Accumulator>(
    device: &D,
    result: &ShardResult<'_, D, T>,
    [whole, shard]: [&Problem; 2],
    out: &mut Output<'_, D, T>,
) -> Result<()> {
    let row = |order: Order, problem: &Problem, Place { rows, head, token }| {
        order.row(rows, problem.heads.query, head, token)
    };
    let rows_apart = if out.order == Order::TokenMajor { whole.heads.query } else { 1 };
    for Run { source: in_whole, shard: in_shard, tokens } in Role::Q.runs(whole, shard) {
        let (from_row, to_row) = (row(ORDER, shard, in_shard), row(out.order, whole, in_whole));
        let copy_rows = |from: &D::Slice<T>, to: &mut D::Slice<T>, width| {
            let block =
                Block { rows: tokens, width, from_stride: width, to_stride: rows_apart * width };
            copy::<D, T>(device, (from, from_row * width), (to, to_row * width), block)
        };
        copy_rows(result.values, out.values, whole.heads.value_dim)?;
        if let Some(log_sum_exp) = &mut out.log_sum_exp {
            copy_rows(result.log_sum_exp, log_sum_exp, 1)?;
        }
    }
    Ok(())
}

/// The elements of a [`ShardResult`].
fn result_len(shard: &Problem) -> usize {
    shard.rows().saturating_mul(shard.heads.value_dim + 1)
}

/// A shard's result as it travels: all the values, and then each row's log-sum-exp.
struct ShardResult<'a, D: Device, T: Accumulator> {
    values: &'a mut D::Slice<T>,
    log_sum_exp: &'a mut D::Slice<T>,
}

impl<'a, D: Device, T: Accumulator> ShardResult<'a, D, T> {
    fn within(buffer: &'a mut D::Slice<T>, shard: &Problem) -> Self {
        let (values, log_sum_exp) = buffer.split_at_mut(shard.rows() * shard.heads.value_dim);
        Self { values, log_sum_exp }
    }

    fn output(&mut self) -> Output<'_, D, T> {
        Output::partial(self.values, self.log_sum_exp).in_order(ORDER)
    }
}
