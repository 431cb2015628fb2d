//! `cargo xtask dist`: one folder that runs the command and the GPU tests on a host with no Rust.
//!
//! Tests find their fixtures and the command by absolute paths that Cargo compiles in. So the build
//! reaches the workspace through a link at [`LINK`], and the folder's script points the same link at
//! the folder, which has the workspace's layout.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::needs::MPI;
use crate::process::Run;
use crate::tools::{Tools, entries, root};

const LINK: &str = "/tmp/headspan-dist";
const SCRIPT: &str = include_str!("test-gpu.sh");
const MARKER: &str = "needs_gpu";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Use the dev profile, which builds sooner and is no good for timing
    #[arg(long)]
    debug: bool,
}

pub(crate) fn run(tools: &Tools, args: &Args) -> Result<()> {
    if Path::new(LINK).is_symlink() {
        fs::remove_file(LINK).with_context(|| format!("cannot replace {LINK}"))?;
    }
    symlink(root(), LINK).with_context(|| format!("cannot make the link {LINK}"))?;
    let built = build(tools, args).and_then(|artifacts| gather(tools, &artifacts));
    fs::remove_file(LINK)?;
    eprintln!("Copy {} to the GPU host, and run its `test-gpu`.", built?.display());
    Ok(())
}

/// Cargo's reports of what it built: the command, and the tests of each crate that has GPU tests.
fn build(tools: &Tools, args: &Args) -> Result<Vec<Value>> {
    let mut build = tools.cargo("build --bins --tests --message-format json-render-diagnostics");
    build.args(["--manifest-path", &format!("{LINK}/Cargo.toml")]);
    build.args(["--target-dir", &format!("{LINK}/target"), "--package", "headspan"]);
    for folder in entries(&root().join("crates")).filter(|folder| !folder.ends_with("cli")) {
        let has_tests = |file: &PathBuf| {
            file.extension().is_some_and(|extension| extension == "rs")
                && fs::read_to_string(file).is_ok_and(|text| text.contains(MARKER))
        };
        if let Some(name) = folder.file_name().filter(|_| files(&folder).iter().any(has_tests)) {
            build.args(["--package", &format!("headspan-{}", name.display())]);
        }
    }
    build.args((!args.debug).then_some("--release"));
    build.args((MPI.is_met)(tools).then_some("--features=headspan/mpi"));
    let reports = build.stderr(std::process::Stdio::inherit()).read()?;
    Ok(reports.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

fn gather(tools: &Tools, artifacts: &[Value]) -> Result<PathBuf> {
    let (draft, mut steps) = (tempfile::tempdir_in(root().join("target"))?, String::new());
    let copy = |from: &Path, to: &Path| -> Result<PathBuf> {
        let to = draft.path().join(to);
        fs::create_dir_all(to.parent().unwrap_or(draft.path()))?;
        fs::copy(from, &to).with_context(|| format!("cannot copy {}", from.display()))?;
        Ok(to)
    };
    for artifact in artifacts {
        let Some(program) = artifact["executable"].as_str().map(Path::new) else { continue };
        let place = program.strip_prefix(LINK)?;
        let to = if artifact["profile"]["test"] != true {
            // Before any test, whatever the order of the build.
            steps.insert_str(0, &format!("link_command {}\n", place.display()));
            PathBuf::from("headspan")
        } else if tools.command(program).args(["--list", "--ignored"]).read()?.contains(MARKER) {
            let manifest = Path::new(artifact["manifest_path"].as_str().unwrap_or_default());
            let package = manifest.strip_prefix(LINK)?.parent().context("a crate has no folder")?;
            let to = Path::new("tests").join(place.file_name().unwrap_or_default());
            steps += &format!("run_tests {} {} \"$@\"\n", package.display(), to.display());
            to
        } else {
            continue;
        };
        // Only to save room, so a missing `strip` is no error.
        tools.command("strip").arg(copy(program, &to)?).succeeds();
    }
    ensure!(steps.contains("run_tests"), "no test has `{MARKER}` in its name");

    let fixtures = entries(&root().join("crates")).map(|folder| folder.join("tests/fixtures"));
    let scripts = entries(&root().join("benches")).filter(|path| path.is_file());
    for file in fixtures.flat_map(|folder| files(&folder)).chain(scripts) {
        copy(&file, file.strip_prefix(root())?)?;
    }
    let script = draft.path().join("test-gpu");
    fs::write(&script, SCRIPT.replace("@LINK@", LINK).replace("# @STEPS@\n", &steps))?;
    for path in [&script, draft.path()] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }

    let folder = root().join("target/dist");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::rename(draft.keep(), &folder)?;
    Ok(folder)
}

/// The files at or under `path`.
fn files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        vec![path.into()]
    } else {
        entries(path).flat_map(|path| files(&path)).collect()
    }
}
