//! The line editor and its history.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context as _, Result};
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{Behavior, CompletionType, Config, Context};

use super::terminal::Terminal;
use crate::output;

const HISTORY_ENTRIES: usize = 1000;
/// A longer message is a pasted document, which would make the history slow to load.
const LONGEST_REMEMBERED: usize = 64 << 10;
/// The values of `TERM` for which `rustyline` edits nothing.
const PLAIN_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];

pub(super) enum Entry {
    Line(String),
    /// The message so far is given up.
    Dropped,
    End,
}

impl Entry {
    pub(super) fn not_utf8() -> Self {
        output::warn("the line is refused: it is not UTF-8, so check the terminal's encoding");
        Self::Dropped
    }
}

pub(super) struct Editor {
    lines: rustyline::Editor<Paths, FileHistory>,
    history: Option<PathBuf>,
    terminal: Terminal,
}

impl Editor {
    /// `None` unless standard input is a terminal that can be drawn on.
    pub(super) fn open() -> Result<Option<Self>> {
        let name = env::var("TERM").unwrap_or_default().to_lowercase();
        let Some(terminal) = (!PLAIN_TERMINALS.contains(&&*name)).then(Terminal::hold).flatten()
        else {
            return Ok(None);
        };
        // The prompt must stay out of redirected replies.
        let behavior =
            if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder()
            .behavior(behavior)
            .completion_type(CompletionType::List)
            .history_ignore_space(true)
            .max_history_size(HISTORY_ENTRIES)?;
        let mut lines = rustyline::Editor::with_config(config.build())?;
        lines.set_helper(Some(Paths::default()));
        let history = history_file();
        // The first chat has none.
        let _ = history.as_ref().map(|file| lines.load_history(file));
        Ok(Some(Self { lines, history, terminal }))
    }

    pub(super) fn read(&mut self, prompt: &str) -> Result<Entry> {
        let line = self.lines.readline(prompt);
        self.terminal.mark_pastes();
        match line {
            Ok(line) => Ok(Entry::Line(line)),
            Err(ReadlineError::Eof) => Ok(Entry::End),
            Err(ReadlineError::Interrupted) => {
                output::note("[/exit or Ctrl-D ends the chat]");
                Ok(Entry::Dropped)
            }
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                // The rest of a paste would pass for a message of its own.
                self.terminal.discard_input();
                Ok(Entry::not_utf8())
            }
            Err(error) => Err(error).context("cannot read the terminal"),
        }
    }

    pub(super) fn remember(&mut self, message: &str) {
        if message.len() > LONGEST_REMEMBERED || self.lines.add_history_entry(message).is_err() {
            return;
        }
        let Some(file) = self.history.take() else { return };
        let folder = file.parent().map_or(Ok(()), fs::create_dir_all).map_err(ReadlineError::Io);
        match folder.and_then(|()| self.lines.append_history(&file)) {
            Ok(()) => self.history = Some(file),
            Err(error) => output::warn(format_args!("cannot keep {}: {error}", file.display())),
        }
    }
}

fn history_file() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("HEADSPAN_HISTORY") {
        return (!chosen.is_empty()).then(|| chosen.into());
    }
    let state = env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty());
    let state = state.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".local/state")));
    Some(state?.join("headspan/history"))
}

/// Completes the path after `/file`.
#[derive(Default)]
struct Paths(FilenameCompleter);

impl Completer for Paths {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        at: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        if line.starts_with("/file ") {
            return self.0.complete_path(line, at);
        }
        // Elsewhere a tab is text.
        Ok((at, vec![Pair { display: "\t".into(), replacement: "\t".into() }]))
    }
}

impl rustyline::hint::Hinter for Paths {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Paths {}
impl rustyline::validate::Validator for Paths {}
impl rustyline::Helper for Paths {}
