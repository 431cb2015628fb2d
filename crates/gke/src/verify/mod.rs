//! Judges an all-gather log against Google's published runs.

mod line;
mod log;

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::stack::PUBLISHED_RANKS;
use crate::{Error, Result, Stack};
use log::{Log, Row};

const MEBIBYTE: u64 = 1 << 20;
/// Below this, latency has a part in the figures, and Google's own runs differ by a third.
const JUDGED_FROM: u64 = 512 * MEBIBYTE;

/// Compares the output of nccl-tests or `headspan bench collective` with Google's figures.
///
/// Google publishes an all-gather on 16 ranks and two nodes, at powers of two up to 512 MiB for
/// TCPX and 8 GiB for TCPXO. Both the out-of-place and the in-place column are judged. Averages
/// depend on the sweep, and are never compared.
///
/// A log fails if it is slow at a judged size, has wrong results, shows any network but the
/// stack's, shows a crash, a cut-off run or a single host, or has nothing comparable. It gets a
/// warning if it is slow at a smaller size, names no network, was run with `-c 0`, or stops below
/// 128 MiB.
///
/// Lines may have any prefix, or lie in a log collector's JSON. The output of `--json` is read too,
/// but it has no closing line, so it cannot show a run that stopped between two sizes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Verifier {
    /// The stack. By default NCCL's `Using network` line tells.
    pub stack: Option<Stack>,
    /// The share of the published bandwidth, in percent, that every judged size must reach.
    pub min_percent: f64,
    /// The smallest size to compare, in bytes. Below 1 MiB, latency is all that is measured, and nothing is compared.
    ///
    /// At its default, only the sizes from 512 MiB up, or else the log's largest, are judged, and a
    /// slow smaller one is a warning. Any other value has every compared size judged.
    pub min_size: u64,
}

impl Default for Verifier {
    fn default() -> Self {
        Self { stack: None, min_percent: 80.0, min_size: MEBIBYTE }
    }
}

/// One size of the log, beside Google's figure for it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The size in bytes.
    pub size: u64,
    /// The log's bus bandwidth in GB/s: out of place or in place, whichever compares worse.
    pub busbw: f64,
    /// Google's, for the same column.
    pub published_busbw: f64,
    /// The first as a percentage of the second.
    pub percent: f64,
    /// Whether that is enough.
    pub passed: bool,
}

/// The outcome of [`Verifier::verify`]. It displays as a table and its reasons.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether there is no failure. A log with nothing to compare has one.
    pub passed: bool,
    /// The stack, where it was given or the log tells.
    pub stack: Option<Stack>,
    /// How many result rows the log has, comparable or not.
    pub rows: usize,
    /// The rows that Google has a figure for.
    pub comparisons: Vec<Comparison>,
    /// Why it failed.
    pub failures: Vec<String>,
    /// What the log leaves open.
    pub warnings: Vec<String>,
}

impl Verifier {
    /// Judges a log. The error is for the options alone: a bad log is a failed [`Verdict`].
    pub fn verify(&self, text: &str) -> Result<Verdict> {
        let is_share = self.min_percent.is_finite() && self.min_percent > 0.0;
        Error::require(
            is_share,
            "percentage",
            &self.min_percent.to_string(),
            "it must be above 0",
        )?;
        let log = Log::read(text);
        let stack = self.stack.or_else(|| log.networks.iter().find_map(|name| stack_of(name)));
        let mut comparisons: Vec<_> = stack
            .iter()
            .flat_map(|&stack| log.rows.iter().filter_map(move |row| self.compare(row, stack)))
            .collect();

        let pardoned = self.pardon_small_sizes(&mut comparisons);
        let mut failures = faults(&log, stack);
        let slow: Vec<_> = comparisons.iter().filter(|comparison| !comparison.passed).collect();
        if let Some(worst) = slow.iter().min_by(|a, b| a.percent.total_cmp(&b.percent)) {
            failures.push(format!(
                "{} of {} sizes are below {}% of the published bandwidth; {} MiB reaches {:.1}%",
                slow.len(),
                comparisons.len(),
                self.min_percent,
                worst.size / MEBIBYTE,
                worst.percent
            ));
        }
        if comparisons.is_empty() {
            failures.push(format!("nothing to compare: {}", self.why_incomparable(&log, stack)));
        }
        let mut warnings =
            if comparisons.is_empty() { Vec::new() } else { doubts(&log, &comparisons) };
        warnings.extend(pardoned);
        Ok(Verdict {
            passed: failures.is_empty(),
            stack,
            rows: log.rows.len(),
            comparisons,
            failures,
            warnings,
        })
    }

    /// Passes the slow sizes that are too small to judge by, and gives a warning about them.
    fn pardon_small_sizes(&self, comparisons: &mut [Comparison]) -> Option<String> {
        let largest = comparisons.iter().map(|comparison| comparison.size).max()?;
        let judged_from = (self.min_size == MEBIBYTE).then_some(largest.min(JUDGED_FROM))?;
        let slow = comparisons.iter_mut().filter(|it| !it.passed && it.size < judged_from);
        let count = slow.map(|comparison| comparison.passed = true).count();
        (count > 0).then(|| {
            let (percent, size) = (self.min_percent, judged_from / MEBIBYTE);
            format!(
                "{count} of the sizes under {size} MiB, where latency counts, are below {percent}%"
            )
        })
    }

