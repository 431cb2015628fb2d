//! Running other programs, with errors that name them.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub(crate) trait Run {
    /// Shows the command, runs it, and fails if it does.
    fn run(&mut self) -> Result<()>;

    /// The command's standard output. What it writes to standard error shows only if it fails.
    fn read(&mut self) -> Result<String>;

    /// Whether the command exists and succeeds. It prints nothing.
    fn succeeds(&mut self) -> bool {
        self.read().is_ok()
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let line = describe(self);
        eprintln!("$ {line}");
        let status = self.status().with_context(|| format!("cannot start `{line}`"))?;
        ensure!(status.success(), "`{line}` failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let line = describe(self);
        let output =
            self.stdin(Stdio::null()).output().with_context(|| format!("cannot start `{line}`"))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{line}` failed ({})\n{errors}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// The command line, cut short where it lists many tests or files.
fn describe(command: &Command) -> String {
    const MOST_WORDS: usize = 16;
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let mut words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    if words.len() > MOST_WORDS {
        words.truncate(MOST_WORDS);
        words.push("...".into());
    }
    words.join(" ")
}
