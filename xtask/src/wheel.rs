//! The step of `cargo xtask test` that builds the Python wheel, installs it and tests it.

use std::fs;

use anyhow::{Context, Result};

use crate::needs::Need;
use crate::process::Run;
use crate::tools::{Tools, entries, target_folder};

pub(crate) const MATURIN: Need = Need {
    name: "maturin",
    remedy: "maturin and NumPy (cargo xtask setup)",
    excused: false,
    is_met: |tools| tools.program("python", "maturin").is_file(),
};

pub(crate) fn test(tools: &Tools) -> Result<()> {
    let (python, folder) = (tools.program("python", "python"), target_folder().join("wheel"));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    // The other steps see the crate without its feature, and so without any code.
    let mut clippy = tools.cargo("clippy -p headspan-python --features wheel -- -D warnings");
    clippy.env("PYO3_PYTHON", &python).run()?;

    // The dev profile optimises the kernels, and builds much faster than a release.
    let mut build = tools.command(tools.program("python", "maturin"));
    build.args(["build", "--profile", "dev", "--manifest-path", "crates/python/Cargo.toml"]);
    build.arg("--interpreter").arg(&python).arg("--out").arg(&folder).run()?;
    let wheel = entries(&folder).next().context("maturin left no wheel")?;

    let installed = folder.join("installed");
    let mut install = tools.command(&python);
    install.args(["-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target"]);
    install.arg(&installed).arg(wheel).run()?;
    let mut test = tools.command(&python);
    test.args(["-B", "-m", "unittest", "crates/python/tests/test_numpy.py"]);
    test.env("PYTHONPATH", installed).run()
}
