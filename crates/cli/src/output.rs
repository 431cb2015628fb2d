//! Printing. Unlike `println!`, none of this panics when a pipe is closed.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Context, Result};
use headspan_comm::progress;
use serde::Serialize;

/// Standard output has no reader any more. Any other broken pipe is a failure.
#[derive(Debug)]
pub(crate) struct ClosedPipe;

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ClosedPipe {}

/// Writes to standard output at once.
pub(crate) fn text(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    // A rank that prints may have to wait for a pager.
    match progress::excused(|| write!(stdout, "{text}").and_then(|()| stdout.flush())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        written => written.context("cannot write the output"),
    }
}

/// Writes one line to standard output.
pub(crate) fn line(line: impl Display) -> Result<()> {
    text(format_args!("{line}\n"))
}

/// Writes one JSON object as a line of standard output.
pub(crate) fn json(object: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(object)?)
}

/// Writes one line to standard error, in one piece so that the lines of ranks do not mix.
pub(crate) fn note(line: impl Display) {
    // There is nowhere to report that standard error has failed.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Writes a warning to standard error.
pub(crate) fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}
