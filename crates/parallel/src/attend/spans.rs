//! Attention among the ranks of one ring, each of which holds a span of the queries and keys.
//!
//! Every query must meet every key, so one side travels, whichever is fewer bytes: the keys and
//! values pass round the ring while each rank computes on those that it holds, or the queries go
//! to all ranks and their partial results come back.

use headspan_attention::{Accumulator, Attention, Operand, Order, Output, Problem, Storage};
use headspan_comm::{Comm, Counts};
use headspan_tensor::{Block, Device, Slice};

use super::Call;
use super::shards::Shards;
use super::wire::{Mail, Parcel, Peer, Role, scales_per_row};
use crate::{Grid, Result};

pub(super) struct Spans<D: Device, A: Attention<D>, Q: Storage, K: Storage> {
    kernel: A,
    /// The shards of the ring's ranks.
    members: Vec<Problem>,
    queries_travel: bool,
    /// For each member, the plan of what it lends to this rank on what stays here.
    plans: Vec<A::Plan>,
    packed_q: Parcel<D, Q>,
    packed_kv: [Parcel<D, K>; 2],
    /// The keys and values being computed on, and those arriving meanwhile.
    visiting_kv: [[Parcel<D, K>; 2]; 2],
    visiting_q: D::Buffer<Q>,
    /// Partial results computed here, and those that come back.
    partials: [D::Buffer<Q::Accumulator>; 2],
    /// For a caller that does not want it.
    log_sum_exp: D::Buffer<Q::Accumulator>,
}

impl<D, A, Q, K> Spans<D, A, Q, K>
where
    D: Device,
    A: Attention<D>,
    Q: Storage,
    K: Storage<Accumulator = Q::Accumulator>,
{
    pub(super) fn new<C>(mut kernel: A, grid: &Grid<C>, shards: &Shards) -> Result<Self> {
        let (partition, own) = (grid.partition(), &shards.of_rank[grid.rank()]);
        let members: Vec<_> = if partition.shape().spans == 1 {
            vec![own.clone()]
        } else {
            let first = partition.head_group(grid.rank());
            shards.of_rank[first..].iter().step_by(partition.shape().heads).cloned().collect()
        };

        let whole = &shards.whole;
        let query_bytes = size_of::<Q>() as u128 * Role::Q.shape(whole).len() as u128
            + size_of::<Q::Accumulator>() as u128 * partial_len(whole) as u128;
        let key_elements = [Role::K, Role::V].map(|role| role.shape(whole).len() as u128);
        let queries_travel =
            query_bytes < size_of::<K>() as u128 * key_elements.iter().sum::<u128>();

        let plans = members.iter().map(|other| {
            kernel.plan(&if queries_travel { meeting(other, own) } else { meeting(own, other) })
        });
        let plans = plans.collect::<Result<_, _>>()?;
        let device = kernel.device();
        Ok(Self {
            packed_q: Parcel::new(device)?,
            packed_kv: Parcel::pair(device)?,
            visiting_kv: [Parcel::pair(device)?, Parcel::pair(device)?],
            visiting_q: device.zeros(0)?,
            partials: [device.zeros(0)?, device.zeros(0)?],
            log_sum_exp: device.zeros(0)?,
            kernel,
            members,
            queries_travel,
            plans,
        })
    }

    /// Whether this rank computes without the others.
    pub(super) fn is_alone(&self) -> bool {
        self.members.len() == 1
    }

    pub(super) fn attend(
        &mut self,
        grid: &Grid<impl Comm<D>>,
        call: Call<'_, D, Q, K>,
    ) -> Result<()> {
        if self.is_alone() {
            let Call { q, k, v, out } = call;
            Ok(self.kernel.attend(&self.plans[0], q, k, v, out)?)
        } else if self.queries_travel {
            self.lend_queries(&grid.spans, call)
        } else {
            self.pass_keys(&grid.spans, call)
        }
    }

    fn pass_keys(
        &mut self,
        ring: &impl Comm<D>,
        Call { q, k, v, out }: Call<'_, D, Q, K>,
    ) -> Result<()> {
        let Self { kernel, members, plans, .. } = self;
        let device = &kernel.device().clone();
        let (rank, size) = (ring.rank(), ring.size());
        let own = &members[rank];
        let mut sum = Partial::of_output(device, out, &mut self.log_sum_exp, own)?;
        let buffer = device.scratch::<Q::Accumulator>(&mut self.partials[0], partial_len(own))?;
        let mut part = Partial::<D, Q::Accumulator>::within(buffer, own, sum.order);

        let own_kv = Parcel::pack_pair(&mut self.packed_kv, device, [k, v], [own; 2])?;
        let per_row = own_kv.each_ref().map(scales_per_row);
        for step in 0..size {
            let [present, arriving] = &mut self.visiting_kv;
            let [k, v] = if step == 0 { own_kv } else { present.each_ref().map(Parcel::received) };
            let origin = |step| (rank + size - step) % size;
            let mut mail = Mail::new();
            if step + 1 < size {
                mail.send_pair([k, v], Peer::Rank((rank + 1) % size));
                let next = &members[origin(step + 1)];
                mail.receive_pair(device, arriving, next, per_row, Peer::Rank(origin(1)))?;
            }
            let plan = &plans[origin(step)];
            mail.during(device, ring, || {
                if step == 0 {
                    return Ok(kernel.attend(plan, q, k, v, sum.output())?);
                }
                kernel.attend(plan, q, k, v, part.output())?;
                Ok(sum.merge(kernel, &part)?)
            })?;
            self.visiting_kv.swap(0, 1);
        }
        Ok(())
    }

    fn lend_queries(
        &mut self,
        ring: &impl Comm<D>,
        Call { q, k, v, out }: Call<'_, D, Q, K>,
    ) -> Result<()> {
        let Self { kernel, members, plans, .. } = self;
        let device = &kernel.device().clone();
        let own = &members[ring.rank()];
        let mut sum = Partial::of_output(device, out, &mut self.log_sum_exp, own)?;

        let lengths: Vec<_> = members.iter().map(|member| Role::Q.shape(member).len()).collect();
        let mut all_q = device.scratch::<Q>(&mut self.visiting_q, lengths.iter().sum())?;
        let own_q = self.packed_q.pack(device, q, Role::Q, [own; 2])?;
        ring.all_gather::<Q>(Some(own_q.values), all_q, Counts::PerRank(&lengths))?;

        let [computed, returned] = &mut self.partials;
        let counts: Vec<_> = members.iter().map(partial_len).collect();
        let computed = device.scratch::<Q::Accumulator>(computed, counts.iter().sum())?;
        let mut rest = &mut *computed;
        for (member, plan) in members.iter().zip(plans) {
            let shape = Role::Q.shape(member);
            let (q, buffer);
            (q, all_q) = all_q.split_at_mut(shape.len());
            (buffer, rest) = rest.split_at_mut(partial_len(member));
            let mut part = Partial::<D, Q::Accumulator>::within(buffer, member, sum.order);
            kernel.attend(plan, Operand::<D, Q>::new(q, shape.layout()), k, v, part.output())?;
        }

        let own_counts = vec![partial_len(own); members.len()];
        let mut returned = device.scratch::<Q::Accumulator>(returned, own_counts.iter().sum())?;
        let (sent, received) = (Counts::PerRank(&counts), Counts::PerRank(&own_counts));
        ring.all_to_all::<Q::Accumulator>(computed, sent, returned, received)?;
        for member in 0..members.len() {
            let buffer;
            (buffer, returned) = returned.split_at_mut(partial_len(own));
            let part = Partial::within(buffer, own, sum.order);
            if member == 0 { sum.assign(device, &part)? } else { sum.merge(kernel, &part)? }
        }
        Ok(())
    }
}

