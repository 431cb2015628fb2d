use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use headspan_parallel::cost::Machine;
use headspan_simd::{Isa, Target};

use crate::profile::Profiler;
use crate::{LaunchError, Launcher};

/// What the ranks compute on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's cores.
    #[default]
    Cpu,
    /// One NVIDIA GPU for each rank.
    Cuda,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        })
    }
}

/// How the ranks communicate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CommKind {
    /// NCCL between GPUs that can use it. Otherwise MPI among the processes of a launcher, and
    /// shared memory among threads.
    #[default]
    Auto,
    /// Shared memory between threads of this process, which runs alone whatever started it. GPUs'
    /// buffers pass through the host.
    Shm,
    /// MPI between processes. GPUs' buffers pass through the host.
    Mpi,
    /// NCCL between GPUs.
    Nccl,
}

impl fmt::Display for CommKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Mpi => "mpi",
            Self::Nccl => "nccl",
        })
    }
}

/// Where and how ranks run. The default is one rank on all usable cores, or whatever `mpirun` or
/// `srun` started.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LaunchOptions {
    /// What the ranks compute on.
    pub device: DeviceKind,
    /// The number of ranks in this process; one by default. A launcher that has started several
    /// processes decides instead.
    pub ranks: Option<usize>,
    /// Threads for each rank; by default the usable cores, divided among the ranks on the node.
    pub threads: Option<usize>,
    /// How the ranks communicate.
    pub comm: CommKind,
    /// The instruction set; by default the best that each rank has.
    pub isa: Option<Isa>,
    /// The longest wait for another rank while none makes [progress](crate::progress).
    pub timeout: Duration,
    /// Is told why, just before a missed deadline ends an MPI job: MPI cannot abandon a call and
    /// return an error. The default logs through `tracing`.
    pub on_abort: fn(&headspan_comm::Error),
    /// What rank 0 chooses an automatic strategy by; built-in figures by default.
    pub machine: Option<Arc<Machine>>,
    /// Records where the ranks' time goes.
    pub profiler: Option<Profiler>,
}

impl Default for LaunchOptions {
    fn default() -> Self {
        Self {
            device: DeviceKind::default(),
            ranks: None,
            threads: None,
            comm: CommKind::default(),
            isa: None,
            timeout: Self::DEFAULT_TIMEOUT,
            on_abort: |error| tracing::error!("{error}"),
            machine: None,
            profiler: None,
        }
    }
}

/// The host transport that options and launcher come to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transport {
    Solo,
    Shm {
        ranks: usize,
    },
    #[cfg(feature = "mpi")]
    Mpi,
}

impl LaunchOptions {
    /// Long enough for a large job to start, and for a busy file server to answer.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

    /// The most ranks in one process, and the most threads in one rank.
    pub const MOST_THREADS: usize = 1024;

    /// The launcher whose job this process joins. With [`CommKind::Shm`] there is none, since a
    /// shell inside `srun --pty` has all the variables of a job.
    pub fn launcher(&self) -> Option<Launcher> {
        Launcher::detect().filter(|_| self.comm != CommKind::Shm)
    }

    /// Whether rank 0 will be in this process, which is then the one to read input and print.
    pub fn holds_root(&self) -> bool {
        self.launcher().is_none_or(|launcher| launcher.rank == 0)
    }

    /// Fails if no machine could follow these options.
    pub fn check(&self) -> Result<(), LaunchError> {
        let most = Self::MOST_THREADS;
        for (option, count) in [("--ranks", self.ranks), ("--threads", self.threads)] {
            if let Some(actual) = count.filter(|count| !(1..=most).contains(count)) {
                return Err(LaunchError::Range { option, actual, most });
            }
        }
        if self.timeout.is_zero() {
            return Err(LaunchError::ZeroTimeout);
        }
        if self.comm == CommKind::Nccl && self.device != DeviceKind::Cuda {
            return Err(LaunchError::NcclOnCpu);
        }
        let launched = self.launcher().is_some_and(|launcher| launcher.has_peers());
        if self.comm == CommKind::Mpi && self.ranks > Some(1) && !launched {
            return Err(LaunchError::MpiOnThreads);
        }
        Ok(())
    }

    pub(crate) fn transport(&self, launcher: Option<Launcher>) -> Result<Transport, LaunchError> {
        self.isa.map(Target::new).transpose()?;
        if self.device == DeviceKind::Cuda && !launcher.is_some_and(|launcher| launcher.has_peers())
        {
            // Fail before any download. The processes of a job fail together instead, once they meet.
            headspan_cuda::Cuda::count()?;
        }
        let ranks = self.ranks.unwrap_or(1);
        match (self.comm, launcher.filter(Launcher::has_peers)) {
            #[cfg(not(feature = "mpi"))]
            (_, Some(launcher)) => {
                let remedy = "this build has no MPI; make one with `--features mpi`, or give \
                              `--comm shm` to run this process alone";
                Err(LaunchError::LauncherMismatch { launcher, size: 1, remedy })
            }
            #[cfg(not(feature = "mpi"))]
            (CommKind::Mpi, None) => Err(LaunchError::NoMpi),
            #[cfg(feature = "mpi")]
            (CommKind::Mpi, _) | (_, Some(_)) => Ok(Transport::Mpi),
            (CommKind::Auto, None) if ranks == 1 => Ok(Transport::Solo),
            (_, None) => Ok(Transport::Shm { ranks }),
        }
    }
}
