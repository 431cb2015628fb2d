//! `headspan perplexity`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use headspan_engine::Perplexity;
use headspan_engine::text::Encoder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::ModelArgs;
use crate::input::{self, Pieces};
use crate::output;

/// Days of work. The text is never held, so this only ends an endless pipe.
const MAX_TEXT_BYTES: usize = 1 << 30;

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

struct Text {
    pieces: Pieces<Box<dyn Read>>,
    /// Known for a file, and not for a pipe.
    bytes: Option<u64>,
}

impl Text {
    /// Reads a file through once, so that a bad line is found now and not after hours.
    fn open(path: &Path) -> Result<Self> {
        let (source, bytes): (Box<dyn Read>, _) = if path == Path::new("-") {
            (Box::new(io::stdin()), None)
        } else {
            let (mut file, mut bytes) = (File::open(path)?, None);
            if file.metadata()?.is_file() || file.metadata()?.is_dir() {
                input::ensure_within(file.metadata()?.len(), MAX_TEXT_BYTES)?;
                let mut pieces = Pieces::new(&file, MAX_TEXT_BYTES);
                while pieces.next_piece()?.is_some() {}
                bytes = Some(pieces.bytes());
                file.rewind()?;
            }
            (Box::new(file), bytes)
        };
        Ok(Self { pieces: Pieces::new(source, MAX_TEXT_BYTES), bytes })
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let unreadable = || format!("cannot read {}", input::name(&args.text_file));
    let open = || Text::open(&args.text_file).with_context(unreadable);
    args.model.run(args.model.source(), None, open, |engine, mut text| {
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} tokens, {eta} left")?)
            .with_finish(ProgressFinish::AndClear);
        let mut show = |scored: usize| bar.set_position(scored as u64);
        let (start, mut tokens, mut perplexity) = (Instant::now(), 0_usize, Perplexity::default());
        let (mut encoder, mut has_more) = (Encoder::default(), true);
        while has_more {
            let piece = text.pieces.next_piece().with_context(unreadable)?;
            let tokenizer = engine.files().tokenizer()?;
            has_more = piece.is_some();
            let ids = match piece {
                Some(piece) => encoder.push(tokenizer, &piece)?,
                None => std::mem::take(&mut encoder).finish(tokenizer)?,
            };
            tokens += ids.len();
            // The rest of the text is taken to be as dense as its start.
            let read = text.pieces.bytes().max(1);
            bar.set_length(tokens as u64 * text.bytes.unwrap_or(read) / read);
            perplexity.push(engine, &ids, &mut show)?;
        }
        let perplexity = perplexity.finish(engine, &mut show)?;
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