/// The queries of one shard on the keys of another.
fn meeting(queries: &Problem, keys: &Problem) -> Problem {
    let mut problem = queries.clone();
    for (sequence, other) in problem.sequences.iter_mut().zip(&keys.sequences) {
        sequence.keys = other.keys;
    }
    problem
}

/// The elements of a shard's [`Partial`] result.
pub(super) fn partial_len(shard: &Problem) -> usize {
    shard.rows().saturating_mul(shard.heads.value_dim + 1)
}

/// A result with its log-sum-exp.
pub(super) struct Partial<'a, D: Device, T: Accumulator> {
    pub(super) values: &'a mut D::Slice<T>,
    pub(super) log_sum_exp: &'a mut D::Slice<T>,
    order: Order,
}

impl<'a, D: Device, T: Accumulator> Partial<'a, D, T> {
    /// A shard's result as it travels: all the values, and then each row's log-sum-exp.
    pub(super) fn within(buffer: &'a mut D::Slice<T>, shard: &Problem, order: Order) -> Self {
        let (values, log_sum_exp) = buffer.split_at_mut(shard.rows() * shard.heads.value_dim);
        Self { values, log_sum_exp, order }
    }

    fn of_output(
        device: &D,
        Output { values, log_sum_exp, order }: Output<'a, D, T>,
        spare: &'a mut D::Buffer<T>,
        shard: &Problem,
    ) -> Result<Self> {
        let log_sum_exp =
            log_sum_exp.map_or_else(|| device.scratch::<T>(spare, shard.rows()), Ok)?;
        Ok(Self { values, log_sum_exp, order })
    }

    pub(super) fn output(&mut self) -> Output<'_, D, T> {
        Output::partial(self.values, self.log_sum_exp).in_order(self.order)
    }

    fn assign(&mut self, device: &D, other: &Self) -> headspan_tensor::Result<()> {
        device.copy::<T>(other.values, self.values, Block::run(other.values.len()))?;
        device.copy::<T>(other.log_sum_exp, self.log_sum_exp, Block::run(other.log_sum_exp.len()))
    }

    fn merge(
        &mut self,
        kernel: &mut impl Attention<D>,
        other: &Self,
    ) -> headspan_attention::Result<()> {
        kernel.merge::<T>(self.values, self.log_sum_exp, other.values, other.log_sum_exp)
    }
}
