//! The flags and variables of nccl-tests.

use std::env;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, Args, value_parser};
use headspan_comm::Op;
use headspan_tensor::DType;
use headspan_tools::collective_bench::{Collective, Step, Sweep, Timing};

use crate::compute::{self, ComputeArgs};
use crate::{exit, size};

pub(super) const TYPES: [(&str, DType); 10] = [
    ("int8", DType::I8),
    ("uint8", DType::U8),
    ("int32", DType::I32),
    ("uint32", DType::U32),
    ("int64", DType::I64),
    ("uint64", DType::U64),
    ("half", DType::F16),
    ("float", DType::F32),
    ("double", DType::F64),
    ("bfloat16", DType::Bf16),
];

pub(super) const OPS: [(&str, Op); 5] = [
    ("sum", Op::Sum),
    ("prod", Op::Product),
    ("max", Op::Max),
    ("min", Op::Min),
    ("avg", Op::Average),
];

const TIMINGS: [Timing; 4] = [Timing::First, Timing::Mean, Timing::Min, Timing::Max];

/// The flags of nccl-tests that have no counterpart here.
const REFUSED: [(char, &str); 17] = [
    ('N', "run_cycles"),
    ('t', "nthreads"),
    ('z', "blocking"),
    ('p', "parallel_init"),
    ('y', "stream_null"),
    ('G', "cudagraph"),
    ('C', "report_cputime"),
    ('S', "report_timestamps"),
    ('J', "output_file"),
    ('R', "local_register"),
    ('x', "cta_policy"),
    ('D', "device_implementation"),
    ('V', "device_cta_count"),
    ('M', "memory"),
    ('u', "unalign"),
    ('I', "per_iter_timing"),
    ('K', "per_iter_skip"),
];

const EXAMPLES: &str = "\
Examples:
  headspan bench collective all_reduce --ranks 2 -b 8 -e 16M -f 2
  mpirun -np 4 headspan bench collective all_gather -b 1K -e 64M -f 4 -d bfloat16

With NCCL_TESTS_MIN_BW set, the run fails if the average bus bandwidth is below 0.9 times that.
-T 0 sets no deadline. The types f8e4m3 and f8e5m2 and the reduction mulsum of nccl-tests are not taken.";

#[derive(Args, Debug)]
#[command(
    after_help = EXAMPLES,
    args_override_self = true,
    args = REFUSED.map(refused),
    mut_arg("timeout", |timeout| timeout.short('T').value_parser(seconds_or_none)),
)]
pub(crate) struct CollectiveArgs {
    /// The operation to measure
    #[arg(value_name = "NAME", value_parser = collective())]
    collective: Collective,
    /// The first size; K, M and G are powers of 1024
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "32M", value_parser = size::parse)]
    minbytes: usize,
    /// The upper limit of the sizes
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "32M", value_parser = size::parse)]
    maxbytes: usize,
    /// What each step adds to the size
    #[arg(short = 'i', long, value_name = "SIZE", default_value = "1M", value_parser = size::parse)]
    stepbytes: usize,
    /// What each step multiplies the size by instead, if above 1
    #[arg(short = 'f', long, value_name = "N", default_value_t = 1)]
    stepfactor: usize,
    /// Timed iterations
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    iters: u32,
    /// Untimed iterations
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 1)]
    warmup_iters: usize,
    /// Operations in each iteration
    #[arg(short = 'm', long = "agg_iters", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    agg_iters: u32,
    /// Verification passes
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    check: usize,
    /// The reduction
    #[arg(short = 'o', long, default_value = "sum", value_parser = one_or_all(&OPS))]
    op: String,
    /// The element type
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = one_or_all(&TYPES))]
    datatype: String,
    /// The root rank; -1 or all takes each in turn
    #[arg(short = 'r', long, default_value = "0", allow_negative_numbers = true, value_parser = root)]
    root: std::option::Option<usize>,
    /// Whose time to report: 0 rank 0's, 1 the mean, 2 the shortest, 3 the longest
    #[arg(short = 'a', long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(0..4))]
    average: u8,
    /// Devices for each rank, which is always 1
    #[arg(short = 'g', long, value_name = "N", default_value = "1", value_parser = ["1"], hide_possible_values = true)]
    ngpus: String,
    /// Print one JSON object for each size
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) compute: ComputeArgs,
}

