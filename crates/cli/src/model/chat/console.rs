//! Where messages come from: a line editor, a terminal that only passes lines on, or a script.

use std::io::{self, IsTerminal, StdinLock, Write};

use anyhow::Result;
use headspan_engine::launch::Launcher;

use super::editor::{Editor, Entry};
use super::terminal::Interrupt;
use crate::input::{self, Lines};
use crate::output;

/// What Linux keeps of a line that a terminal edits itself.
const TERMINAL_LINE_BYTES: usize = 4095;

pub(super) enum Console {
    Editor(Box<Editor>),
    /// A terminal that cannot be drawn on, or a launcher, which passes its own on through a pipe.
    Prompted(Lines<StdinLock<'static>>),
    Script(Lines<StdinLock<'static>>),
}

impl Console {
    pub(super) fn open() -> Result<Self> {
        if let Some(editor) = Editor::open()? {
            return Ok(Self::Editor(Box::new(editor)));
        }
        let is_attended = io::stdin().is_terminal() || Launcher::detect().is_some();
        let lines = Lines::new(io::stdin().lock());
        Ok(if is_attended { Self::Prompted(lines) } else { Self::Script(lines) })
    }

    /// Whether a person may be there.
    pub(super) fn is_attended(&self) -> bool {
        !matches!(self, Self::Script(_))
    }

    /// Makes a person's Ctrl-C a request to stop, for as long as the result lives.
    pub(super) fn catch_interrupt(&self) -> Interrupt {
        Interrupt::catch(io::stdin().is_terminal())
    }

    /// The next message, with its continued lines. `None` at the end of the input.
    pub(super) fn read(&mut self) -> Result<Option<String>> {
        let mut message: Option<String> = None;
        loop {
            let line = match self.entry(if message.is_none() { "> " } else { ". " })? {
                Entry::Line(line) => line,
                Entry::End => break,
                Entry::Dropped => {
                    message = None;
                    continue;
                }
            };
            let part = line.strip_suffix('\\').unwrap_or(&line);
            let whole = message.take().map_or(part.into(), |start| start + "\n" + part);
            match input::ensure_within(whole.len() as u64, input::MAX_PROMPT_BYTES) {
                Ok(()) => message = Some(whole),
                Err(error) if !self.is_attended() => return Err(error.context("the message")),
                Err(error) => output::warn(format_args!("the message is refused: {error}")),
            }
            if message.is_some() && !line.ends_with('\\') {
                break;
            }
        }
        if let (Self::Editor(editor), Some(message)) = (self, &message) {
            editor.remember(message);
        }
        Ok(message)
    }

    fn entry(&mut self, prompt: &str) -> Result<Entry> {
        match self {
            Self::Editor(editor) => editor.read(prompt),
            Self::Script(lines) => Ok(lines.next().transpose()?.map_or(Entry::End, Entry::Line)),
            Self::Prompted(lines) => {
                io::stderr().write_all(prompt.as_bytes())?;
                match lines.next() {
                    None => Ok(Entry::End),
                    Some(Ok(line)) => {
                        if line.len() == TERMINAL_LINE_BYTES {
                            output::warn("the terminal may have cut this line: /file takes more");
                        }
                        Ok(Entry::Line(line))
                    }
                    Some(Err(error)) if error.is::<input::NotText>() => Ok(Entry::not_utf8()),
                    Some(Err(error)) => Err(error),
                }
            }
        }
    }
}
