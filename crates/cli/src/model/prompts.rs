//! The prompts of `generate`, in the order of the command line.

use std::fmt;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::TokenIds;
use crate::input;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("input").required(true).multiple(true))]
struct Unordered {
    /// What to reply to; several run as one batch
    #[arg(value_name = "PROMPT", group = "input")]
    prompts: Vec<String>,
    /// A file that holds one prompt, or - for standard input; may be repeated
    #[arg(long, value_name = "FILE", group = "input")]
    prompt_file: Vec<PathBuf>,
    /// Token ids to continue, such as 1,2,3, which need no tokenizer; may be repeated
    #[arg(long, value_name = "IDS", group = "input",
        conflicts_with_all = ["prompts", "prompt_file", "system", "system_file"])]
    tokens: Vec<TokenIds>,
}

/// Where each prompt comes from.
pub(super) struct Sources(pub(super) Vec<Source>);

pub(super) enum Source {
    Text(String),
    File(PathBuf),
    Tokens(Vec<u32>),
}

impl FromArgMatches for Sources {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Unordered { prompts, prompt_file, tokens } = Unordered::from_arg_matches(matches)?;
        let places = |id| matches.indices_of(id).into_iter().flatten();
        let mut sources: Vec<_> = (places("prompts").zip(prompts.into_iter().map(Source::Text)))
            .chain(places("prompt_file").zip(prompt_file.into_iter().map(Source::File)))
            .chain(places("tokens").zip(tokens.into_iter().map(|ids| Source::Tokens(ids.0))))
            .collect();
        sources.sort_by_key(|&(place, _)| place);
        Ok(Self(sources.into_iter().map(|(_, source)| source).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|sources| *self = sources)
    }
}

impl Args for Sources {
    fn augment_args(command: Command) -> Command {
        Unordered::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Unordered::augment_args_for_update(command)
    }
}

impl fmt::Display for Source {
    /// Enough to find it among hundreds.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(f, "which starts {:?}", format!("{text:.30}")),
            Self::File(path) => write!(f, "in {}", input::name(path)),
            Self::Tokens(_) => f.write_str("of --tokens"),
        }
    }
}

/// The whole text of a prompt's or a system message's file.
pub(super) fn read(path: &Path) -> Result<String> {
    let text = input::read_text(path, input::MAX_PROMPT_BYTES)?;
    ensure!(!text.trim().is_empty(), "the prompt in {} is empty", input::name(path));
    // Editors differ on these, and each would be a token.
    Ok(text.trim_matches('\n').into())
}

/// Whether a pipe or a file on standard input holds bytes that nothing has read.
pub(super) fn has_unread_input() -> bool {
    !io::stdin().is_terminal() && rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|n| n > 0)
}
