//! `headspan generate`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use headspan_engine::Engine;
use headspan_engine::text::{Format, Message, Options, Prompt, Role};

use super::ModelArgs;
use super::prompts::{self, Source, Sources};
use super::reply::{self, ReplyArgs, Style};
use crate::{input, output};

const EXAMPLES: &str = "\
Examples:
  headspan generate --no-think \"Why is the sky blue?\"
  headspan generate --ranks 2 --temperature 0 --json \"Name a fruit.\" \"Name a river.\"
  git diff | headspan generate --system \"Review this change.\" --prompt-file -
  headspan generate --no-think --json-schema label.json \"Label this review: Great value.\"";

const UNREAD_INPUT: &str = "standard input is ignored: to make it the prompt, give \
    --prompt-file -, and put the instruction in --system";

const MAX_SCHEMA_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    sources: Sources,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "system_file"])]
    raw: bool,
    /// Make the answer JSON that conforms to the JSON Schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Give each token's log-probability, and those of the N likeliest; implies --json
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=20))]
    logprobs: Option<u8>,
    /// The same for the prompt's tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=20))]
    prompt_logprobs: Option<u8>,
    /// The replies to each prompt
    #[arg(long, value_name = "N", default_value = "1",
        value_parser = clap::value_parser!(u8).range(1..=128))]
    choices: u8,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let prepare = || Ok((args.read_prompts()?, args.options()?));
    args.model.run(args.model.source(), None, prepare, |engine, (prompts, options)| {
        // By now, whatever writes to the pipe has had time to.
        if prompts::has_unread_input() {
            output::warn(UNREAD_INPUT);
        }
        let prompts = args.tokenize(engine, &prompts, &options)?;
        let style = match args.logprobs.or(args.prompt_logprobs) {
            Some(_) => Style::Json,
            None => args.reply.style(engine),
        };
        let generation = engine.generate(&prompts, &options)?;
        reply::print(generation, style, args.choices.into())
    })
}

impl Args {
    fn read_prompts(&self) -> Result<Vec<Prompt>> {
        let opening = self.reply.opening()?;
        let prompt = |text| match self.raw {
            true => Prompt::Raw(text),
            false => Prompt::Chat([&opening[..], &[Message::new(Role::User, text)]].concat()),
        };
        let read = |source: &Source| match source {
            Source::Text(text) => Ok(prompt(text.clone())),
            Source::File(path) => prompts::read(path).map(prompt),
            Source::Tokens(ids) => Ok(Prompt::Tokens(ids.clone())),
        };
        self.sources.0.iter().map(read).collect()
    }

    fn options(&self) -> Result<Options> {
        let mut options = self.reply.options();
        options.choices = Some(self.choices.into());
        options.logprobs = self.logprobs.map(usize::from);
        options.prompt_logprobs = self.prompt_logprobs.map(usize::from);
        if let Some(path) = &self.json_schema {
            let schema = serde_json::from_str(&input::read_text(path, MAX_SCHEMA_BYTES)?);
            let schema = schema.with_context(|| format!("{} is not JSON", input::name(path)))?;
            options.format = Some(Format::JsonSchema(schema));
        }
        Ok(options)
    }

    /// One prompt at a time, so that a refusal can say which of several it is about.
    fn tokenize(
        &self,
        engine: &Engine,
        prompts: &[Prompt],
        options: &Options,
    ) -> Result<Vec<Prompt>> {
        let (count, mut tokenized) = (prompts.len(), Vec::new());
        for ((prompt, source), number) in prompts.iter().zip(&self.sources.0).zip(1..) {
            let tokens = match engine.tokenize(prompt, options) {
                tokens if count == 1 => tokens?,
                tokens => {
                    tokens.with_context(|| format!("prompt {number} of {count}, {source}"))?
                }
            };
            tokenized.push(match prompt {
                Prompt::Chat(_) => Prompt::ChatTokens(tokens),
                _ => Prompt::Tokens(tokens),
            });
        }
        Ok(tokenized)
    }
}
