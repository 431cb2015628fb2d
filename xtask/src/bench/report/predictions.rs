//! How far `plan` and `auto` can be trusted on this machine.

use anyhow::Result;

use super::{fastest, layout, median, series};
use crate::bench::grouping::groups;
use crate::bench::html::{Cells, Page};
use crate::bench::plot::{Lines, Scale, Series};
use crate::bench::row::{Row, Study};
use crate::bench::units::{percent, seconds, shown};

pub(super) fn section(page: &mut Page, rows: &[Row]) -> Result<()> {
    let predicted: Vec<_> = rows.iter().filter(|row| row.fits() && error(row).is_some()).collect();
    let choices: Vec<_> = rows.iter().filter_map(|row| auto_against_best(row, rows)).collect();
    if predicted.is_empty() && choices.is_empty() {
        return Ok(());
    }
    page.add("h2", "Predicted against measured");
    for (link, rows) in groups(predicted.iter().copied(), |row| row.link()) {
        let cases = groups(rows, |row| kind(row)).into_iter().map(|(name, rows)| Series {
            is_scatter: true,
            ..series(name.into(), &rows, |row| row.seconds.zip(row.predicted_seconds))
        });
        let chart = Lines {
            title: format!("Predictions: {link}"),
            x: ("Measured", Scale::Seconds),
            y: ("Predicted", Scale::Seconds),
            series: cases.collect(),
            ideal: Some(|measured| measured),
        };
        page.plot(&format!("strategies {}", chart.title), &chart)?;
    }
    if !predicted.is_empty() {
        page.add(
            "p",
            "The predictions are those of `headspan plan`, made before the sweep from the machine \
             that it measured. An error is |predicted − measured| / measured.",
        );
    }
    page.table(groups(predicted, |row| row.link()).into_iter().flat_map(|(link, rows)| {
        let mut cases = groups(rows.iter().copied(), |row| kind(row));
        cases.push(("all", rows));
        cases.into_iter().map(move |(case, rows)| {
            let errors = || rows.iter().copied().filter_map(error);
            vec![
                ("Transport", link.clone()),
                ("Case", case.into()),
                ("Points", rows.len().to_string()),
                ("Median error", shown(median(errors()), percent)),
                ("Largest error", shown(errors().reduce(f64::max), percent)),
            ]
        })
    }));
    if !choices.is_empty() {
        page.add("h3", "auto against the best strategy");
        page.add("p", "Where auto chose the best strategy, the difference is the machine's noise.");
        page.table(choices);
    }
    Ok(())
}

fn kind(row: &Row) -> &str {
    if row.study == Study::Attention { "attention" } else { &row.case }
}

fn error(row: &Row) -> Option<f64> {
    Some((row.predicted_seconds? / row.seconds? - 1.0).abs())
}

fn auto_against_best(auto: &Row, rows: &[Row]) -> Option<Cells> {
    if auto.strategy != "auto" || !auto.fits() {
        return None;
    }
    let work = |row: &Row| {
        let shape = (row.size, row.batch, row.ranks, row.threads);
        (row.case.clone(), row.algorithm.clone(), row.link(), shape)
    };
    let best =
        fastest(rows.iter().filter(|row| row.strategy != "auto" && work(row) == work(auto)))?;
    Some(vec![
        ("Transport", auto.link()),
        ("Case", auto.case.clone()),
        ("Size", auto.size.to_string()),
        ("On", layout(auto)),
        ("auto chose", auto.chosen.clone()),
        ("Its time", shown(auto.seconds, seconds)),
        ("Best", best.strategy.clone()),
        ("Best time", shown(best.seconds, seconds)),
        ("auto is slower by", percent(auto.seconds? / best.seconds? - 1.0)),
    ])
}
