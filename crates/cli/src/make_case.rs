//! `headspan make-case`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::value_parser;
use headspan_tools::attend::{Case, Data, Precision, Shape};

use crate::files::{self, case};
use crate::output_file::OutputFile;
use crate::{exit, memory};

const EXAMPLE: &str = "\
Example:
  headspan make-case --queries 1024 --keys 1024 --head-dim 64 --value-dim 64 --output case.bin
  headspan attend case.bin";

// The format holds its sizes as `i32`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// Rows of Q
    #[arg(long, value_name = "M", value_parser = value_parser!(i32).range(0..))]
    queries: i32,
    /// Rows of K and V
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    keys: i32,
    /// The width of Q and K
    #[arg(long, value_name = "DK", value_parser = value_parser!(i32).range(1..))]
    head_dim: i32,
    /// The width of V [default: --head-dim]
    #[arg(long, value_name = "DV", value_parser = value_parser!(i32).range(1..))]
    value_dim: Option<i32>,
    /// The same seed gives the same case
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where to write the case
    #[arg(long, value_name = "FILE.bin")]
    output: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if files::extension(&args.output) != "bin" {
        return Err(exit::usage(format!("--output {} must end in .bin", args.output.display())));
    }
    let sizes = [args.queries, args.keys, args.head_dim, args.value_dim.unwrap_or(args.head_dim)];
    let [queries, keys, key_dim, value_dim] = sizes.map(|size| size as usize);
    let shape = Shape { queries, keys, key_dim, value_dim, ..Shape::default() };
    shape.check().map_err(exit::usage)?;
    memory::ensure_room_for_case(shape, size_of::<f64>())?;

    let mut file = OutputFile::create(&args.output)?;
    let random = Case::random(shape, Precision::F64, args.seed)?;
    let Data::F64([q, k, v]) = random.data() else { bail!("the case is not in f64") };
    case::write(&mut file, sizes, [q, k, v, &random.reference()?])?;
    file.commit()
}
