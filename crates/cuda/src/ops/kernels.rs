//! The kernels' sources, and the constants that they share with their launches.

use headspan_tensor::{DType, Result};

use crate::{Cuda, Kernel, Launch, Program};

pub(super) const WARP: usize = 32;
/// The block of a kernel that has no reason for another.
pub(super) const THREADS: usize = 256;
/// The elements for each thread of an element-wise kernel.
pub(super) const RUN: usize = 4;
/// The columns that a thread of `product` loads at once: 16 bytes of the narrowest weights.
pub(super) const PACK: usize = 8;
/// The rows for each block of `product`. With more, a matrix of 1024 rows would leave SMs idle.
pub(super) const BLOCK_ROWS: usize = 4;
/// The logits that one block sorts: a pair for each thread of the largest block.
pub(super) const TILE: usize = 2048;

macro_rules! program {
    ($file:literal) => {
        Program::new($file, include_str!(concat!("kernels/", $file)))
            .with_header("common.cuh", include_str!("kernels/common.cuh"))
    };
}

fn rowwise() -> Program {
    program!("rowwise.cu").with_define("RUN", RUN)
}

fn top_k() -> Program {
    program!("top_k.cu").with_define("TILE", TILE)
}

fn weights(dtype: DType) -> Program {
    let name = match dtype {
        DType::Bf16 => "Bf16",
        DType::F16 => "F16",
        _ => "float",
    };
    program!("weights.cu")
        .with_define("WEIGHT", name)
        .with_define("PACK", PACK)
        .with_define("BLOCK_ROWS", BLOCK_ROWS)
}

/// Declares a set of kernels, whose fields are named as their entry points are.
macro_rules! kernels {
    ($(#[$doc:meta] $set:ident { $($entry:ident),* })*) => {$(
        #[$doc]
        #[derive(Debug)]
        pub(super) struct $set {
            $(pub(super) $entry: Kernel,)*
        }

        impl $set {
            fn load(device: &Cuda, program: &Program) -> Result<Self> {
                Ok(Self { $($entry: device.kernel(program, stringify!($entry))?,)* })
            }
        }
    )*};
}

kernels! {
    /// Those of `rowwise.cu`.
    Rowwise { narrow_to_bf16, round_to_bf16, apply_gate, rms_norm, rope }
    /// Those of `top_k.cu`.
    TopK { sort_tiles, place_best }
    /// Those of `weights.cu`, for one type.
    OnWeights { embed, widen_weights, product }
}

impl Rowwise {
    pub(super) fn new(device: &Cuda) -> Result<Self> {
        Self::load(device, &rowwise())
    }
}

impl TopK {
    pub(super) fn new(device: &Cuda) -> Result<Self> {
        Self::load(device, &top_k())
    }
}

impl OnWeights {
    pub(super) fn new(device: &Cuda, dtype: DType) -> Result<Self> {
        Self::load(device, &weights(dtype))
    }
}

/// A one-dimensional grid.
pub(super) const fn blocks(blocks: usize, threads: usize) -> Launch {
    Launch::new([blocks, 1, 1], threads)
}

/// A grid of at least `count` threads.
pub(super) const fn threads(count: usize) -> Launch {
    blocks(count.div_ceil(THREADS), THREADS)
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_without_spills_or_warnings_needs_nvrtc() {
    use crate::Capability;

    let typed = [DType::F32, DType::F16, DType::Bf16].map(weights);
    for program in [rowwise(), top_k()].iter().chain(&typed) {
        for capability in [Capability::TURING, Capability::AMPERE, Capability::HOPPER] {
            let log = program.compile(capability).unwrap().log;
            let frames: Vec<_> = log.lines().filter(|line| line.contains("stack frame")).collect();
            let is_clean =
                |line: &&str| line.contains(" 0 bytes stack frame, 0 bytes spill stores");
            assert!(!frames.is_empty() && frames.iter().all(is_clean), "{log}");
            assert!(!log.contains("warning"), "{log}");
        }
    }
}
