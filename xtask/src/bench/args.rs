//! The options of `cargo xtask bench`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{ValueEnum, value_parser};

use super::binary::BinaryArgs;
use super::network::{MOST_HOSTS, Rate};
use super::row::Study;

/// With the report, and a last point to stop, this stays within three minutes.
const QUICK_LIMIT: Duration = Duration::from_secs(170);

const EXAMPLES: &str = "\
Examples:
  cargo xtask bench --quick
  cargo xtask bench attention --ranks 2,4,8 --comm shm,mpi
  cargo xtask bench strategies --hosts 2 --rate 1gbit --sizes 4096
  cargo xtask bench strategies --launcher 'srun -c 16' --ranks 2,4 -- --weights q8";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// [default: all four]
    pub(super) study: Option<Study>,
    /// Where to write [default: a new folder in target/bench]
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,
    /// Fewer and smaller points, within three minutes
    #[arg(long)]
    pub(super) quick: bool,
    /// Measure nothing: draw the plots and the report from the results.csv of a sweep
    #[arg(long, value_name = "FILE", conflicts_with_all = ["study", "quick", "headspan"])]
    pub(super) from: Option<PathBuf>,
    #[command(flatten)]
    pub(super) binary: BinaryArgs,
    /// The revision to record for the binary of --headspan
    #[arg(long, requires = "headspan", default_value = "prebuilt")]
    pub(super) revision: String,

    /// Rank counts; one rank is always measured [default: from the cores]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = count(), help_heading = "Points")]
    pub(super) ranks: Vec<usize>,
    /// Thread counts for one rank; the least is also the threads of each of several ranks
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = count(), help_heading = "Points")]
    pub(super) threads: Vec<usize>,
    /// Tokens, or bytes for collectives
    #[arg(long, value_name = "LIST", value_delimiter = ',', requires = "study", help_heading = "Points",
        value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 40))]
    pub(super) sizes: Vec<usize>,
    /// For the study of strategies [default: all, or with --quick neither hybrid nor data]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Points",
        value_parser = ["auto", "headwise", "sequence", "hybrid", "data", "pipeline"])]
    pub(super) strategies: Vec<String>,
    /// For the study of strategies
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Points",
        default_value = "online_softmax,standard", value_parser = ["online_softmax", "standard", "serial"])]
    pub(super) algorithms: Vec<String>,
    /// For the study of strategies: a shape from qwen3-0.6b to qwen3-32b, or a model
    #[arg(long, value_name = "NAME", default_value = "qwen3-0.6b", help_heading = "Points")]
    pub(super) model: String,
    /// Tokens to decode after each prefill [default: 32, or 8 with --quick]
    #[arg(long, value_name = "N", help_heading = "Points")]
    pub(super) decode: Option<usize>,

    /// What to compute on
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda"], help_heading = "Launch")]
    pub(super) device: String,
    /// Transports [default: mpi with --launcher, else shm, and for collectives mpi too]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Launch")]
    pub(super) comm: Vec<Comm>,
    /// What starts the ranks of mpi and nccl, once `-n RANKS` and the program are added
    #[arg(long, value_name = "COMMAND", requires = "ranks", value_parser = words, help_heading = "Launch")]
    pub(super) launcher: Option<Words>,
    /// Run on this many emulated hosts, among which the cores are divided
    #[arg(long, value_name = "N", conflicts_with = "launcher", help_heading = "Launch",
        value_parser = value_parser!(u8).range(2..=MOST_HOSTS))]
    pub(super) hosts: Option<u8>,
    /// The speed of each emulated host's link, in each direction
    #[arg(long, default_value = "1gbit", requires = "hosts", help_heading = "Launch")]
    pub(super) rate: Rate,

    /// Runs of each point
    #[arg(long, value_name = "N", default_value = "3", value_parser = count(), help_heading = "Time")]
    pub(super) repeats: usize,
    /// A run that takes longer has failed
    #[arg(long, value_name = "SECONDS", default_value = "1800", value_parser = count(), help_heading = "Time")]
    timeout: usize,
    /// End the sweep after this long [default: 170 with --quick, else none]
    #[arg(long, value_name = "SECONDS", value_parser = count(), help_heading = "Time")]
    time_limit: Option<usize>,

    /// More options for each `headspan bench` of the study
    #[arg(last = true, requires = "study", value_name = "OPTION")]
    pub(super) extra: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Comm {
    Shm,
    Mpi,
    Nccl,
}

/// A command line, split as a shell would.
#[derive(Clone)]
pub(super) struct Words(pub(super) Vec<String>);

fn words(text: &str) -> Result<Words, &'static str> {
    let words = shlex::split(text).filter(|words| !words.is_empty());
    words.map(Words).ok_or("expected a command, with every quote closed")
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1_000_000)
}

impl Args {
    /// One of two defaults, by `--quick`.
    pub(super) fn quick_or<T>(&self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout as u64)
    }

    pub(super) fn time_limit(&self) -> Duration {
        let given = self.time_limit.map(|seconds| Duration::from_secs(seconds as u64));
        given.unwrap_or(self.quick_or(QUICK_LIMIT, Duration::MAX))
    }
}
