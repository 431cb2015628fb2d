//! The ladder of kernels, against the ceilings and the peer.

use anyhow::Result;

use super::{counted, rate};
use crate::bench::grouping::groups;
use crate::bench::html::Page;
use crate::bench::plot::Bars;
use crate::bench::row::{FLASH, Row};
use crate::bench::units::{percent, seconds, shown, times};

pub(super) fn section(page: &mut Page, rows: &[&Row]) -> Result<()> {
    page.add(
        "p",
        "Unmasked attention with 8 heads of width 128, on one rank. Prefill stands against the \
         FMA ceiling of the best instruction set, which is halved for f64 and which a bf16 dot \
         product can pass. Decode stands against the ceiling of reads from memory.",
    );
    if rows.iter().all(|row| row.ceiling.is_none()) {
        page.warn("The machine's ceilings were not measured.");
    }
    if !rows.iter().any(|row| is_peer(row)) {
        page.add("p", "PyTorch was not timed: `cargo xtask setup --peers` installs it for CPUs.");
    }
    let cases = groups(rows.iter().copied(), |row| (&row.case, row.size, row.threads));
    for ((case, size, threads), rows) in cases {
        let (is_decode, threads) = (case == "decode", counted(threads, "thread"));
        let work = match is_decode {
            true => format!("Decode on {size} keys"),
            false => format!("Prefill of {size} tokens"),
        };
        page.add("h3", &format!("{work}, {threads}"));
        // Decode has one kernel for each type, so the types share a chart.
        let charts = groups(rows.iter().copied(), |row| if is_decode { "" } else { &row.dtype });
        for (dtype, rows) in charts {
            let bar = |row: &&Row| {
                let (rate, colour) = (row.rate.unwrap_or(0.0), usize::from(is_peer(row)));
                let parts = (0..2).map(|part| if part == colour { rate } else { 0.0 });
                (format!("{}, {}", name(row), row.dtype), parts.collect())
            };
            let has_peer = rows.iter().any(|row| is_peer(row));
            let chart = Bars {
                title: format!("{work}, {threads}, {}", rows[0].processor),
                axis: if is_decode { "GB/s of keys and values" } else { "GFLOP/s" },
                parts: ["Headspan", "PyTorch"][..1 + usize::from(has_peer)].to_vec(),
                bars: rows.iter().map(bar).collect(),
                ceiling: rows[0].ceiling,
            };
            page.plot(&format!("kernels {case} {size} {dtype} {threads}"), &chart)?;
        }
        table(page, &rows);
    }
    Ok(())
}

/// The top rung of each type.
fn table(page: &mut Page, rows: &[&Row]) {
    let types = groups(rows.iter().copied(), |row| &row.dtype);
    page.table(types.into_iter().filter_map(|(dtype, rows)| {
        let best = super::fastest(rows.iter().copied().filter(|row| !is_peer(row)))?;
        let against = |is_other: fn(&Row) -> bool| {
            let other = rows.iter().find(|row| is_other(row))?;
            Some(other.seconds? / best.seconds?)
        };
        Some(vec![
            ("Type", dtype.clone()),
            ("Fastest kernel", name(best)),
            ("Time", shown(best.seconds, seconds)),
            ("Spread", shown(best.spread, percent)),
            ("Rate", rate(best)),
            ("Of the ceiling", shown(best.rate.zip(best.ceiling).map(|(a, b)| a / b), percent)),
            ("Against serial", shown(against(|row| row.algorithm == "serial"), times)),
            ("Against PyTorch", shown(against(is_peer), times)),
            ("Error", shown(best.error, |error| format!("{error:.1e}"))),
        ])
    }));
}

fn is_peer(row: &Row) -> bool {
    row.program == "pytorch"
}

/// The algorithm, as people call it.
pub(super) fn algorithm(row: &Row) -> &str {
    if row.algorithm == FLASH { "flash" } else { &row.algorithm }
}

pub(super) fn name(row: &Row) -> String {
    match (algorithm(row), &*row.isa) {
        _ if is_peer(row) => "PyTorch".into(),
        (algorithm @ "", _) | (algorithm, "") => algorithm.into(),
        (algorithm, isa) => format!("{algorithm} on {isa}"),
    }
}
