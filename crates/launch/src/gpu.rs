//! A rank's GPU, and the way from it to the others'.

use headspan_comm::{Comm, Counts, Op, Result, Staged, Transfer};
use headspan_comm_nccl::{NcclComm, StartError, open_gpu};
use headspan_cuda::Cuda;
use headspan_tensor::Element;

use crate::forward::forward;
use crate::{CommKind, HostComm, LaunchError, LaunchOptions, agree, all_gather_values};

/// What a rank has on [`DeviceKind::Cuda`](crate::DeviceKind::Cuda).
#[derive(Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// The communicator of all ranks, for GPU memory.
    pub comm: GpuComm,
    /// This rank's stream on its GPU.
    pub device: Cuda,
    /// The ranks that have this GPU, this one included.
    pub users: Vec<usize>,
}

impl Gpu {
    /// All ranks of `host` call this together.
    pub(crate) fn new(host: &HostComm, options: &LaunchOptions) -> Result<Self, LaunchError> {
        agree(host, &[("--comm", options.comm.to_string())])?;
        let device = open_gpu(host)?;
        let uuids = all_gather_values(host, &device.card().uuid)?;
        let users = (0..host.size()).filter(|&rank| uuids[rank] == uuids[host.rank()]).collect();

        let is_auto = options.comm == CommKind::Auto;
        if options.comm == CommKind::Nccl || (is_auto && host.size() > 1) {
            match NcclComm::new(device.clone(), host, options.timeout) {
                Ok(comm) => return Ok(Self { comm: GpuComm::Nccl(comm), device, users }),
                // Every rank has the same one of these, and NCCL has not started.
                Err(why @ (StartError::NoLibrary { .. } | StartError::SharedGpu { .. }))
                    if is_auto =>
                {
                    if host.rank() == 0 {
                        tracing::warn!(
                            "the GPUs communicate through the host, which is slower: {why}"
                        );
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        let comm = GpuComm::Staged(Staged::new(device.clone(), host.split(0, 0)?));
        Ok(Self { comm, device, users })
    }

    /// The GPU's free memory, divided among its ranks, in bytes.
    #[doc(hidden)]
    pub fn memory_share(&self) -> Result<usize, LaunchError> {
        Ok(self.device.free_memory()? / self.users.len())
    }

    /// The bytes of the GPU's memory that are taken, by any process; zero if it cannot tell.
    #[doc(hidden)]
    pub fn memory_in_use(&self) -> u64 {
        self.device.used_memory().unwrap_or(0) as u64
    }
}

/// Any communicator of GPU memory, so that the code above it is compiled once.
#[derive(Debug)]
#[non_exhaustive]
pub enum GpuComm {
    /// NCCL.
    Nccl(NcclComm<HostComm>),
    /// A host communicator, with copies to and from the GPU.
    Staged(Staged<Cuda, HostComm>),
}

impl GpuComm {
    /// The transport's name: `nccl`, or that of the host communicator.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Nccl(_) => "nccl",
            Self::Staged(comm) => comm.host().name(),
        }
    }
}

macro_rules! inside {
    ($outer:expr, $comm:ident => $call:expr) => {
        match $outer {
            Self::Nccl($comm) => $call,
            Self::Staged($comm) => $call,
        }
    };
}

impl Comm<Cuda> for GpuComm {
    forward!(Cuda, inside);

    fn split(&self, colour: usize, key: usize) -> Result<Self> {
        match self {
            Self::Nccl(comm) => comm.split(colour, key).map(Self::Nccl),
            Self::Staged(comm) => comm.split(colour, key).map(Self::Staged),
        }
    }
}
