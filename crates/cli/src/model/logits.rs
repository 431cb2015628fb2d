//! `headspan logits`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::{ModelArgs, TokenIds};
use crate::files::npy;
use crate::output;
use crate::output_file::OutputFile;

const EXAMPLE: &str = "\
Example:
  headspan logits --tokens 1,2,3 --kv-cache f32 --activations f32 --output logits.npy";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// Token ids, such as 1,2,3
    #[arg(long, value_name = "IDS")]
    tokens: TokenIds,
    /// Where to write the f32 array [tokens, vocabulary], in NumPy's format
    #[arg(long, value_name = "FILE.npy")]
    output: PathBuf,
    /// Feed N tokens at a time; 1 takes the decode path [default: all at once]
    #[arg(long, value_name = "N")]
    chunk: Option<NonZeroUsize>,
    /// Print one JSON object, with the array's shape and the time
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let create = || OutputFile::create(&args.output);
    args.model.run(args.model.source(), None, create, |engine, mut file| {
        let tokens = &args.tokens.0;
        let shape = [tokens.len(), engine.limits().vocabulary];
        npy::write_header::<f32>(&mut file, &shape)?;
        let start = Instant::now();
        engine.logits(tokens, args.chunk, |rows| -> Result<()> {
            Ok(file.write_all(bytemuck::cast_slice(rows))?)
        })?;
        let seconds = start.elapsed().as_secs_f64();
        file.commit()?;
        if args.json {
            output::json(&json!({"shape": shape, "seconds": seconds}))?;
        }
        Ok(())
    })
}
