//! `headspan chat`.

use std::io::{self, IsTerminal, Write};

use anyhow::{Error, Result};
use headspan_engine::text::{self, Message, Role};
use headspan_engine::{Engine, Error as EngineError};

use super::ModelArgs;
use super::reply::{self, ReplyArgs};
use crate::{input, output};

const KEYS: &str = "End a line with \\ to add another. /reset starts afresh; /exit or Ctrl-D ends.";

#[derive(clap::Args)]
#[command(after_help = format!("{KEYS}\n\nExample:\n  headspan chat --no-think --ranks 2"))]
pub(crate) struct Args {
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let work = |engine: &mut Engine, opening| chat(engine, &args.reply, opening);
    args.model.run(args.model.source(), None, || args.reply.opening(), work)
}

fn chat(engine: &mut Engine, args: &ReplyArgs, opening: Vec<Message>) -> Result<()> {
    // Nobody should type a message only to learn that this model cannot chat.
    engine.files().tokenizer()?;
    engine.files().template()?;
    let (options, style) = (args.options(), args.style(engine));
    let interactive = io::stdin().is_terminal();
    if interactive {
        output::note(KEYS);
    }
    let mut lines = input::Lines::new(io::stdin().lock());
    let mut messages = opening.clone();
    while let Some(message) = read_message(&mut lines, interactive)? {
        match message.trim() {
            "" => {}
            "/exit" | "/quit" => break,
            "/reset" => messages.clone_from(&opening),
            _ => {
                messages.push(Message::new(Role::User, message));
                let generation = engine.converse(&messages, &options).map_err(Error::from);
                match generation.and_then(|generation| reply::print(generation, style)) {
                    Err(error) if interactive && is_too_long(&error) => {
                        output::warn(format_args!("{error}: say less, or /reset"));
                        messages.pop();
                    }
                    reply => messages.extend(reply?.map(|r| Message::new(Role::Assistant, r.text))),
                }
            }
        }
    }
    Ok(())
}

/// Whether the conversation outgrew the context or the memory, which leaves the engine usable.
fn is_too_long(error: &Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(
            EngineError::Text(text::Error::TooLong { .. } | text::Error::FarTooLong { .. })
                | EngineError::CacheMemory { .. }
        )
    )
}

fn read_message(
    lines: &mut impl Iterator<Item = Result<String>>,
    interactive: bool,
) -> Result<Option<String>> {
    let mut parts = Vec::new();
    loop {
        if interactive {
            io::stderr().write_all(if parts.is_empty() { b"> " } else { b". " })?;
        }
        let Some(line) = lines.next().transpose()? else { break };
        parts.push(line.strip_suffix('\\').unwrap_or(&line).to_owned());
        if !line.ends_with('\\') {
            break;
        }
    }
    Ok((!parts.is_empty()).then(|| parts.join("\n")))
}
