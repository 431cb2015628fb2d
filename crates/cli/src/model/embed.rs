//! `headspan embed`.

use std::num::NonZeroUsize;

use anyhow::Result;
use headspan_engine::text::Prompt;
use serde::Serialize;

use super::ModelArgs;
use super::texts::TextArgs;
use crate::output;

const EXAMPLES: &str = "\
Examples:
  headspan embed --json \"The sky is blue.\" \"Grass is green.\"
  headspan embed --dimensions 256 --text-file report.txt

Each text gives one line: the last token's final state, scaled to length 1.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("model", |model| model.default_value("Qwen/Qwen3-Embedding-0.6B")))]
pub(crate) struct Args {
    #[command(flatten)]
    texts: TextArgs,
    /// Keep only this many of the first dimensions
    #[arg(long, value_name = "N")]
    dimensions: Option<NonZeroUsize>,
    /// Print a JSON object for each text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Serialize)]
struct Record<'a> {
    index: usize,
    embedding: &'a [f32],
    prompt_tokens: usize,
}

pub(crate) fn run(args: Args) -> Result<()> {
    args.model.run(
        args.model.source(),
        None,
        || args.texts.read(),
        |engine, texts| {
            let inputs: Vec<_> = texts.into_iter().map(Prompt::Raw).collect();
            let embeddings = engine.embed(&inputs, args.dimensions.map(NonZeroUsize::get))?;
            embeddings.iter().enumerate().try_for_each(|(index, made)| match args.json {
                true => output::json(&Record {
                    index,
                    embedding: &made.vector,
                    prompt_tokens: made.tokens,
                }),
                false => output::line(
                    made.vector.iter().map(f32::to_string).collect::<Vec<_>>().join(" "),
                ),
            })
        },
    )
}
