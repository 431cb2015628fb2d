use headspan_comm::Comm;
use headspan_simd::Isa;
use headspan_tensor::Cpu;

use crate::agree::all_gather_values;
use crate::profile::Profiler;
use crate::{Cores, DeviceKind, Gpu, HostComm, LaunchError, LaunchOptions, agree};

/// What a job is given on each rank.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rank {
    /// This rank's GPU, if the device is CUDA.
    pub gpu: Option<Gpu>,
    /// The communicator of all ranks, for host memory.
    pub comm: HostComm,
    /// This rank's threads.
    pub cpu: Cpu,
    /// This rank's instruction set, which its CPU has.
    pub isa: Isa,
}

impl Rank {
    /// The name of what carries the device's buffers between ranks.
    pub fn transport(&self) -> &'static str {
        self.gpu.as_ref().map_or(self.comm.name(), |gpu| gpu.comm.name())
    }

    /// Checks that the ranks belong together, and shares out the cores.
    pub(crate) fn new(comm: HostComm, options: &LaunchOptions) -> Result<Self, LaunchError> {
        let facts = [
            ("the version of Headspan", env!("CARGO_PKG_VERSION").into()),
            ("--device", options.device.to_string()),
            ("--timeout", options.timeout.as_secs_f64().to_string()),
            ("--profile and --trace", Profiler::mode(options.profiler.as_ref()).into()),
        ];
        agree(&comm, &facts)?;

        let isa = choose_isa(&comm, options.isa)?;
        let all = all_gather_values(&comm, &Cores::of_this_thread())?;
        let cores = &all[comm.rank()];
        if comm.rank() == 0 && comm.name() == "mpi" {
            if let Some(ranks) = options.ranks.filter(|&ranks| ranks != comm.size()) {
                tracing::warn!("--ranks {ranks} is ignored: the launcher started {}", comm.size());
            }
            if options.threads != Some(1) && cores.is_one_of_many() {
                tracing::warn!("rank 0: {}", cores.binding_hint());
            }
        }
        let threads =
            options.threads.unwrap_or_else(|| cores.share(&comm.on_node(comm.rank(), &all)));
        let gpu = (options.device == DeviceKind::Cuda).then(|| Gpu::new(&comm, options));
        Ok(Self { gpu: gpu.transpose()?, comm, cpu: Cpu::new(threads)?, isa })
    }
}

/// The vector sets give bit-identical results, so each rank takes its own. The portable set does
/// not, so it is for all ranks or for none.
fn choose_isa(comm: &HostComm, asked: Option<Isa>) -> Result<Isa, LaunchError> {
    let own = asked.or(Isa::available().pop()).unwrap_or(Isa::Portable);
    if !all_gather_values(comm, &(own == Isa::Portable))?.contains(&true) {
        return Ok(own);
    }
    agree(comm, &[("--isa", asked.map_or("auto".into(), |isa| isa.to_string()))])?;
    Ok(Isa::Portable)
}

/// The name of this host, for people to read: it does not tell nodes apart.
#[cfg(unix)]
pub fn host_name() -> String {
    let mut name = [0_u8; 256];
    // SAFETY: the buffer is longer than the length given, so it also ends in a zero.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    std::ffi::CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// The name of this host, for people to read: it does not tell nodes apart.
#[cfg(not(unix))]
pub fn host_name() -> String {
    std::env::var("COMPUTERNAME").unwrap_or_default()
}

/// The CPU's name where Linux gives one, or else the host's.
pub fn processor_name() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or_else(host_name, |(_, name)| name.trim().into())
}
