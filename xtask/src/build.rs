//! `cargo xtask build`.

use std::path::PathBuf;

use anyhow::Result;

use crate::needs::MPI;
use crate::process::Run;
use crate::tools::{Tools, target_folder};

/// Builds the `headspan` command, with MPI where there is one, and returns its path.
pub(crate) fn release(tools: &Tools) -> Result<PathBuf> {
    let binary = target_folder().join("release/headspan");
    let mut build = tools.cargo("build --release --package headspan");
    if (MPI.is_met)(tools) {
        build.args(["--features", "mpi"]).run()?;
        let version = tools.command("mpirun").arg("--version").read().unwrap_or_default();
        let version = version.lines().next().unwrap_or("version unknown");
        eprintln!("Built {} with MPI: {version}", binary.display());
    } else {
        build.run()?;
        eprintln!("Built {} without MPI, which needs {}", binary.display(), MPI.remedy);
    }
    Ok(binary)
}
