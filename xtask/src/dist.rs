//! `cargo xtask dist`: one folder that runs the command and the GPU tests on a host with no Rust.
//!
//! Tests find their fixtures and the command by absolute paths that Cargo compiles in. So the build
//! reaches the workspace through a link at [`LINK`], and the folder's script points the same link at
//! the folder, which has the workspace's layout.

mod stages;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::stages::Test;
use crate::needs::MPI;
use crate::process::Run;
use crate::tools::{Tools, entries, root};

const LINK: &str = "/tmp/headspan-dist";
const SCRIPT: &str = include_str!("dist/test-gpu.sh");
const MARKER: &str = "needs_gpu";
/// The crate whose fixtures other crates' tests use too.
const MODELS: &str = "crates/qwen3";
/// The most that a kit may take, so that it is quick to copy to a host that is rented by the minute.
const MOST_MIB: f64 = 45.0;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Use the dev profile, which builds sooner and is no good for timing
    #[arg(long)]
    debug: bool,
    /// Leave MPI out even if it is here, for a host that has none
    #[arg(long)]
    no_mpi: bool,
}

pub(crate) fn run(tools: &Tools, args: &Args) -> Result<()> {
    if Path::new(LINK).is_symlink() {
        fs::remove_file(LINK).with_context(|| format!("cannot replace {LINK}"))?;
    }
    symlink(root(), LINK).with_context(|| format!("cannot make the link {LINK}"))?;
    let built = build(tools, args).and_then(|artifacts| gather(tools, &artifacts));
    fs::remove_file(LINK)?;

    let folder = built?;
    let sizes = files(&folder).into_iter().map(|file| Ok(fs::metadata(file)?.len()));
    let mib = sizes.sum::<Result<u64>>()? as f64 / f64::from(1 << 20);
    ensure!(
        args.debug || mib <= MOST_MIB,
        "the kit takes {mib:.1} MiB, and {MOST_MIB} are allowed"
    );
    eprintln!("Copy {} ({mib:.1} MiB) to the GPU host, and run its `test-gpu`.", folder.display());
    Ok(())
}

/// Cargo's reports of what it built: the command, and the test programs that have GPU tests.
fn build(tools: &Tools, args: &Args) -> Result<Vec<Value>> {
    let mut build = tools.cargo("build --bin headspan --message-format json-render-diagnostics");
    build.args(["--manifest-path", &format!("{LINK}/Cargo.toml")]);
    build.args(["--target-dir", &format!("{LINK}/target")]);
    let has_gpu_tests = |path: &PathBuf| {
        let mut texts = files(path).into_iter().filter_map(|file| fs::read_to_string(file).ok());
        texts.any(|text| text.contains(MARKER))
    };
    let mut choices = BTreeSet::from(["--package=headspan".to_owned()]);
    for folder in entries(&root().join("crates")) {
        for program in entries(&folder.join("tests")).filter(has_gpu_tests) {
            let [name, program] =
                [&folder, &program].map(|path| path.file_stem().unwrap_or_default().display());
            choices.insert(format!("--test={program}"));
            choices
                .extend((!folder.ends_with("cli")).then(|| format!("--package=headspan-{name}")));
        }
    }
    build.args(choices);
    build.args((!args.debug).then_some("--release"));
    build.args((!args.no_mpi && (MPI.is_met)(tools)).then_some("--features=headspan/mpi"));
    let reports = build.stderr(std::process::Stdio::inherit()).read()?;
    Ok(reports.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

fn gather(tools: &Tools, artifacts: &[Value]) -> Result<PathBuf> {
    let draft = tempfile::tempdir_in(root().join("target"))?;
    // What the script unpacks into the kit's own `target`.
    let programs = tempfile::tempdir_in(root().join("target"))?;
    let mut tests = Vec::new();
    for artifact in artifacts {
        let Some(program) = artifact["executable"].as_str().map(Path::new) else { continue };
        let place = program.strip_prefix(Path::new(LINK).join("target"))?;
        let packed = programs.path().join(place);
        if artifact["profile"]["test"] != true {
            copy_program(tools, program, &draft.path().join("headspan"))?;
            make_folder_for(&packed)?;
            symlink(Path::new(LINK).join("headspan"), packed)?;
            continue;
        }
        let manifest = Path::new(artifact["manifest_path"].as_str().unwrap_or_default());
        let folder = manifest.strip_prefix(LINK)?.parent().context("a crate has no folder")?;
        let listing = tools.command(program).args(["--list", "--ignored", MARKER]).read()?;
        let names: Vec<_> =
            listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();
        if !names.is_empty() {
            copy_program(tools, program, &packed)?;
        }
        let test =
            |name: &str| Test { folder: folder.into(), program: place.into(), name: name.into() };
        tests.extend(names.into_iter().map(test));
    }
    fs::write(draft.path().join("tests.tsv"), stages::list(&tests)?)?;
    let archive = draft.path().join("programs.tar.gz");
    tools.command("tar").arg("-czf").arg(archive).arg("-C").arg(programs.path()).arg(".").run()?;

    let fixtures = tests.iter().map(|test| test.folder.as_path()).chain([Path::new(MODELS)]);
    let fixtures: BTreeSet<_> =
        fixtures.map(|folder| root().join(folder).join("tests/fixtures")).collect();
    let scripts = entries(&root().join("benches")).filter(|path| path.is_file());
    for file in fixtures.iter().flat_map(|folder| files(folder)).chain(scripts) {
        copy(&file, &draft.path().join(file.strip_prefix(root())?))?;
    }
    let script = draft.path().join("test-gpu");
    fs::write(&script, SCRIPT.replace("@LINK@", LINK))?;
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

fn make_folder_for(file: &Path) -> Result<()> {
    Ok(fs::create_dir_all(file.parent().context("a file has no folder")?)?)
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    make_folder_for(to)?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

fn copy_program(tools: &Tools, from: &Path, to: &Path) -> Result<()> {
    copy(from, to)?;
    // Only to save room, so a missing `strip` is no error.
    tools.command("strip").arg(to).succeeds();
    Ok(())
}

/// The files at or under `path`.
fn files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        vec![path.into()]
    } else {
        entries(path).flat_map(|path| files(&path)).collect()
    }
}
