//! Attention among the ranks of one ring, each of which holds a span of the queries and keys.
//!
//! Every query must meet every key, so one side travels, whichever is fewer bytes: the keys and
//! values pass round the ring while each rank computes on those that it holds, or the queries go
//! to all ranks and their partial results come back.

use headspan_attention::{Attention, Operand, PartialResult, Problem, Storage};
use headspan_comm::{Comm, Counts};
use headspan_tensor::{Device, Slice};

use super::Call;
use super::shards::Shards;
use crate::ring::Ring;
use crate::wire::{Parcel, Role, key_shapes};
use crate::{Grid, Result};

pub(super) struct Spans<D: Device, A: Attention<D>, Q: Storage, K: Storage> {
    kernel: A,
    /// The shards of the ring's ranks.
    members: Vec<Problem>,
    queries_travel: bool,
    /// For each member: the plan for its queries on this rank's keys if queries travel, and else
    /// for this rank's queries on its keys.
    plans: Vec<A::Plan>,
    packed_q: Parcel<D, Q>,
    packed_kv: [Parcel<D, K>; 2],
    ring: Ring<D, K>,
    visiting_q: D::Buffer<Q>,
    /// Partial results computed here, and those that come back.
    partials: [D::Buffer<Q::Accumulator>; 2],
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
        let key_elements = key_shapes(whole).map(|shape| shape.len() as u128);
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
            ring: Ring::new(device)?,
            visiting_q: device.zeros(0)?,
            partials: [device.zeros(0)?, device.zeros(0)?],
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
            self.send_queries(&grid.spans, call)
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
        let (device, own) = (&kernel.device().clone(), &members[ring.rank()]);
        let [sum, part] = self.partials.each_mut().map(|buffer| -> Result<_> {
            let buffer = device.scratch::<Q::Accumulator>(buffer, partial_len(own))?;
            Ok(PartialResult::within(buffer, own.heads.value_dim).in_order(out.order))
        });
        let (mut sum, mut part) = (sum?, part?);

        let own_kv = Parcel::pack_pair(&mut self.packed_kv, device, [k, v], [own; 2])?;
        let shapes_of = |member: usize| key_shapes(&members[member]);
        self.ring.pass(ring, own_kv, shapes_of, |member, [k, v]| {
            // This rank's own keys come first.
            if member == ring.rank() {
                return Ok(kernel.attend_partial(&plans[member], q, k, v, &mut sum)?);
            }
            kernel.attend_partial(&plans[member], q, k, v, &mut part)?;
            Ok(kernel.join_partials(&mut sum, &part)?)
        })?;
        Ok(kernel.finish_partial(&sum, out)?)
    }

    fn send_queries(
        &mut self,
        ring: &impl Comm<D>,
        Call { q, k, v, out }: Call<'_, D, Q, K>,
    ) -> Result<()> {
        let Self { kernel, members, plans, .. } = self;
        let (device, own) = (&kernel.device().clone(), &members[ring.rank()]);
        let (value_dim, order) = (own.heads.value_dim, out.order);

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
            let mut part = PartialResult::within(buffer, value_dim).in_order(order);
            kernel.attend_partial(
                plan,
                Operand::<D, Q>::new(q, shape.layout()),
                k,
                v,
                &mut part,
            )?;
        }

        let own_counts = vec![partial_len(own); members.len()];
        let returned = device.scratch::<Q::Accumulator>(returned, own_counts.iter().sum())?;
        let (sent, received) = (Counts::PerRank(&counts), Counts::PerRank(&own_counts));
        ring.all_to_all::<Q::Accumulator>(computed, sent, returned, received)?;
        let (first, mut others) = returned.split_at_mut(partial_len(own));
        let mut sum = PartialResult::within(first, value_dim).in_order(order);
        for _ in 1..members.len() {
            let buffer;
            (buffer, others) = others.split_at_mut(partial_len(own));
            kernel.join_partials(
                &mut sum,
                &PartialResult::within(buffer, value_dim).in_order(order),
            )?;
        }
        Ok(kernel.finish_partial(&sum, out)?)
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

/// The elements of a shard's partial result.
fn partial_len(shard: &Problem) -> usize {
    headspan_attention::partial_len(shard.rows(), shard.heads.value_dim)
}
