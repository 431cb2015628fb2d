//! The kernels' tests on an emulated Arm CPU.
//!
//! They have a build of their own, so they run beside the other steps, in the time that those leave.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};

use crate::tools::{Tools, entries, root, target_folder};

/// The crates with code of their own for each instruction set.
const KERNEL_CRATES: [&str; 3] = ["simd", "attention-cpu", "ops"];

/// Cases per property under emulation, where arithmetic is some fifty times slower.
const EMULATED_CASES: &str = "24";

pub(crate) struct Tests {
    cargo: Child,
    log: PathBuf,
}

impl Tests {
    pub(crate) fn start(tools: &Tools) -> Result<Self> {
        let folder = target_folder().join("neon");
        fs::create_dir_all(&folder)?;
        let log = folder.join("tests.log");
        let output = File::create(&log)?;
        let target = |key| format!("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_{key}");
        // In one command, so that the kernels are built once. That takes each program's name.
        let programs = KERNEL_CRATES.iter().flat_map(|name| test_programs(name));
        let cargo = tools
            .with_oldest_rust("nice")
            .args(["-n", "19", "cargo"])
            .args(["test", "--lib", "--no-fail-fast", "--target", "aarch64-unknown-linux-gnu"])
            .args(KERNEL_CRATES.map(|name| format!("--package=headspan-{name}")))
            .args(programs.map(|name| format!("--test={name}")))
            .args(["--package=headspan-qwen3", "--test=hashes"])
            .env("CARGO_TARGET_DIR", folder)
            .env(target("LINKER"), "aarch64-linux-gnu-gcc")
            .env(target("RUNNER"), "qemu-aarch64 -L /usr/aarch64-linux-gnu")
            .env("PROPTEST_CASES", EMULATED_CASES)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn();
        Ok(Self { cargo: cargo.context("cannot start the tests on NEON")?, log })
    }

    /// Waits for them, and shows what they printed.
    pub(crate) fn finish(mut self) -> Result<()> {
        let status = self.cargo.wait()?;
        eprint!("{}", String::from_utf8_lossy(&fs::read(&self.log)?));
        ensure!(status.success(), "the tests on NEON failed ({status})");
        Ok(())
    }
}

/// The names of the integration tests of the crate in `crates/{name}`.
fn test_programs(name: &str) -> impl Iterator<Item = String> + use<> {
    entries(&root().join("crates").join(name).join("tests"))
        .filter(|path| path.extension() == Some("rs".as_ref()) || path.join("main.rs").is_file())
        .filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned()))
}
