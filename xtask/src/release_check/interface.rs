//! `cargo-semver-checks` on every library of the release.
//!
//! That tool reads one crate's rustdoc JSON, in which an item that is re-exported from another
//! crate is only a name. So it would miss changes to such an item, and take one that has moved for
//! removed. Each crate's description is therefore [linked](link) with the others' first.

mod link;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Release;
use crate::process::Run;

/// The commit of the last release, 0.1.0.
const RELEASED: &str = "d4b50f6287feb58f5ff325eb4604285029c99076";
/// Each version reads the JSON of only some versions of rustdoc.
const CHECKER: &str = "cargo-semver-checks@0.51.0";

pub(super) fn check(release: &Release) -> Result<()> {
    let checker = install_checker(release)?;
    let before = describe(release, &check_out_released(release)?)?;
    let after = describe(release, &release.clone)?;
    let folder = release.fresh_folder("interfaces")?;

    let mut broken = Vec::new();
    for name in before.keys() {
        ensure!(after.contains_key(name), "the library {name} is gone");
        let mut command = release.tools.command(&checker);
        command.args(["semver-checks", "--release-type", "minor"]);
        for (side, crates) in [("baseline", &before), ("current", &after)] {
            let file = folder.join(format!("{name}-{side}.json"));
            fs::write(&file, link::link(name, crates).to_string())?;
            command.arg(format!("--{side}-rustdoc")).arg(file);
        }
        if command.run().is_err() {
            broken.push(name.as_str());
        }
    }
    ensure!(broken.is_empty(), "the release's interface is broken in {}", broken.join(", "));
    Ok(())
}

fn install_checker(release: &Release) -> Result<PathBuf> {
    let checker = release.tools.program("semver", "cargo-semver-checks");
    if !checker.is_file() {
        let mut install = release.tools.cargo("install --locked --debug");
        install.arg(CHECKER).arg("--root").arg(release.tools.folder().join("semver"));
        install.env("CARGO_PROFILE_DEV_DEBUG", "false").run()?;
    }
    Ok(checker)
}

fn check_out_released(release: &Release) -> Result<PathBuf> {
    let folder = release.folder.join(RELEASED);
    if !folder.exists() {
        let mut add = release.git();
        add.args(["worktree", "add", "--quiet", "--force", "--detach"]).arg(&folder).arg(RELEASED);
        add.run().context("this needs a clone whose history has the released commit")?;
    }
    Ok(folder)
}

/// The rustdoc JSON of each published library in a checkout, by its name.
fn describe(release: &Release, checkout: &Path) -> Result<BTreeMap<String, Value>> {
    let packages = super::Package::published_in(release, checkout)?;
    let libraries: Vec<_> = packages.iter().filter(|package| package.is_library()).collect();
    // Both checkouts share a build folder, where Cargo could take one's crates for the other's.
    let mut clean = release.cargo(checkout, "clean --quiet");
    let mut doc = release.cargo(checkout, "doc --quiet --locked --no-deps --lib --all-features");
    for library in &libraries {
        clean.args(["--package", &library.name]);
        doc.args(["--package", &library.name]);
    }
    clean.run()?;
    // The options with which the checker would run rustdoc itself.
    let options = "-Z unstable-options --output-format json --document-private-items \
        --document-hidden-items --cap-lints allow";
    doc.env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", options).run()?;

    let read = |package: &&super::Package| {
        let name = package.name.replace('-', "_");
        let file = release.folder.join(format!("target/doc/{name}.json"));
        let description = serde_json::from_slice(&fs::read(&file)?)?;
        fs::remove_file(file)?;
        Ok((name, description))
    };
    libraries.iter().map(read).collect()
}
