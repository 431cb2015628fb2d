//! From the costs of single ranks to a prediction for all of them.

use super::attention::Shards;
use super::hardware::Hardware;
use super::memory::Memory;
use super::model::{Pass, Steps};
use super::{Cost, Kind, Machine, ModelWork, Placement, Prediction, Product, Workload};
use crate::{Capacity, Partition, Result, Shares, Split, Strategy, Work};

/// A prediction, less what its question already says.
struct Outcome {
    partition: Partition,
    prefill: Cost,
    decode: Cost,
    memory: Memory,
}

impl Workload {
    /// What `split` would take. Without shares, a model gets those that would be measured on this
    /// machine. Attention alone is always predicted for equal shares, on the slowest node.
    pub fn predict(
        &self,
        split: &Split,
        machine: &Machine,
        placement: Placement,
    ) -> Result<Prediction> {
        let ranks = placement.ranks;
        let node_ranks = placement.node_ranks.min(ranks).max(1);
        let placement = Placement { node_ranks, threads: placement.threads.max(1), ..placement };
        let Outcome { partition, prefill, decode, memory } = match &self.kind {
            Kind::Attention(work) => {
                let queries = work.batch.saturating_mul(work.queries);
                let sizes = Work::Attention { kv_heads: work.heads.kv, queries };
                let split = Split { shares: None, slow_link: false, ..split.clone() };
                let partition = Partition::new(&split, ranks, node_ranks, sizes)?;
                let speeds = (0..ranks.div_ceil(node_ranks)).map(|node| machine.node(node).speed);
                let slowest = speeds.fold(f64::INFINITY, f64::min);
                let hardware = Hardware::new(machine, placement, node_ranks, slowest);
                let shards = Shards::new(work, self.algorithm, &partition, &hardware);
                let (prefill, footprint) = (shards.cost(), shards.footprint());
                let memory = Memory::of(|_| footprint, &partition, machine, placement);
                Outcome { partition, prefill, decode: Cost::default(), memory }
            }
            Kind::Model(work, products) => {
                let model = Model { workload: self, work, products, machine, placement };
                let shares = split.shares.clone().map_or_else(|| model.measured_shares(), Ok)?;
                model.predict(&split.clone().with_shares(shares))?
            }
        };
        Ok(Prediction {
            strategy: partition.strategy(),
            grid: partition.shape(),
            slow_link: partition.slow_link(),
            shares: Some(partition.shares().clone()).filter(|shares| !shares.are_equal()),
            exact: matches!(self.kind, Kind::Model(..)) || partition.shape().spans == 1,
            placement,
            prefill,
            decode,
            process_bytes: memory.process_bytes,
            node_bytes: memory.node_bytes,
            fits: memory.fits,
        })
    }
}

/// A model on the ranks of a machine.
#[derive(Clone, Copy)]
struct Model<'a> {
    workload: &'a Workload,
    work: &'a ModelWork,
    products: &'a [Product],
    machine: &'a Machine,
    placement: Placement,
}

impl Model<'_> {
    fn predict(self, split: &Split) -> Result<Outcome> {
        let Placement { ranks, node_ranks, .. } = self.placement;
        let with_link = |slow_link| -> Result<_> {
            let split = split.clone().with_slow_link(slow_link);
            let partition = Partition::new(&split, ranks, node_ranks, Work::Model)?;
            Ok((self.together(&partition, |steps| steps.decode_step()), partition))
        };
        let (fast, slow) = (with_link(false)?, with_link(true)?);
        let (step, partition) = if slow.0.seconds() < fast.0.seconds() { slow } else { fast };
        let footprint = |rank| self.steps(&partition, rank).footprint();
        Ok(Outcome {
            prefill: self.together(&partition, |steps| steps.prefill()),
            decode: step * self.work.request.decode as f64,
            memory: Memory::of(footprint, &partition, self.machine, self.placement),
            partition,
        })
    }

    fn measured_shares(self) -> Result<Shares> {
        let Placement { ranks, node_ranks, .. } = self.placement;
        if self.machine.each_node.is_empty() || ranks == 0 {
            return Ok(Shares::equal(ranks));
        }
        let alone = Partition::new(&Split::new(Strategy::Headwise), 1, 1, Work::Model)?;
        let whole = self.steps(&alone, 0).footprint();
        let capacity = |rank| {
            let node = self.machine.node(rank / node_ranks);
            let bytes = node.memory_gb.map_or(f64::INFINITY, |gb| gb * 1e9 / node_ranks as f64);
            Capacity { speed: node.speed, bytes }
        };
        Shares::by_capacity(&Vec::from_iter((0..ranks).map(capacity)), whole.shared + whole.own)
    }

    fn speed(self, rank: usize) -> f64 {
        self.machine.node(rank / self.placement.node_ranks).speed
    }

    fn steps<'a>(&'a self, partition: &'a Partition, rank: usize) -> Steps<'a> {
        let Self { work, products, machine, placement, .. } = *self;
        let is_data = partition.strategy() == Strategy::Data;
        let busy = if is_data { work.request.batch } else { placement.ranks };
        let hardware = Hardware::new(machine, placement, busy, self.speed(rank));
        Steps::new(work, products, self.workload.algorithm, partition, rank, hardware)
    }

    fn together(self, partition: &Partition, pass: impl Fn(Steps) -> Pass) -> Cost {
        let (is_pipeline, shares) = (partition.stages() > 1, partition.shares().weights());
        // The first of a run of like ranks stands for the others.
        let kind = |rank: usize| (shares[rank], self.speed(rank));
        let counts = |&rank: &usize| is_pipeline || rank == 0 || kind(rank) != kind(rank - 1);
        let ranks = (0..self.placement.ranks).filter(counts);
        Pass::together(ranks.map(|rank| pass(self.steps(partition, rank))), is_pipeline)
    }
}
