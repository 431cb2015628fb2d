//! `cargo xtask release-check`: uses the last commit as a stranger would, outside the checkout.

mod installed;
mod interface;
mod packages;
mod programs;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::packages::Package;
use crate::process::Run;
use crate::steps;
use crate::tools::{Tools, root};

/// A text, and the model's likeliest next token. Unoptimised, a token takes seconds.
const PROMPT: &str = "One, two, three,";
const ANSWER: &str = " four";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only these steps
    #[arg(long, value_delimiter = ',', value_name = "STEPS")]
    only: Vec<Step>,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
enum Step {
    /// Hold every library against the last release, with cargo-semver-checks
    Interface,
    /// Run the programs of xtask/outside, which depend on single crates through a git URL
    Programs,
    /// Package the workspace, install the command from the packages, generate and serve
    Packages,
    /// Install the command through a git URL, generate and serve
    Git,
    /// Install the Python package into a new environment, and run its NumPy tests
    Wheel,
    /// Check each crate alone, with each combination of its features
    Features,
    /// Check all crates with the oldest Rust that they claim to need
    Oldest,
}

pub(crate) fn run(tools: &Tools, args: &Args) -> Result<()> {
    let release = Release::of_last_commit(tools)?;
    steps::run(&args.only, |step| match step {
        Step::Interface => interface::check(&release),
        Step::Programs => programs::run(&release),
        Step::Packages => installed::command(&release, &["--path", &packages::unpack(&release)?]),
        Step::Git => {
            let source = ["--git", &release.url, "--rev", &release.commit, "headspan"];
            installed::command(&release, &source)
        }
        Step::Wheel => installed::wheel(&release),
        Step::Features => release.check_features(),
        Step::Oldest => release.check_with_oldest_rust(),
    })
}

/// A commit, cloned into a folder whose builds are kept for the next run.
struct Release<'a> {
    tools: &'a Tools,
    folder: PathBuf,
    clone: PathBuf,
    /// The clone's.
    url: String,
    commit: String,
}

impl<'a> Release<'a> {
    fn of_last_commit(tools: &'a Tools) -> Result<Self> {
        let git = |arguments: &[&str]| tools.command("git").args(arguments).read();
        let commit = git(&["rev-parse", "HEAD"])?.trim().to_owned();
        if !git(&["status", "--porcelain"])?.is_empty() {
            eprintln!("warning: changes that are not committed are not checked");
        }
        let folder = tools.folder().join("release-check");
        let clone = folder.join("headspan");
        let url = format!("file://{}", clone.display());
        let release = Self { tools, folder, clone, url, commit };

        // Updating the last run's clone keeps the times of unchanged files, and so their builds.
        tools.command("git").args(["init", "--quiet"]).arg(&release.clone).run()?;
        release.git().args(["fetch", "--quiet"]).arg(root()).arg("HEAD").run()?;
        release.git().args(["reset", "--quiet", "--hard", &release.commit]).run()?;
        Ok(release)
    }

    fn git(&self) -> Command {
        let mut command = self.tools.command("git");
        command.current_dir(&self.clone);
        command
    }

    /// Cargo in `folder`, with the blank-separated `arguments`.
    fn cargo(&self, folder: &Path, arguments: &str) -> Command {
        self.prepare(self.tools.cargo(arguments), folder)
    }

    /// Every step builds the release profile without optimising, into one folder: the workspace's
    /// own debug profile optimises the kernels, which takes minutes each time.
    fn prepare(&self, mut cargo: Command, folder: &Path) -> Command {
        cargo.current_dir(folder).env("CARGO_TARGET_DIR", self.folder.join("target"));
        cargo.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0");
        cargo
    }

    /// An empty folder, in place of the last run's.
    fn fresh_folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder.join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        Ok(folder)
    }

    fn check_features(&self) -> Result<()> {
        for package in Package::published(self)? {
            for features in package.feature_sets() {
                self.cargo(&self.clone, "check --release --locked --no-default-features")
                    .args(["--package", &package.name, "--features", &features])
                    .run()?;
            }
        }
        Ok(())
    }

    fn check_with_oldest_rust(&self) -> Result<()> {
        let version = self.tools.oldest_cargo().arg("--version").read();
        let version = version.context("this needs the Rust that `cargo xtask setup` installs")?;
        let mut cargo = self.prepare(self.tools.oldest_cargo(), &self.clone);
        cargo.args(["check", "--release", "--locked", "--all-features"]);
        for Package { name, rust_version, .. } in Package::published(self)? {
            let is_oldest = version.starts_with(&format!("cargo {rust_version}."));
            ensure!(is_oldest, "{name} claims Rust {rust_version}, but this is {version}");
            cargo.args(["--package", &name]);
        }
        cargo.run()
    }
}

fn check_answer(answer: &str) -> Result<()> {
    println!("{PROMPT}{}", answer.trim_end());
    ensure!(answer.trim_end() == ANSWER, "the model answered {answer:?}, not {ANSWER:?}");
    Ok(())
}