impl CollectiveArgs {
    pub(super) fn sweep(&self) -> Result<Sweep> {
        let Self { minbytes, maxbytes, .. } = *self;
        if minbytes > maxbytes {
            return Err(exit::usage(format!(
                "--minbytes {minbytes} is above --maxbytes {maxbytes}"
            )));
        }
        if self.stepfactor <= 1 && self.stepbytes == 0 && minbytes < maxbytes {
            return Err(exit::usage("--stepbytes 0 never reaches --maxbytes"));
        }
        refuse_splitting()?;
        let mut sweep = Sweep::new(self.collective);
        (sweep.min_bytes, sweep.max_bytes) = (minbytes, maxbytes);
        sweep.step = match self.stepfactor {
            0 | 1 => Step::Bytes(self.stepbytes),
            factor => Step::Factor(factor),
        };
        sweep.warmups = self.warmup_iters;
        (sweep.iterations, sweep.batch) = (self.iters as usize, self.agg_iters as usize);
        sweep.checks = self.check;
        sweep.dtypes = chosen(&TYPES, &self.datatype);
        sweep.ops = chosen(&OPS, &self.op);
        sweep.root = self.root;
        sweep.timing = TIMINGS[usize::from(self.average)];
        Ok(sweep)
    }
}

/// What the ranks must agree on, under the names of its flags.
pub(super) fn facts(sweep: &Sweep) -> [(&'static str, String); 12] {
    [
        ("the command", format!("bench collective {}", sweep.collective)),
        ("--minbytes", sweep.min_bytes.to_string()),
        ("--maxbytes", sweep.max_bytes.to_string()),
        ("--stepbytes or --stepfactor", format!("{:?}", sweep.step)),
        ("--warmup_iters", sweep.warmups.to_string()),
        ("--iters", sweep.iterations.to_string()),
        ("--agg_iters", sweep.batch.to_string()),
        ("--check", sweep.checks.to_string()),
        ("--datatype", format!("{:?}", sweep.dtypes)),
        ("--op", format!("{:?}", sweep.ops)),
        ("--root", sweep.root.map_or("all".into(), |root| root.to_string())),
        ("--average", format!("{:?}", sweep.timing)),
    ]
}

/// `NCCL_TESTS_MIN_BW`, in GB/s.
pub(super) fn minimum_bandwidth() -> Result<Option<f64>> {
    let Some(text) = variable("NCCL_TESTS_MIN_BW") else { return Ok(None) };
    let minimum = text.parse().ok().filter(|minimum: &f64| minimum.is_finite());
    minimum
        .map(Some)
        .ok_or_else(|| exit::usage(format!("NCCL_TESTS_MIN_BW={text} is not a number")))
}

/// Ignoring a split would report another experiment's figures. A mask of zero makes one group.
fn refuse_splitting() -> Result<()> {
    let is_zero = |mask: &str| mask.trim_start_matches("0x").bytes().all(|digit| digit == b'0');
    let name = match variable("NCCL_TESTS_SPLIT_MASK") {
        Some(mask) if !is_zero(&mask) => "NCCL_TESTS_SPLIT_MASK",
        None if variable("NCCL_TESTS_SPLIT").is_some() => "NCCL_TESTS_SPLIT",
        _ => return Ok(()),
    };
    Err(exit::usage(format!("{name} is not supported: all ranks run as one group")))
}

fn variable(name: &str) -> Option<String> {
    let text = env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(text).filter(|text| !text.is_empty())
}

pub(super) fn name_of<T: PartialEq>(names: &[(&'static str, T)], value: T) -> &'static str {
    names.iter().find(|(_, each)| *each == value).map_or("unknown", |(name, _)| name)
}

fn chosen<T: Copy>(names: &[(&str, T)], choice: &str) -> Vec<T> {
    names
        .iter()
        .filter(|(name, _)| [*name, "all"].contains(&choice))
        .map(|&(_, value)| value)
        .collect()
}

fn one_or_all<T>(names: &[(&'static str, T)]) -> PossibleValuesParser {
    PossibleValuesParser::new(names.iter().map(|(name, _)| *name).chain(["all"]))
}

fn collective() -> impl TypedValueParser<Value = Collective> {
    PossibleValuesParser::new(Collective::ALL.map(Collective::name)).try_map(|name| {
        Collective::ALL.into_iter().find(|each| each.name() == name).ok_or("no such collective")
    })
}

fn refused((short, long): (char, &'static str)) -> Arg {
    let refuse = move |_: &str| -> Result<String, String> {
        Err(format!("-{short} (--{long}) of nccl-tests is not supported"))
    };
    let flag = Arg::new(long).short(short).long(long).hide(true);
    flag.num_args(0..=1).default_missing_value("").value_parser(refuse)
}

/// In nccl-tests, zero turns the deadline off.
fn seconds_or_none(text: &str) -> Result<Duration, &'static str> {
    if text.parse() == Ok(0.0) { Ok(Duration::MAX) } else { compute::seconds(text) }
}

fn root(text: &str) -> Result<Option<usize>, &'static str> {
    match text {
        "-1" | "all" => Ok(None),
        _ => text.parse().map(Some).map_err(|_| "expected a rank, or -1 or all"),
    }
}
