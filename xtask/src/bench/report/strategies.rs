//! A model's prefill and decode under each strategy.

use anyhow::Result;

use super::scaling::{self, Curve};
use super::{counted, kernels};
use crate::bench::grouping::groups;
use crate::bench::html::Page;
use crate::bench::plot::Bars;
use crate::bench::row::{Row, Varies};

pub(super) fn section(page: &mut Page, rows: &[&Row]) -> Result<()> {
    let text = format!(
        "{}: a prefill of each length, and decoding after it. Each curve starts from one rank with \
         the same algorithm, and each further rank brings as many cores. The curve of threads \
         gives those cores to one rank instead. With the strategy data, each rank has a prompt of \
         its own. Shares of time cover prefill and decoding together.",
        rows[0].model
    );
    page.add("p", &text);
    let curves = scaling::curves(rows);
    let cases = groups(&curves, |curve| (&curve.last().case, curve.last().size));
    for ((case, size), curves) in cases {
        let (ranks, threads): (Vec<_>, Vec<_>) =
            curves.into_iter().partition(|curve| curve.varies == Varies::Ranks);
        for (link, mut curves) in groups(ranks, |curve| curve.last().link()) {
            let own: Vec<_> = threads.iter().filter(|it| it.last().link() == link).collect();
            // An emulated host has no curve of threads, so it borrows the whole machine's.
            curves.extend(if own.is_empty() { threads.iter().take(1).collect() } else { own });
            let of = if case == "decode" { "after" } else { "of" };
            let title = format!("{case} {of} {size} tokens ({link})");
            scaling::plots(page, "strategies", &title, &curves, curve_name)?;
        }
    }
    scaling::amdahl(page, &curves);
    let prefills = || rows.iter().copied().filter(|row| row.case == "prefill");
    scaling::shares(page, "strategies", prefills(), bar_name)?;
    memory(page, prefills())?;
    scaling::best(page, rows.iter().copied().filter(|row| row.batch == 1));
    Ok(())
}

/// At the longest length, where the cache and the scores count most.
fn memory<'a>(page: &mut Page, rows: impl Iterator<Item = &'a Row> + Clone) -> Result<()> {
    let longest = rows.clone().map(|row| row.size).max();
    let rows = rows.filter(|row| Some(row.size) == longest && row.varies != Some(Varies::Threads));
    page.add("h3", "Peak memory");
    page.add("p", "Of the largest process, which over shared memory holds all the ranks.");
    for (link, rows) in groups(rows, |row| row.link()) {
        let bar =
            |row: &&Row| Some((bar_name(row), vec![row.peak_memory_bytes? / f64::from(1 << 30)]));
        let chart = Bars {
            title: format!("Peak memory: {link}"),
            axis: "GiB",
            parts: Vec::new(),
            bars: rows.iter().filter_map(bar).collect(),
            ceiling: None,
        };
        page.plot(&format!("strategies {}", chart.title), &chart)?;
    }
    Ok(())
}

fn curve_name(curve: &Curve) -> String {
    let row = curve.last();
    let strategy = if curve.varies == Varies::Threads { "threads" } else { &row.strategy };
    format!("{strategy}, {}", kernels::algorithm(row))
}

fn bar_name(row: &Row) -> String {
    let (size, ranks) = (format!("{} tokens", row.size), counted(row.ranks, "rank"));
    let parts = [&*size, &ranks, &row.strategy, kernels::algorithm(row)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}
