//! Time and bandwidth by size, and the latency and bandwidth that explain them.

use anyhow::Result;

use super::{counted, fastest, series};
use crate::bench::fit::AlphaBeta;
use crate::bench::grouping::groups;
use crate::bench::html::{Cells, Page};
use crate::bench::plot::{Lines, Scale, Series};
use crate::bench::row::Row;
use crate::bench::units::{bytes, figure, percent, seconds, shown};

pub(super) fn section(page: &mut Page, rows: &[&Row]) -> Result<()> {
    page.add("p", "In f32 and out of place. Sizes and bus bandwidth are those of nccl-tests.");
    let mut fits = Vec::new();
    for (name, rows) in groups(rows.iter().copied(), |row| &row.case) {
        let (mut times, mut bandwidths) = (Vec::new(), Vec::new());
        for ((link, ranks), rows) in groups(rows, |row| (row.link(), row.ranks)) {
            let label = format!("{link}, {}", counted(ranks, "rank"));
            let mut time =
                series(label.clone(), &rows, |row| Some((row.size as f64, row.seconds?)));
            let bandwidth = series(label, &rows, |row| Some((row.size as f64, row.rate?)));
            // A collective of nothing returns at once, and says nothing about latency.
            time.points.retain(|&(size, _)| size > 0.0);
            if let Some(fit) = AlphaBeta::fit(&time.points) {
                time.fit = time.points.iter().map(|&(size, _)| (size, fit.time(size))).collect();
                fits.push(fit_cells(name, &fit, &time, &bandwidth));
            }
            times.push(time);
            bandwidths.push(bandwidth);
        }
        let charts = [
            ("Time", ("Time", Scale::Seconds), times),
            ("Bus bandwidth", ("GB/s", Scale::Linear), bandwidths),
        ];
        for (what, y, series) in charts {
            let title = format!("{what}: {name}");
            let chart = Lines { title, x: ("Size", Scale::Bytes), y, series, ideal: None };
            page.plot(&format!("collectives {}", chart.title), &chart)?;
        }
    }
    if !fits.is_empty() {
        page.add("h3", "Latency and bandwidth");
        page.add(
            "p",
            "time = α + β × size, fitted by least squares of the relative error. A large residual \
             means that no one line holds, as when the protocol changes or a cache overflows.",
        );
        page.table(fits);
    }
    best(page, rows);
    Ok(())
}

fn fit_cells(name: &str, fit: &AlphaBeta, time: &Series, bandwidth: &Series) -> Cells {
    let largest = bandwidth.points.last().map(|point| point.1);
    vec![
        ("Collective", name.into()),
        ("On", time.name.clone()),
        ("α", seconds(fit.alpha)),
        ("1 / β, GB/s", shown((fit.beta > 0.0).then(|| 1e-9 / fit.beta), figure)),
        ("Points", time.points.len().to_string()),
        ("Residual", shown((time.points.len() > 2).then_some(fit.residual), percent)),
        ("Bus bandwidth at the largest size, GB/s", shown(largest, figure)),
    ]
}

fn best(page: &mut Page, rows: &[&Row]) {
    let sizes = groups(rows.iter().copied(), |row| (&row.case, row.ranks, row.size));
    let contested = sizes.into_iter().filter(|(_, rows)| rows.len() > 1);
    let cells = contested.filter_map(|((name, ranks, size), rows)| {
        let best = fastest(rows)?;
        Some(vec![
            ("Collective", name.clone()),
            ("Ranks", ranks.to_string()),
            ("Size", bytes(size as f64)),
            ("Best", best.link()),
            ("Time", shown(best.seconds, seconds)),
        ])
    });
    let cells: Vec<_> = cells.collect();
    if !cells.is_empty() {
        page.folded_table("The best transport for each size", cells);
    }
}
