//! `headspan tokenize`.

use anyhow::Result;
use serde_json::json;

use super::DownloadBar;
use super::texts::TextArgs;
use crate::output;

const EXAMPLES: &str = "\
Examples:
  headspan tokenize \"Why is the sky blue?\"
  headspan tokenize --json --text-file report.txt

Each text gives one line of ids, as `generate --tokens` takes them. No weights are loaded.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    texts: TextArgs,
    /// Print a JSON object for each text, with its `tokens`, their `count` and their `pieces`
    #[arg(long)]
    json: bool,
    /// A repository of the Hugging Face hub, a folder or a GGUF file
    #[arg(long, value_name = "NAME", default_value = "Qwen/Qwen3-0.6B", value_hint = clap::ValueHint::AnyPath)]
    model: String,
    /// The repository's branch, tag or commit [default: main]
    #[arg(long)]
    revision: Option<String>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let source = super::at_revision(args.model.as_str().into(), args.revision.as_ref())?;
    let texts = args.texts.read()?;
    let mut download = DownloadBar::default();
    let files = source.text_files(&mut |progress| download.show(progress))?;
    drop(download);
    let tokenizer = files.tokenizer()?;
    for text in texts {
        let tokens = tokenizer.encode(&text)?;
        if args.json {
            let piece =
                |&id: &u32| String::from_utf8_lossy(&tokenizer.token_bytes(id)).into_owned();
            let pieces: Vec<_> = tokens.iter().map(piece).collect();
            output::json(&json!({"tokens": tokens, "count": tokens.len(), "pieces": pieces}))?;
        } else {
            output::line(tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(","))?;
        }
    }
    Ok(())
}
