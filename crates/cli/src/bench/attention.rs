//! `headspan bench attention`.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use headspan_tools::attend::{Case, Precision, Shape, attend_later};
use serde_json::json;

use crate::attend::AttentionArgs;
use crate::{exit, memory};

const HELP: &str = "\
On one rank the time is the kernel's alone. On more it runs from inputs on rank 0 to the whole
result there. A fixed sample of rows is checked against the serial reference.

Examples:
  headspan bench attention --heads 16 --kv-heads 8 --queries 2048 --causal
  headspan bench attention --dtype bf16 --queries 1 --keys 32768";

/// Untimed runs come first, one for this many timed ones, to fault pages in and raise the clock.
const ITERS_PER_WARM_UP: usize = 10;

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub(crate) struct Args {
    #[command(flatten)]
    shape: ShapeArgs,
    /// Timed runs, of which the median counts
    #[arg(long, value_name = "N", default_value = "10")]
    iters: NonZeroUsize,
    /// Seeds the random inputs
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    attention: AttentionArgs,
}

#[derive(clap::Args)]
pub(crate) struct ShapeArgs {
    /// Sequences
    #[arg(long, value_name = "N", default_value_t = 1)]
    batch: usize,
    /// Query heads
    #[arg(long, value_name = "N", default_value_t = 16)]
    heads: usize,
    /// KV heads [default: --heads]
    #[arg(long, value_name = "N")]
    kv_heads: Option<usize>,
    /// Queries in each sequence
    #[arg(long, value_name = "N", default_value = "1024")]
    queries: NonZeroUsize,
    /// Keys in each sequence [default: --queries]
    #[arg(long, value_name = "N")]
    keys: Option<NonZeroUsize>,
    /// The width of queries and keys
    #[arg(long, value_name = "N", default_value_t = 128)]
    head_dim: usize,
    /// The width of values [default: --head-dim]
    #[arg(long, value_name = "N")]
    value_dim: Option<usize>,
    /// The type of the inputs; int8 is for keys and values, with f32 queries
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Type,
}

#[derive(ValueEnum, Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Type {
    F64,
    F32,
    F16,
    Bf16,
    #[value(alias = "i8", alias = "q8")]
    Int8,
}

impl Type {
    /// The bytes that an element is drawn in. Int8 is rounded from f32.
    fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 | Self::Int8 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

impl ShapeArgs {
    pub(crate) fn shape(&self) -> Shape {
        Shape {
            batch: self.batch,
            heads: self.heads,
            kv_heads: self.kv_heads.unwrap_or(self.heads),
            queries: self.queries.get(),
            keys: self.keys.unwrap_or(self.queries).get(),
            key_dim: self.head_dim,
            value_dim: self.value_dim.unwrap_or(self.head_dim),
        }
    }

    pub(crate) fn precision(&self) -> Precision {
        match self.dtype {
            Type::F64 => Precision::F64,
            Type::F32 => Precision::F32,
            Type::F16 => Precision::F16,
            Type::Bf16 => Precision::Bf16,
            Type::Int8 => Precision::Int8,
        }
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let shape = args.shape.shape();
    shape.check().map_err(exit::usage)?;
    let mut options = args.attention.options()?;
    options.runs = args.iters.get();
    options.warm_up = options.runs.div_ceil(ITERS_PER_WARM_UP);
    let mut made = None;
    let outcome = attend_later(&options, || -> Result<_> {
        memory::ensure_room_for_case(shape, args.shape.dtype.size())?;
        let case = Case::random(shape, args.shape.precision(), args.seed)?;
        Ok(Arc::clone(made.insert(Arc::new(case.with_mask(args.attention.mask())))))
    })?;
    let Some((outcome, case)) = outcome.zip(made) else { return Ok(()) };

    let gflops = case.operations() / outcome.seconds / 1e9;
    let (error, tolerance) = (case.sampled_error(&outcome.values)?, args.attention.tolerance);
    let fields = json!({
        "gflops": gflops,
        "max_error": error,
        "passed": error <= tolerance,
        "batch": shape.batch,
        "heads": shape.heads,
        "kv_heads": shape.kv_heads,
        "queries": shape.queries,
        "keys": shape.keys,
        "head_dim": shape.key_dim,
        "value_dim": shape.value_dim,
        "dtype": args.shape.dtype,
    });
    let summary = format!("{gflops:.1} GFLOP/s, largest error {error:.3e}");
    let reported = args.attention.report(&options, &outcome, fields, &summary);
    ensure!(
        error <= tolerance,
        "verification failed: an error of {error:.3e} is over the tolerance of {tolerance}"
    );
    reported
}
