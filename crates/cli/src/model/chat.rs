//! `headspan chat`.

mod command;
mod console;
mod editor;
mod show;
mod terminal;

use std::path::Path;

use anyhow::{Error, Result, ensure};
use headspan_engine::text::{self, FinishReason, Message, Options, Role};
use headspan_engine::{Engine, Error as EngineError};

use self::command::{Command, HELP, KEYS, KEYS_WITHOUT_EDITOR};
use self::console::Console;
use self::show::Shown;
use super::ModelArgs;
use super::reply::{ReplyArgs, Style};
use crate::{input, output};

#[derive(clap::Args)]
#[command(after_help = format!("{HELP}\n\n{KEYS}\n\nExample:\n  headspan chat --no-think --ranks 2"))]
pub(crate) struct Args {
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    // The console opens first, so that it keeps what is pasted while the model loads.
    let prepare = || Ok((args.reply.opening()?, Console::open()?));
    args.model.run(args.model.source(), None, prepare, |engine, (opening, console)| {
        // Nobody should type a message only to learn that this model cannot chat.
        engine.files().tokenizer()?;
        engine.files().template()?;
        let (options, style) = (args.reply.options(), args.reply.style(engine));
        let (turns, files) = Default::default();
        Chat { engine, console, options, style, opening, turns, files }.run()
    })
}

struct Chat<'a> {
    engine: &'a mut Engine,
    console: Console,
    options: Options,
    style: Style,
    /// The system message, if there is one.
    opening: Vec<Message>,
    /// Each is a message and its reply.
    turns: Vec<[Message; 2]>,
    /// The text that goes before the next message.
    files: String,
}

impl Chat<'_> {
    fn run(mut self) -> Result<()> {
        if self.console.is_attended() {
            output::note("/help lists the commands and keys. /exit or Ctrl-D ends.");
        }
        while let Some(line) = self.console.read()? {
            match Command::parse(&line) {
                Command::Nothing => {}
                Command::Exit => break,
                Command::Help => {
                    let has_editor = matches!(self.console, Console::Editor(_));
                    let keys = if has_editor { KEYS } else { KEYS_WITHOUT_EDITOR };
                    output::note(format_args!("{HELP}\n\n{keys}"));
                }
                Command::Reset => (self.turns, self.files) = Default::default(),
                Command::Undo => self.undo(),
                Command::Think(choice) => self.think(choice),
                Command::File(path) => self.attach(&path).or_else(|error| self.refuse(error))?,
                Command::Unknown(word) if self.console.is_attended() => {
                    output::warn(format_args!("{word} is no command: /help lists them"));
                }
                Command::Unknown(_) | Command::Message => self.say(&line)?,
            }
        }
        Ok(())
    }

    /// A person can try something else, whereas a script must not go on as if nothing had happened.
    fn refuse(&self, error: Error) -> Result<()> {
        if !self.console.is_attended() {
            return Err(error);
        }
        output::warn(format_args!("{error:#}"));
        Ok(())
    }

    fn undo(&mut self) {
        output::note(if !std::mem::take(&mut self.files).is_empty() {
            "[the files are left out]"
        } else if self.turns.pop().is_some() {
            "[the last turn is forgotten]"
        } else {
            "[there is nothing to undo]"
        });
    }

    fn think(&mut self, choice: Option<bool>) {
        let thinks = choice.unwrap_or(self.options.thinking == Some(false));
        self.options.thinking = Some(thinks);
        output::note(if thinks { "[thinking is on]" } else { "[thinking is off]" });
    }

    fn attach(&mut self, path: &Path) -> Result<()> {
        ensure!(!path.as_os_str().is_empty(), "/file takes the path of a text file");
        // Standard input is the chat's own, and a pipe might never end.
        ensure!(path.exists(), "cannot read {}: there is no such file", path.display());
        ensure!(path.is_file(), "cannot read {}: it is not an ordinary file", path.display());
        let text = input::read_text(&Path::new(".").join(path), input::MAX_PROMPT_BYTES)?;
        let fits = self.files.len() + text.len() <= input::MAX_PROMPT_BYTES;
        ensure!(fits, "the files are larger than {} MiB together", input::MAX_PROMPT_BYTES >> 20);
        self.files.extend([text.trim_end(), "\n\n"]);
        let (name, bytes) = (path.display(), text.len());
        output::note(format_args!("[{name}, {bytes} bytes, goes before your next message]"));
        Ok(())
    }

    /// Answers a message. If it does not fit, a person's oldest turns make room, by halves so that
    /// the cache is not lost again at every turn.
    fn say(&mut self, text: &str) -> Result<()> {
        let message = Message::new(Role::User, std::mem::take(&mut self.files) + text);
        let mut kept = self.turns.len();
        let shown = loop {
            match self.answer(kept, &message) {
                Ok(shown) => break shown,
                Err(error) if !is_too_long(&error) => return Err(error),
                Err(_) if kept > 0 && self.console.is_attended() => kept /= 2,
                Err(error) => return self.refuse(error.context("the message is refused")),
            }
        };
        let forgotten = self.turns.drain(..self.turns.len() - kept).len();
        if forgotten > 0 {
            let of = forgotten + kept;
            output::warn(format_args!(
                "the context was full, so the oldest {forgotten} of {of} turns are forgotten"
            ));
        }
        let reply = match shown {
            Shown::Whole(reply) => {
                let used = reply.prompt_tokens.len() + reply.tokens.len();
                if reply.finish_reason == FinishReason::Length
                    && used >= self.engine.limits().context
                    && self.console.is_attended()
                {
                    output::note(
                        "[the context is full: go on to drop the oldest turns, or /reset]",
                    );
                }
                reply.text
            }
            Shown::Stopped { answer } if answer.trim().is_empty() => return Ok(()),
            Shown::Stopped { answer } => answer,
        };
        self.turns.push([message, Message::new(Role::Assistant, reply)]);
        Ok(())
    }

    /// Shows the reply to `message` after the last `kept` turns.
    fn answer(&mut self, kept: usize, message: &Message) -> Result<Shown> {
        let turns = self.turns[self.turns.len() - kept..].as_flattened();
        let messages = [&self.opening, turns, std::slice::from_ref(message)].concat();
        // Some templates open the reasoning themselves.
        let prompt = self.engine.files().template()?.render(&messages, &self.options)?;
        let stop = self.console.catch_interrupt();
        let generation = self.engine.converse(&messages, &self.options)?;
        show::reply(generation, self.style, &prompt, || stop.is_asked())
    }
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
