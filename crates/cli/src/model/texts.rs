//! The texts that `embed` and `tokenize` take.

use std::path::PathBuf;

use anyhow::Result;

use crate::input;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct TextArgs {
    /// The texts, taken as they are, with no chat template
    #[arg(value_name = "TEXT")]
    texts: Vec<String>,
    /// A file that holds one text, or - for standard input; may be repeated
    #[arg(long, value_name = "FILE")]
    text_file: Vec<PathBuf>,
}

impl TextArgs {
    pub(super) fn read(&self) -> Result<Vec<String>> {
        let files = self.text_file.iter().map(|path| {
            // Editors differ on these, and each would be a token.
            Ok(input::read_text(path, input::MAX_PROMPT_BYTES)?.trim_matches('\n').to_owned())
        });
        self.texts.iter().cloned().map(Ok).chain(files).collect()
    }
}
