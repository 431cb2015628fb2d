//! `cargo xtask`: sets up, tests, builds and benchmarks the workspace.

#![forbid(unsafe_code)]

mod bench;
mod build;
mod compare;
mod dist;
mod needs;
mod neon;
mod process;
mod release_check;
mod setup;
mod steps;
mod test;
mod tools;
mod wheel;

use std::process::ExitCode;

use clap::Parser;

use crate::tools::Tools;

/// Sets up, tests, builds and benchmarks the workspace
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the optional parts that some tests need
    Setup(setup::Args),
    /// Run every lint and every test that this machine can, and list what was skipped
    Test(test::Args),
    /// Build the release binary, with MPI where there is one
    Build,
    /// Use the last commit as a stranger would: depend on it, package it and install it
    ReleaseCheck(release_check::Args),
    /// Gather the command and the GPU tests into a folder for a host with no Rust
    Dist(dist::Args),
    /// Time Headspan beside PyTorch or llama.cpp
    Compare(compare::Args),
    /// Measure how Headspan scales, and write CSV rows, plots and a report
    Bench(Box<bench::Args>),
    /// Run one headspan command under MPI on several emulated hosts
    Hosts(bench::hosts::Args),
}

fn main() -> ExitCode {
    let task = Task::parse();
    let done = Tools::locate().and_then(|tools| match task {
        Task::Setup(args) => setup::run(&tools, &args),
        Task::Test(args) => test::run(&tools, &args),
        Task::Build => build::release(&tools).map(drop),
        Task::ReleaseCheck(args) => release_check::run(&tools, &args),
        Task::Dist(args) => dist::run(&tools, &args),
        Task::Compare(args) => compare::run(&tools, &args),
        Task::Bench(args) => bench::run(&tools, &args),
        Task::Hosts(args) => bench::hosts::run(&tools, &args),
    });
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
