//! `cargo xtask compare`: builds the command and hands it to a script in `benches/`.

use std::ffi::OsString;

use anyhow::{Result, ensure};

use crate::build;
use crate::process::Run;
use crate::tools::Tools;

#[derive(clap::Args)]
pub(crate) struct Args {
    work: Work,
    /// Options of the script; `-- --help` lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    options: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Work {
    /// The attention kernels beside PyTorch's
    Attention,
    /// Qwen3-0.6B's shape beside llama.cpp
    Model,
}

pub(crate) fn run(tools: &Tools, args: &Args) -> Result<()> {
    let python = tools.program("peers", "python");
    ensure!(python.is_file(), "the peers are not installed: run `cargo xtask setup --peers`");
    let script = match args.work {
        Work::Attention => "benches/compare_attention.py",
        Work::Model => "benches/compare_model.py",
    };
    let binary = build::release(tools)?;
    let mut command = tools.command(python);
    command.env("HEADSPAN_TOOLS", tools.folder());
    command.arg(script).arg("--headspan").arg(binary).args(&args.options).run()
}
