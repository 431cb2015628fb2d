//! The output of nccl-tests, column for column, since scripts parse it.

use headspan_engine::launch::Gpu;
use headspan_tools::collective_bench::{Collective, Measurement, Row, Step, Summary, Sweep};

use super::args::{OPS, TYPES, name_of};

const COLUMNS: &str = "\
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)
";

/// A rank's line in the list of devices.
pub(super) fn rank(rank: usize, pid: u32, host: &str, gpu: Option<&Gpu>) -> String {
    let device = gpu.map_or(" 0 [0000:00:00] CPU".into(), |gpu| {
        let (card, [domain, bus, slot]) = (gpu.device.card(), gpu.device.card().pci_address);
        format!("{:2} [{domain:04x}:{bus:02x}:{slot:02x}] {}", card.ordinal, card.name)
    });
    format!("#  Rank {rank:2} Group  0 Pid {pid:6} on {host:>10} device {device}\n")
}

pub(super) fn opening(sweep: &Sweep, comm: &str, ranks: &[String]) -> String {
    let Sweep { collective, min_bytes, max_bytes, warmups, iterations, batch, checks, .. } = sweep;
    let step = match sweep.step {
        Step::Bytes(bytes) => format!("{bytes}(bytes)"),
        Step::Factor(factor) => format!("{factor}(factor)"),
    };
    format!(
        "# headspan version {} comm={comm}\n\
         # Collective test starting: {collective}_perf\n\
         # nThread 1 nGpus 1 minBytes {min_bytes} maxBytes {max_bytes} step: {step} \
         warmup iters: {warmups} iters: {iterations} agg iters: {batch} validation: {checks} \
         graph: 0 unalign: 0\n\
         #\n# Using devices\n{}#\n{COLUMNS}",
        env!("CARGO_PKG_VERSION"),
        ranks.concat()
    )
}

pub(super) fn row(collective: Collective, row: &Row) -> String {
    let Row { size, count, .. } = row;
    let dtype = name_of(&TYPES, row.dtype);
    let op = match row.op {
        Some(op) => name_of(&OPS, op),
        None if collective == Collective::SendReceive => "sum",
        None => "none",
    };
    let root = row.root.map_or(-1, |root| root as i64);
    let results = [&row.out_of_place, &row.in_place].map(results).concat();
    format!("{size:12}  {count:12}  {dtype:>8}  {op:>6}  {root:6}{results}")
}

fn results(&Measurement { seconds, algbw, busbw, wrong, .. }: &Measurement) -> String {
    let (time, algbw, busbw) = (fitted(seconds * 1e6, 7), fitted(algbw, 6), fitted(busbw, 6));
    match wrong {
        Some(wrong) => format!("  {time}  {algbw}  {busbw}  {:>6}", significant(wrong as f64)),
        None => format!("  {time}  {algbw}  {busbw}    N/A"),
    }
}

pub(super) fn closing(
    collective: Collective,
    summary: &Summary,
    fast_enough: Option<bool>,
) -> String {
    let verdict = |passed| if passed { "OK" } else { "FAILED" };
    format!(
        "# Out of bounds values : {} {}\n# Avg bus bandwidth    : {} {}\n#\n\
         # Collective test concluded: {collective}_perf\n",
        summary.failures,
        verdict(summary.failures == 0),
        significant(summary.mean_busbw),
        fast_enough.map_or("", verdict),
    )
}

/// With as many decimals, up to two, as fit in `width`.
fn fitted(value: f64, width: usize) -> String {
    let mut plain = (0..=2).rev().map(|decimals| format!("{value:width$.decimals$}"));
    plain.find(|text| text.len() <= width).unwrap_or_else(|| {
        let (digits, exponent) = scientific(value, width - "0.e+00".len());
        format!("{:>width$}", format!("{digits}e{exponent:+03}"))
    })
}

/// C's `%g`: six significant digits, without trailing zeros.
pub(super) fn significant(value: f64) -> String {
    let trimmed = |text: &str| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text.to_owned(),
    };
    match scientific(value, 5) {
        (_, exponent @ -4..6) => trimmed(&format!("{value:.0$}", (5 - exponent) as usize)),
        (digits, exponent) => format!("{}e{exponent:+03}", trimmed(&digits)),
    }
}

fn scientific(value: f64, decimals: usize) -> (String, i32) {
    let text = format!("{value:.decimals$e}");
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (digits.into(), exponent.parse().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_print_as_in_c() {
        let times = [696.8, 42603.0, 123_456.7, 12_345_678.0].map(|time| fitted(time, 7));
        assert_eq!(times, [" 696.80", "42603.0", " 123457", "1.2e+07"]);
        let averages = [0.0, 1.0, 45.123_456, 100_000.0, 999_999.7, 0.000_012_5].map(significant);
        assert_eq!(averages, ["0", "1", "45.1235", "100000", "1e+06", "1.25e-05"]);
    }
}
