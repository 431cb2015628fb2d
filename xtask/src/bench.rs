//! `cargo xtask bench` and `cargo xtask hosts`.
//!
//! A study lists points, each one command that yields one or more rows. The sweep runs them and
//! keeps the rows in a CSV file. The report and its plots are made from those rows alone.

mod args;
mod binary;
mod child;
mod file;
mod fit;
mod grouping;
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
mod units;

use std::fs;
use std::path::PathBuf;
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
