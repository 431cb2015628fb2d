//! The programs of `xtask/outside`, built against a git URL.

use std::fs;

use anyhow::{Result, ensure};

use super::{PROMPT, Release, check_answer};
use crate::needs::MODEL;
use crate::process::Run;

/// Parts of the names of crates for MPI, CUDA, tokenizers and HTTP.
const HEAVY: [&str; 9] =
    ["mpi", "cuda", "cudarc", "nccl", "tokenizers", "ureq", "reqwest", "hyper", "http"];

const SMALL_MODEL: &str = "crates/qwen3/tests/fixtures/qwen3-tied";

pub(super) fn run(release: &Release) -> Result<()> {
    let (source, folder) = (release.clone.join("xtask/outside"), release.fresh_folder("outside")?);
    release.tools.command("cp").arg("-R").arg(source.join(".")).arg(&folder).run()?;
    let manifest = fs::read_to_string(source.join("Cargo.toml"))?;
    let lines = manifest.lines().map(|line| match line.split_once("path = ") {
        Some((name, _)) => {
            format!("{name}git = {:?}, rev = {:?} }}\n", release.url, release.commit)
        }
        None => format!("{line}\n"),
    });
    fs::write(folder.join("Cargo.toml"), lines.collect::<String>())?;
    // Other people's crates keep their tested versions.
    fs::copy(release.clone.join("Cargo.lock"), folder.join("Cargo.lock"))?;

    // One program at a time, or each would get the features that the others ask for.
    let cargo = |task, name| release.cargo(&folder, &format!("{task} --package outside-{name}"));
    let heavy_crates = |name| -> Result<Vec<String>> {
        let tree = cargo("tree --prefix none --all-features", name).read()?;
        let names = tree.lines().filter_map(|line| line.split(' ').next());
        let heavy = names.filter(|name| name.split('-').any(|part| HEAVY.contains(&part)));
        Ok(heavy.map(String::from).collect())
    };
    for name in ["attention", "collectives"] {
        let heavy = heavy_crates(name)?;
        ensure!(heavy.is_empty(), "outside-{name} pulls in {}", heavy.join(", "));
        cargo("run --release", name).run()?;
    }
    ensure!(!heavy_crates("reply")?.is_empty(), "even the engine's heavy crates go unnoticed");
    cargo("run --release", "toys").arg(release.clone.join(SMALL_MODEL)).run()?;
    cargo("build --release", "reply").run()?;
    check_answer(&cargo("run --release", "reply").args([MODEL, PROMPT, "1"]).read()?)
}