    fn compare(&self, row: &Row, stack: Stack) -> Option<Comparison> {
        if row.all_gather_ranks != Some(PUBLISHED_RANKS) || row.size < self.min_size {
            return None;
        }
        let &(_, out_of_place, in_place) =
            stack.facts().all_gather.iter().find(|(size, ..)| size * MEBIBYTE == row.size)?;
        let compared =
            row.busbw.into_iter().zip([out_of_place, in_place]).filter_map(|(busbw, published)| {
                // NaN and infinity are no measurement.
                let busbw = busbw.map(|busbw| if busbw.is_finite() { busbw } else { 0.0 })?;
                let percent = 100.0 * (busbw / published);
                Some(Comparison {
                    size: row.size,
                    busbw,
                    published_busbw: published,
                    percent,
                    passed: percent >= self.min_percent,
                })
            });
        compared.min_by(|a, b| a.percent.total_cmp(&b.percent))
    }

    fn why_incomparable(&self, log: &Log, stack: Option<Stack>) -> String {
        let ranks: BTreeSet<_> = log.rows.iter().filter_map(|row| row.all_gather_ranks).collect();
        match (ranks.first(), stack) {
            _ if log.rows.is_empty() => "the log has no result rows".into(),
            (None, _) => "the published figures are for all_gather, and these rows are not".into(),
            (Some(count), _) if !ranks.contains(&PUBLISHED_RANKS) => {
                format!(
                    "the published figures are for {PUBLISHED_RANKS} ranks on 2 nodes, and this run has {count}"
                )
            }
            (_, None) => {
                "the log names no GPUDirect network; give the stack, or run with NCCL_DEBUG=INFO"
                    .into()
            }
            (_, Some(stack)) => {
                let largest = stack.facts().all_gather.last().map_or(0, |&(size, ..)| size);
                let smallest = self.min_size.div_ceil(MEBIBYTE).max(1);
                format!("no size is a power of two from {smallest} MiB to {largest} MiB")
            }
        }
    }
}

fn stack_of(network: &str) -> Option<Stack> {
    Stack::all().find(|stack| network.starts_with(stack.facts().nccl_network))
}

/// What fails a run at any speed.
fn faults(log: &Log, stack: Option<Stack>) -> Vec<String> {
    let foreign = log.networks.iter().filter(|name| stack.is_none() || stack_of(name) != stack);
    let mut faults: Vec<_> = foreign
        .map(|name| match (name.as_str(), stack) {
            ("Socket", _) => {
                "NCCL fell back to plain sockets: run `headspan gke check` on the manifest".into()
            }
            (_, Some(stack)) => {
                format!("NCCL used the network {name}, which is not that of {stack}")
            }
            (_, None) => format!("NCCL used the network {name}, which is not GPUDirect"),
        })
        .collect();
    let wrong = log.rows.iter().find(|row| row.wrong == Some(true)).map(|row| row.line);
    faults.extend(
        wrong.or(log.out_of_bounds).map(|line| format!("line {line} reports wrong results")),
    );
    faults.extend(
        log.crash.as_ref().map(|(line, text)| format!("line {line} reports a failure: {text}")),
    );
    faults.extend(log.damaged.map(|line| format!("the row on line {line} is cut off or garbled")));
    if log.started > log.finished {
        faults.push("the run did not finish: its `Avg bus bandwidth` line is missing".into());
    }
    if log.hosts.len() == 1 || log.on_one_node {
        faults.push("every rank ran on one host, so nothing crossed the network".into());
    }
    faults
}

/// What a passing log still does not show.
fn doubts(log: &Log, comparisons: &[Comparison]) -> Vec<String> {
    /// From here up, Google's own runs reach more than half of their peak.
    const BANDWIDTH_BOUND: u64 = 128 * MEBIBYTE;
    let doubts = [
        (
            log.networks.is_empty(),
            "NCCL does not name its network: run with NCCL_DEBUG=INFO to rule out sockets",
        ),
        (
            log.rows.iter().any(|row| row.wrong.is_none()),
            "the results were not verified: run with `-c 1`",
        ),
        (
            comparisons.iter().all(|comparison| comparison.size < BANDWIDTH_BOUND),
            "below 128 MiB latency hides the bandwidth: run up to 512 MiB",
        ),
    ];
    doubts.into_iter().filter(|&(holds, _)| holds).map(|(_, text)| text.to_owned()).collect()
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(stack) = self.stack.filter(|_| !self.comparisons.is_empty()) {
            writeln!(
                f,
                "all_gather on {PUBLISHED_RANKS} ranks over {stack}, bus bandwidth in GB/s"
            )?;
            writeln!(f, "{:>9} {:>9} {:>10} {:>7}", "size", "measured", "published", "share")?;
        }
        for Comparison { size, busbw, published_busbw, percent, passed } in &self.comparisons {
            let mark = if *passed { "" } else { "  too slow" };
            writeln!(
                f,
                "{:>5} MiB {busbw:>9.2} {published_busbw:>10.2} {percent:>6.1}%{mark}",
                size / MEBIBYTE
            )?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        self.failures.iter().try_for_each(|failure| writeln!(f, "failure: {failure}"))?;
        f.write_str(if self.passed { "PASSED" } else { "FAILED" })
    }
}
