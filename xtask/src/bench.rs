//! `cargo xtask bench` and `cargo xtask hosts`.
//!
//! A study lists points, each one command that yields one or more rows. The sweep runs them and
//! keeps the rows in a CSV file. The report and its plots are made from those rows alone.

mod args;
mod binary;
mod child;
mod fit;
pub(crate) mod hosts;
mod html;
mod launch;
mod network;
mod planner;
mod plot;
mod report;
mod row;
mod studies;
mod sweep;

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

pub(crate) use self::args::Args;
use self::launch::Testbed;
use self::row::{Row, Status};
use self::sweep::Sweep;
use crate::tools::{Tools, target_folder};

pub(crate) fn run(tools: &Tools, args: &Args) -> Result<()> {
    if let Some(file) = &args.from {
        let rows = row::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        let beside = file.parent().unwrap_or(file);
        return report::write(&rows, args.out.as_deref().unwrap_or(beside));
    }
    let binary = args.binary.find_or_build(tools)?;
    let start = Instant::now();
    child::catch_interrupts()?;
    let testbed = Testbed::new(tools, args, binary)?;
    let out = args.out.clone().unwrap_or_else(unused_folder);
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;

    let mut points = studies::points(&testbed, args);
    planner::annotate(&testbed, &mut points, &out);
    // Until here an interrupt leaves an earlier sweep's rows as they were.
    ensure!(!child::interrupted(), "interrupted before the first point");
    ensure!(!points.is_empty(), "these options leave nothing to measure");
    let rows = Sweep::new(&testbed, args, points, start).run(&out.join("results.csv"))?;
    report::write(&rows, &out)?;

    let count = |status| rows.iter().filter(|row: &&Row| row.status == status).count();
    let (failed, not_run) = (count(Status::Failed), count(Status::NotRun));
    ensure!(!child::interrupted(), "interrupted, with {not_run} of {} rows not run", rows.len());
    if not_run > 0 {
        eprintln!("warning: the time limit left {not_run} of {} rows not run", rows.len());
    }
    ensure!(failed == 0, "{failed} of {} rows failed; the report says why", rows.len());
    Ok(())
}

fn unused_folder() -> PathBuf {
    let mut folders = (1..).map(|number: u64| target_folder().join(format!("bench/{number}")));
    folders.find(|folder| !folder.exists()).expect("some number is free")
}

/// Replaces the file at `path`, so that it is never seen half written.
fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.parent().context("it has no folder")?)?;
        file.write_all(bytes)?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The items with equal keys, in the order in which the keys first appear.
fn groups<T, K: PartialEq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for item in items {
        let key = key(&item);
        match groups.iter_mut().find(|(other, _)| *other == key) {
            Some((_, members)) => members.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}
