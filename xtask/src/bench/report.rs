//! The report, and its plots as files of their own.

mod attention;
mod collectives;
mod kernels;
mod predictions;
mod scaling;
mod strategies;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::file::write_whole;
use super::grouping::groups;
use super::html::{Cells, Page};
use super::plot::Series;
use super::row::{Row, Status, Study};
use super::units::{bytes, figure, percent, seconds, shown};
use crate::tools::entries;

type Section = fn(&mut Page, &[&Row]) -> Result<()>;

/// Each study's heading, which also starts the names of its plots, and what fills its section.
fn section(study: Study) -> (&'static str, Section) {
    match study {
        Study::Kernels => ("Kernels", kernels::section),
        Study::Attention => ("Attention", attention::section),
        Study::Collectives => ("Collectives", collectives::section),
        Study::Strategies => ("Strategies", strategies::section),
    }
}

pub(super) fn write(rows: &[Row], out: &Path) -> Result<()> {
    let page = page(rows)?;
    let plots = out.join("plots");
    fs::create_dir_all(&plots).with_context(|| format!("cannot make {}", plots.display()))?;
    for earlier in entries(&plots).filter(|path| is_plot(path)) {
        fs::remove_file(earlier)?;
    }
    for (name, svg) in &page.plots {
        write_whole(&plots.join(name), svg.as_bytes())?;
    }
    let report = out.join("report.html");
    write_whole(&report, page.html.as_bytes())?;
    println!("{}", report.display());
    Ok(())
}

fn is_plot(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut starts = Study::value_variants().iter().map(|&study| section(study).0.to_lowercase());
    name.ends_with(".svg") && starts.any(|start| name.starts_with(&(start + "-")))
}

fn page(rows: &[Row]) -> Result<Page> {
    let mut page = Page::new();
    introduce(&mut page, rows);
    for (study, rows) in groups(rows, |row| row.study) {
        let (heading, fill) = section(study);
        page.add("h2", heading);
        let measured: Vec<_> = rows.iter().copied().filter(|row| is_measured(row)).collect();
        if !measured.is_empty() {
            fill(&mut page, &measured)?;
        }
        page.folded_table(&format!("All {} rows", rows.len()), rows.into_iter().map(all_cells));
    }
    predictions::section(&mut page, rows)?;
    Ok(page)
}

fn is_measured(row: &Row) -> bool {
    row.status == Status::Ok && row.seconds.is_some() && row.rate.is_some()
}

fn introduce(page: &mut Page, rows: &[Row]) {
    let places = groups(rows, |row| (&row.host, &row.processor, &row.revision));
    page.table(places.into_iter().map(|((host, processor, revision), rows)| {
        let all = |text: fn(&Row) -> String| {
            let texts = groups(&rows, |row| text(row)).into_iter().map(|(text, _)| text);
            texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("; ")
        };
        vec![
            ("Host", host.clone()),
            ("Processor", processor.clone()),
            ("Instruction sets", all(|row| row.isa.clone())),
            ("Transports", all(Row::link)),
            ("Revision", revision.clone()),
        ]
    }));
    let noise = match median(rows.iter().filter(|row| row.fits()).filter_map(|row| row.spread)) {
        Some(spread) => format!(
            "Each figure is from the median run of its point. Typically the slowest and the \
             fastest run were {} apart, so smaller differences mean little.",
            percent(spread)
        ),
        None => "No point was run twice, so the noise is unknown.".into(),
    };
    page.add("p", &noise);
    page.add(
        "p",
        "Points with more ranks or threads than cores are marked as oversubscribed, drawn hollow, \
         and left out of fits and rankings.",
    );
    if let Some(row) = rows.iter().find(|row| !row.emulated_link.is_empty()) {
        page.warn(&format!(
            "The {} link is emulated: its hosts are network namespaces of one machine, and share \
             its memory bandwidth. It has the rate of a real link, but not the delay of a wire.",
            row.emulated_link
        ));
    }
    let not_run = rows.iter().filter(|row| row.status == Status::NotRun).count();
    if not_run > 0 {
        page.warn(&format!(
            "The sweep ended early: {not_run} of {} rows were not run.",
            rows.len()
        ));
    }
    let failed = rows.iter().filter(|row| row.status == Status::Failed);
    let failed = groups(failed, |row| (&row.command, &row.message));
    if !failed.is_empty() {
        page.warn(&format!("Failed points: {}.", failed.len()));
        page.table(failed.into_iter().map(|((command, message), _)| {
            vec![("Command", command.clone()), ("Why it failed", message.clone())]
        }));
    }
}

fn all_cells(row: &Row) -> Cells {
    let status = match row.status {
        Status::Ok if row.oversubscribed => "oversubscribed",
        Status::Ok => "",
        Status::Failed => "FAILED",
        Status::NotRun => "not run",
    };
    let share = |part: usize| shown(row.shares().map(|shares| shares[part]), percent);
    vec![
        ("Case", row.case.clone()),
        ("Size", row.size.to_string()),
        ("Transport", row.link()),
        ("Ranks × threads", format!("{} × {}", row.ranks, row.threads)),
        ("Strategy", row.strategy_shown()),
        ("Kernel", kernels::name(row)),
        ("Type", row.dtype.clone()),
        ("Time", shown(row.seconds, seconds)),
        ("Spread", shown(row.spread, percent)),
        ("Rate", rate(row)),
        ("Error", shown(row.error, |error| format!("{error:.1e}"))),
        ("Peak memory", shown(row.peak_memory_bytes, bytes)),
        ("Computing", share(0)),
        ("Communicating", share(1)),
        ("Waiting", share(2)),
        ("Predicted", shown(row.predicted_seconds, seconds)),
        ("Status", status.into()),
    ]
}

fn rate(row: &Row) -> String {
    shown(row.rate, |rate| format!("{}\u{a0}{}", figure(rate), row.unit))
}

/// The ranks and threads of a row, in words.
fn layout(row: &Row) -> String {
    format!("{} × {}", counted(row.ranks, "rank"), counted(row.threads, "thread"))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A series with a point for each row that has one.
fn series(name: String, rows: &[&Row], point: impl Fn(&Row) -> Option<(f64, f64)>) -> Series {
    let points = |oversubscribed| {
        let rows = rows.iter().filter(|row| row.oversubscribed == oversubscribed);
        rows.filter_map(|row| point(row)).collect()
    };
    Series { name, points: points(false), oversubscribed: points(true), ..Series::default() }
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    Some((values[values.len().checked_sub(1)? / 2] + values[values.len() / 2]) / 2.0)
}

/// The fastest of those `rows` that fit the cores.
fn fastest<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Option<&'a Row> {
    let timed =
        rows.into_iter().filter(|row| row.fits()).filter_map(|row| Some((row.seconds?, row)));
    timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, row)| row)
}
