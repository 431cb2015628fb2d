//! The kernels and communicator of a model on GPUs.

use headspan_attention_cpu::Algorithm;
use headspan_attention_cuda::{CudaAttention, Rung};
use headspan_cuda::{Cuda, CudaOps};
use headspan_ops::{Activations, WeightFormat};
use headspan_parallel::{Grid, Work};
use headspan_qwen3::{self as qwen3, Checkpoint, Model, SharedWeights, weight_bytes};

use super::{EngineError, EngineOptions, KvCache, Result, Setup};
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
}

/// Refuses what only the CPU has.
pub(super) fn check_options(options: &EngineOptions) -> Result<()> {
    let (what, instead) = match options {
        _ if options.launch.device != DeviceKind::Cuda => return Ok(()),
        EngineOptions { weights: WeightFormat::Q8, .. } => ("--weights q8", "native"),
        EngineOptions { kv_cache: KvCache::Q8, .. } => ("--kv-cache q8", "bf16, f16 or f32"),
        EngineOptions { algorithm: Algorithm::Standard, .. } => {
            ("--attention-algo standard", "online_softmax or serial")
        }
        _ => return Ok(()),
    };
    Err(EngineError::Options(format!("{what} is only for the CPU: on CUDA, use {instead}")))
}

impl CudaBackend {
    /// Fails if a tensor is wrong, or if the ranks of this GPU cannot hold their weights. All ranks
    /// call this together.
    pub(super) fn new(
        (rank, gpu): (&Rank, &Gpu),
        options: &EngineOptions,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let split = plan::resolve_model(rank, options, checkpoint)?;
        let grid = Grid::new(&gpu.device, &gpu.comm, &split, Work::Model)?;
        let automatic = (KvCache::Bf16, Activations::Native);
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
        match gpu.device.free_memory().map_err(LaunchError::from)? {
            free if needed > free => Err(EngineError::GpuMemory { needed, free }),
            _ => Ok(Self { grid, ops, attention, setup }),
        }
    }

    pub(super) fn load(
        self,
        checkpoint: &Checkpoint,
    ) -> Result<Model<Cuda, CudaOps, CudaAttention, GpuComm>> {
        let mut options = self.setup.model_options();
        options.step_tokens = Some(STEP_TOKENS * self.grid.partition().shape().spans);
        // Each rank has a device of its own, and so shares its weights with no other.
        let unshared = SharedWeights::default();
        Ok(Model::load(checkpoint, self.grid, self.ops, self.attention, &options, &unshared)?)
    }
}
