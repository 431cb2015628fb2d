//! The kernels and communicator of a model on GPUs.

use headspan_attention_cpu::Algorithm;
use headspan_attention_cuda::{CudaAttention, Rung};
use headspan_cuda::{Cuda, CudaOps};
use headspan_ops::Activations;
use headspan_parallel::{Grid, Partition, Work};
use headspan_qwen3::{self as qwen3, Checkpoint, Model, SharedWeights, weight_bytes};

use super::budget::Room;
use super::options::Automatic;
use super::{EngineOptions, KvCache, Result, Setup};
use crate::launch::{DeviceKind, Gpu, GpuComm, LaunchError, Rank};
use crate::plan;

/// The tokens of a step, for each span. A product needs thousands to fill a GPU, and the
/// activations of Qwen3-32B then still take under 2 GB.
const STEP_TOKENS: usize = 4096;

/// A rank of a model on a GPU, before it has any weights.
pub(super) struct CudaBackend {
    grid: Grid<GpuComm>,
    ops: CudaOps,
    attention: CudaAttention,
    pub(super) setup: Setup,
    pub(super) room: Room,
}

impl CudaBackend {
    /// Fails if a tensor is wrong, or if the ranks of this GPU cannot hold their weights. All ranks
    /// call this together.
    pub(super) fn new(
        rank: &Rank,
        gpu: &Gpu,
        options: &EngineOptions,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let split = plan::resolve_model(rank, options, checkpoint)?;
        let grid = Grid::new(&gpu.device, &gpu.comm, &split, Work::Model)?;
        let automatic = Automatic { kv_cache: KvCache::Bf16, activations: Activations::Native };
        let setup = Setup::new(rank, options, checkpoint, grid.partition(), automatic)?;
        let ops = CudaOps::new(gpu.device.clone()).map_err(qwen3::Error::from)?;
        let ops = ops.with_activations(setup.activations).with_host(rank.cpu.clone());
        let attention =
            CudaAttention::new(gpu.device.clone()).and_then(|kernels| match options.algorithm {
                Algorithm::Serial => kernels.with_rung(Rung::Plain),
                _ => Ok(kernels),
            });
        let attention = attention.map_err(headspan_parallel::Error::from)?;

        let mut needed = 0_usize;
        for &user in &gpu.users {
            needed = needed.saturating_add(weight_bytes(checkpoint, grid.partition(), user, &ops)?);
        }
        let free = gpu.device.free_memory().map_err(LaunchError::from)?;
        let room = Room::after_weights(DeviceKind::Cuda, gpu.users[0], needed as u64, free as u64)
            .map_err(|error| error.advised(checkpoint))?;
        Ok(Self { grid, ops, attention, setup, room })
    }

    pub(super) const fn step_tokens(partition: &Partition) -> usize {
        STEP_TOKENS * partition.shape().spans
    }

    pub(super) fn load(
        self,
        checkpoint: &Checkpoint,
    ) -> Result<Model<Cuda, CudaOps, CudaAttention, GpuComm>> {
        let mut options = self.setup.model_options();
        options.step_tokens = Some(Self::step_tokens(self.grid.partition()));
        // Each rank has a device of its own, and so shares its weights with no other.
        let unshared = SharedWeights::default();
        Ok(Model::load(checkpoint, self.grid, self.ops, self.attention, &options, &unshared)?)
    }
}
