//! `headspan generate`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use headspan_engine::text::{Message, Prompt, Role};

use super::reply::{self, ReplyArgs};
use super::{ModelArgs, TokenIds};
use crate::input;

const EXAMPLES: &str = "\
Examples:
  headspan generate --no-think \"Why is the sky blue?\"
  headspan generate --ranks 2 --temperature 0 --json \"Name a fruit.\" \"Name a river.\"
  git diff | headspan generate --system \"Review this change.\" --prompt-file -";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("input").required(true).multiple(true))]
pub(crate) struct Args {
    /// What to reply to; several run as one batch
    #[arg(value_name = "PROMPT", group = "input")]
    prompts: Vec<String>,
    /// A file that holds one prompt, or - for standard input; may be repeated
    #[arg(long, value_name = "FILE", group = "input")]
    prompt_file: Vec<PathBuf>,
    /// Token ids to continue, such as 1,2,3, which need no tokenizer; may be repeated
    #[arg(long, value_name = "IDS", group = "input",
        conflicts_with_all = ["prompts", "prompt_file", "system"])]
    tokens: Vec<TokenIds>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    args.model.run(
        args.model.source(),
        None,
        || args.read_prompts(),
        |engine, prompts| {
            let style = args.reply.style(engine);
            reply::print(engine.generate(&prompts, &args.reply.options())?, style).map(drop)
        },
    )
}

impl Args {
    fn read_prompts(&self) -> Result<Vec<Prompt>> {
        let mut texts = self.prompts.clone();
        for path in &self.prompt_file {
            let text = input::read_text(path, input::MAX_PROMPT_BYTES)?;
            ensure!(!text.trim().is_empty(), "the prompt in {} is empty", input::name(path));
            // Editors differ on these, and each would be a token.
            texts.push(text.trim_matches('\n').into());
        }
        let prompt = |text| match self.raw {
            true => Prompt::Raw(text),
            false => {
                Prompt::Chat([self.reply.opening(), vec![Message::new(Role::User, text)]].concat())
            }
        };
        let ids = self.tokens.iter().map(|ids| Prompt::Tokens(ids.0.clone()));
        Ok(texts.into_iter().map(prompt).chain(ids).collect())
    }
}
