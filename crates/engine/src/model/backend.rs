//! The kernels and communicator of a model on the CPU.

use headspan_attention_cpu::CpuAttention;
use headspan_comm::Comm;
use headspan_ops::CpuOps;
use headspan_parallel::{Grid, Partition, Work};
use headspan_qwen3::{Checkpoint, Model, SharedWeights, weight_bytes};
use headspan_tensor::Cpu;

use super::budget::Room;
use super::options::Automatic;
use super::{EngineOptions, KvCache, Result, Setup};
use crate::launch::{DeviceKind, HostComm, LaunchError, Rank, all_gather_text, node_memory};
use crate::plan;

/// A rank of a model on the CPU, before it has any weights.
pub(super) struct CpuBackend {
    grid: Grid<HostComm>,
    ops: CpuOps,
    attention: CpuAttention,
    pub(super) setup: Setup,
    pub(super) room: Room,
}

pub(super) type CpuModel = Model<Cpu, CpuOps, CpuAttention, HostComm>;
pub(super) type CpuWeights = SharedWeights<Cpu, CpuOps>;

impl CpuBackend {
    /// Makes every automatic choice, as rank 0 would. Fails if a tensor is wrong, or if the ranks
    /// of this node cannot hold their weights. All ranks call this together.
    pub(super) fn new(
        rank: &Rank,
        options: &EngineOptions,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let Rank { comm, cpu, isa, .. } = rank;
        let split = plan::resolve_model(rank, options, checkpoint)?;
        let grid = Grid::new(cpu, comm, &split, Work::Model)?;
        let choice = options.activations.resolve_for(*isa, checkpoint.main_encoding());
        let choices = all_gather_text(comm, &choice.to_string())?;
        let activations = choices[0].parse().map_err(headspan_qwen3::Error::from)?;
        // Keys and values are far inside f16's range, and it has three more bits than bf16.
        let automatic = Automatic { kv_cache: KvCache::F16, activations };
        let setup = Setup::new(rank, options, checkpoint, grid.partition(), automatic)?;
        let ops = CpuOps::new(cpu.clone()).with_isa(*isa).map_err(LaunchError::from)?;
        let ops = ops.with_weights(setup.weights).with_activations(setup.activations);
        let attention = CpuAttention::new(cpu.clone()).with_isa(*isa).map_err(LaunchError::from)?;
        let rounds = setup.kv_cache.allows_bf16_products()
            && setup.activations.rounds(plan::stored_type(checkpoint));
        let attention = attention.with_algorithm(options.algorithm).with_bf16_products(rounds);

        let mut needed = 0_u64;
        for holder in holders(comm, grid.partition()) {
            let bytes = weight_bytes(checkpoint, grid.partition(), holder, &ops)?;
            needed = needed.saturating_add(bytes as u64);
        }
        let (node, available) = (comm.node_of(comm.rank()), node_memory(comm).unwrap_or(u64::MAX));
        let room = Room::after_weights(DeviceKind::Cpu, node, needed, available)
            .map_err(|error| error.advised(checkpoint))?;
        Ok(Self { grid, ops, attention, setup, room })
    }

    pub(super) fn load(self, checkpoint: &Checkpoint, shared: &CpuWeights) -> Result<CpuModel> {
        let options = self.setup.model_options();
        Ok(Model::load(checkpoint, self.grid, self.ops, self.attention, &options, shared)?)
    }
}

/// The ranks of this node that each hold a copy of their weights. Threads share theirs.
fn holders(comm: &HostComm, partition: &Partition) -> impl Iterator<Item = usize> {
    let distinct = partition.shape().heads * partition.stages();
    let ranks = if matches!(comm, HostComm::Shm(_)) { distinct } else { comm.size() };
    (0..ranks).filter(|&rank| comm.node_of(rank) == comm.node_of(comm.rank()))
}
