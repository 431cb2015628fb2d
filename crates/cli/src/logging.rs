//! Logs on standard error, filtered by `RUST_LOG`.

use std::env;
use std::io::{self, IsTerminal};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::output;

/// Installs the logger. Without `RUST_LOG` it shows warnings, and the server's requests.
pub(crate) fn start() {
    let warnings =
        Targets::new().with_default(Level::WARN).with_target("headspan_server", Level::INFO);
    let filter = match env::var("RUST_LOG") {
        Ok(targets) if !targets.is_empty() => targets.parse().unwrap_or_else(|error| {
            output::warn(format_args!("RUST_LOG={targets} is ignored: {error}"));
            warnings
        }),
        _ => warnings,
    };
    let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
    let lines =
        fmt::layer().with_writer(io::stderr).with_ansi(colour).with_timer(fmt::time::uptime());
    tracing_subscriber::registry().with(lines.with_filter(filter)).init();
}
