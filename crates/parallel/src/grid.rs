use headspan_comm::Comm;
use headspan_tensor::Device;

use crate::{Partition, Result, Split, Work};

/// One rank's place in a [`Partition`], with a communicator along each axis.
#[derive(Debug)]
pub struct Grid<C> {
    partition: Partition,
    rank: usize,
    /// Every rank.
    world: C,
    /// The ranks of this rank's [team](Partition::team) that are in its stage.
    pub(crate) team: C,
    /// The head groups of this rank's span.
    pub(crate) heads: C,
    /// The spans of this rank's head group.
    pub(crate) spans: C,
}

impl<C> Grid<C> {
    /// Splits `comm`, which stays the caller's. Every rank calls this with the same `split` and
    /// `work`, and rank 0's view of the nodes decides for all.
    pub fn new<D: Device>(device: &D, comm: &C, split: &Split, work: Work) -> Result<Self>
    where
        C: Comm<D>,
    {
        let mut node_ranks = device.buffer(&[comm.local_size() as u64])?;
        comm.broadcast::<u64>(&mut node_ranks, 0)?;
        comm.wait()?;
        let node_ranks = device.to_vec::<u64>(&node_ranks)?[0] as usize;

        let (partition, rank) =
            (Partition::new(split, comm.size(), node_ranks, work)?, comm.rank());
        let team = comm.split(partition.team(rank) + partition.stage(rank), rank)?;
        Ok(Self {
            world: comm.split(0, rank)?,
            heads: team.split(partition.span(rank), rank)?,
            spans: team.split(partition.head_group(rank), rank)?,
            team,
            partition,
            rank,
        })
    }

    /// Who holds what.
    pub const fn partition(&self) -> &Partition {
        &self.partition
    }

    /// This rank.
    pub const fn rank(&self) -> usize {
        self.rank
    }

    /// A communicator of every rank.
    pub const fn world(&self) -> &C {
        &self.world
    }
}
