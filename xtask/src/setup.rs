//! `cargo xtask setup`: installs the optional parts. What is there already is left alone.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::tools::Tools;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also install PyTorch, transformers and llama.cpp, which only benchmarks and the scripts
    /// that write fixtures need
    #[arg(long)]
    peers: bool,
}

const DEBIAN: &[&str] =
    &["libopenmpi-dev", "openmpi-bin", "libclang-dev", "shellcheck", "iproute2"];
const DEBIAN_FOR_NEON: &[&str] = &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"];

/// The linters are pinned, since each release finds something new.
const PYTHON: &[&str] = &["ruff==0.17.8", "mypy==2.5.0", "numpy", "maturin"];
/// The client that the server's tests use, and what holds its answers to the API's schemas.
const OPENAI: &[&str] = &["openai", "jsonschema", "types-jsonschema"];
const NVRTC: &str = "nvidia-cuda-nvrtc==13.0.*";
/// The oldest NCCL that must work, which is built for x86-64 alone.
const NCCL: &str = "nvidia-nccl-cu12==2.19.3; platform_machine == 'x86_64'";

/// The workspace's `rust-version`, so the emulated tests also show that it still builds.
const NEON: &[&str] = &["rust=1.94.0", "rust-std-aarch64-unknown-linux-gnu=1.94.0"];
const KUBERNETES: &[&str] = &["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"];

/// conda-forge's PyTorch comes with MKL, and pip compiles llama.cpp for the CPU at hand.
const PEERS_FROM_CONDA: &[&str] = &["python=3.12", "pytorch-cpu", "numpy", "pip"];
const PEERS_FROM_PIP: &[&str] = &["transformers", "safetensors", "llama-cpp-python", "gguf"];

/// An Arm machine runs the NEON kernels itself.
pub(crate) const EMULATES_NEON: bool = !cfg!(target_arch = "aarch64");

pub(crate) fn run(tools: &Tools, args: &Args) -> Result<()> {
    let mut parts = vec![
        ("system packages", system_packages(tools)),
        ("Python tools", python(tools)),
        ("Kubernetes", conda(tools, "kubernetes", KUBERNETES, "kube-apiserver")),
    ];
    if EMULATES_NEON {
        parts.push(("Rust for NEON", conda(tools, "neon", NEON, "cargo")));
    }
    if args.peers {
        parts.push(("peers", peers(tools)));
    }

    eprintln!("\nTools folder: {}", tools.folder().display());
    for (part, outcome) in &parts {
        match outcome {
            Ok(()) => eprintln!("  ready    {part}"),
            Err(error) => eprintln!("  MISSING  {part}: {error:#}"),
        }
    }
    ensure!(
        parts.iter().all(|(_, outcome)| outcome.is_ok()),
        "some parts are missing; `cargo xtask test` skips the tests that need them"
    );
    Ok(())
}

fn system_packages(tools: &Tools) -> Result<()> {
    let wanted = [DEBIAN, if EMULATES_NEON { DEBIAN_FOR_NEON } else { &[] }].concat();
    ensure!(
        tools.finds(&["apt-get", "dpkg-query"]),
        "there is no apt here; install your system's equivalents of Debian's {}",
        wanted.join(", ")
    );
    let is_installed = |package: &&str| {
        let status = tools.command("dpkg-query").args(["-Wf", "${Status}", package]).read();
        status.is_ok_and(|status| status.ends_with("ok installed"))
    };
    let missing: Vec<_> = wanted.into_iter().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let is_root = tools.command("id").arg("-u").read()?.trim() == "0";
    ensure!(
        is_root || tools.finds(&["sudo"]),
        "as root, run: apt-get install {}",
        missing.join(" ")
    );
    let apt = || -> Command {
        let mut command = tools.command(if is_root { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
        command
    };
    // One dead source fails the update, though the others may well have the packages.
    if let Err(error) = apt().arg("update").run() {
        eprintln!("warning: {error:#}");
    }
    apt().args(["install", "--yes", "--no-install-recommends"]).args(missing).run()
}

fn python(tools: &Tools) -> Result<()> {
    if !tools.program("python", "pip").is_file() {
        ensure!(tools.finds(&["python3"]), "install Python 3.11 or later, with its venv module");
        tools.command("python3").args(["-m", "venv"]).arg(tools.folder().join("python")).run()?;
    }
    let nvidia: &[&str] = if cfg!(target_os = "linux") { &[NVRTC, NCCL] } else { &[] };
    pip(tools, "python", &[PYTHON, OPENAI, nvidia].concat())
}

fn peers(tools: &Tools) -> Result<()> {
    conda(tools, "peers", PEERS_FROM_CONDA, "torchrun")?;
    pip(tools, "peers", PEERS_FROM_PIP)
}

/// pip itself skips, without a network, whatever is installed.
fn pip(tools: &Tools, environment: &str, packages: &[&str]) -> Result<()> {
    let python = tools.program(environment, "python");
    tools.command(python).args(["-m", "pip", "install", "--quiet"]).args(packages).run()
}

/// Creates `environment` from conda-forge, unless it already has `program`.
fn conda(tools: &Tools, environment: &str, packages: &[&str], program: &str) -> Result<()> {
    if tools.program(environment, program).is_file() {
        return Ok(());
    }
    let prefix = tools.folder().join(environment);
    let manager = ["micromamba", "mamba", "conda"].into_iter().find(|name| tools.finds(&[name]));
    let Some(manager) = manager else {
        anyhow::bail!(
            "install micromamba, mamba or conda, which puts conda-forge's {} into {}",
            packages.join(", "),
            prefix.display()
        );
    };
    let mut create = tools.command(manager);
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]);
    create.arg("--prefix").arg(prefix).args(packages).run()
}
