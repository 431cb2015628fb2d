//! The options of every command that computes: where its ranks run, and how they talk.

use std::time::Duration;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use headspan_engine::launch::{CommError, CommKind, DeviceKind, LaunchOptions};

use crate::{exit, output, signals};

#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Ranks")]
pub(crate) struct ComputeArgs {
    /// What to compute on
    #[arg(long, value_enum, default_value = "cpu")]
    device: Device,
    /// Ranks to start in this process; under mpirun or srun the launcher decides [default: 1]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// Threads per rank [default: the usable cores, divided among the ranks on the node]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// How ranks communicate; auto is NCCL between GPUs, else MPI under a launcher, else shared memory;
    /// shm ignores a launcher
    #[arg(long, value_enum, default_value = "auto")]
    comm: Comm,
    /// The instruction set; auto is each rank's best
    #[arg(long, default_value = "auto", value_parser = isa_parser())]
    isa: std::option::Option<headspan_simd::Isa>,
    /// The longest wait for another rank that makes no progress [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

#[derive(ValueEnum, Debug, Clone, Copy)]
enum Device {
    Cpu,
    Cuda,
}

#[derive(ValueEnum, Debug, Clone, Copy)]
enum Comm {
    Auto,
    Shm,
    Mpi,
    Nccl,
}

impl ComputeArgs {
    /// Whether this process is the one to print, for a command that starts no ranks.
    pub(crate) fn holds_root(&self) -> bool {
        matches!(self.comm, Comm::Shm) || LaunchOptions::default().holds_root()
    }

    /// The options to start ranks with, or an error of usage.
    pub(crate) fn options(&self) -> Result<LaunchOptions> {
        let mut options = LaunchOptions::default();
        options.device = match self.device {
            Device::Cpu => DeviceKind::Cpu,
            Device::Cuda => DeviceKind::Cuda,
        };
        options.comm = match self.comm {
            Comm::Auto => CommKind::Auto,
            Comm::Shm => CommKind::Shm,
            Comm::Mpi => CommKind::Mpi,
            Comm::Nccl => CommKind::Nccl,
        };
        (options.ranks, options.threads, options.isa) = (self.ranks, self.threads, self.isa);
        options.timeout = self.timeout.unwrap_or(options.timeout);
        options.on_abort = |error| {
            signals::remove_drafts();
            let hint = match error {
                CommError::Timeout { operation: "starting MPI", .. } => {
                    "if it is only slow, raise --timeout; to run this process alone, give --comm shm"
                }
                // The first message between nodes.
                CommError::Timeout { operation: "making a communicator", .. } => {
                    "check that the nodes reach each other, past firewalls and on the interface \
                     that MPI chose; if it is only slow, raise --timeout"
                }
                _ => "if it is only slow, raise --timeout",
            };
            output::note(format_args!("error: {error}; {hint}"));
        };
        options.check().map_err(exit::usage)?;
        Ok(options)
    }
}

fn isa_parser() -> impl TypedValueParser<Value = Option<headspan_simd::Isa>> {
    PossibleValuesParser::new(["auto", "portable", "avx2", "avx512", "neon"])
        .map(|name| name.parse().ok())
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.filter(|seconds| !seconds.is_zero()).ok_or("expected a number of seconds above zero")
}
