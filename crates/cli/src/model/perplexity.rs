//! `headspan perplexity`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::ModelArgs;
use crate::{input, output};

const DETAILS: &str = "\
Every token but the first is predicted once. A text longer than --context is cut into windows of that
length, and each starts afresh.

Example:
  headspan perplexity --text-file novel.txt --context 2048 --weights q8";

#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub(crate) struct Args {
    /// The text, or - for standard input
    #[arg(long, value_name = "FILE")]
    text_file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let read = || input::read_text(&args.text_file, input::MAX_PROMPT_BYTES);
    args.model.run(args.model.source(), None, read, |engine, text| {
        let ids = engine.files().tokenizer()?.encode(&text)?;
        let tokens = ids.len();
        let bar = ProgressBar::new(tokens as u64)
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} tokens, {eta} left")?)
            .with_finish(ProgressFinish::AndClear);
        let start = Instant::now();
        let perplexity = engine.perplexity(&ids, |scored| bar.set_position(scored as u64))?;
        let seconds = start.elapsed().as_secs_f64();
        drop(bar);
        match args.json {
            true => output::json(&json!({
                "perplexity": perplexity,
                "tokens": tokens,
                "context": engine.limits().context,
                "seconds": seconds,
            })),
            false => output::line(format_args!("perplexity {perplexity:.4} over {tokens} tokens")),
        }
    })
}
