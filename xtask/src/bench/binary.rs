//! The `headspan` command under test, and what it says about the machine.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::child;
use crate::build;
use crate::tools::Tools;

/// For a command that only asks questions. A batch system may take this long to start it.
pub(super) const PROBE_LIMIT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub(super) struct BinaryArgs {
    /// Use this binary instead of building one
    #[arg(long, value_name = "FILE")]
    pub(super) headspan: Option<PathBuf>,
}

impl BinaryArgs {
    pub(super) fn find_or_build(&self, tools: &Tools) -> Result<PathBuf> {
        let Some(given) = &self.headspan else { return build::release(tools) };
        ensure!(given.is_file(), "--headspan: {} is not a file", given.display());
        Ok(std::path::absolute(given)?)
    }
}

/// What `headspan doctor` prints.
#[derive(Deserialize, Clone)]
pub(super) struct Diagnosis {
    pub(super) mpi: Option<String>,
    pub(super) ranks: Vec<Rank>,
}

#[derive(Deserialize, Clone)]
pub(super) struct Rank {
    pub(super) host: String,
    /// The lowest rank on the same node.
    pub(super) node: usize,
    pub(super) cores: Cores,
    pub(super) isa: String,
}

#[derive(Deserialize, Clone)]
pub(super) struct Cores {
    pub(super) allowed: Vec<usize>,
    pub(super) quota: Option<f64>,
}

impl Diagnosis {
    /// Runs `doctor`, a command that lacks only `--json`.
    pub(super) fn from(doctor: &mut Command) -> Result<Self> {
        let mut objects = child::objects(doctor.arg("--json"), PROBE_LIMIT)
            .context("`headspan doctor` failed")?;
        let diagnosis: Self = serde_json::from_value(objects.remove(0))
            .context("cannot read what `headspan doctor` printed")?;
        ensure!(!diagnosis.ranks.is_empty(), "`headspan doctor` lists no rank");
        Ok(diagnosis)
    }
}
