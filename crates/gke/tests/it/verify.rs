use headspan_gke::{Stack, Verdict, Verifier};
use proptest::prelude::*;

use crate::support::{damage, edit, seeded};

/// Two of Google's TCPXO figures in the frame of nccl-tests.
const LOG: &str = "\
# Collective test starting: all_gather_perf
# nThread 1 nGpus 1 minBytes 128 maxBytes 536870912 step: 2(factor) warmup iters: 5 iters: 100 agg iters: 1 validation: 1 graph: 0
#
# Using devices
#  Rank  0 Group  0 Pid     41 on   worker-0 device  0 [0000:04:00] NVIDIA H100 80GB HBM3
#  Rank 15 Group  0 Pid     48 on   worker-1 device  7 [0000:8c:00] NVIDIA H100 80GB HBM3
worker-0:41:90 [0] NCCL INFO Using network FasTrak
#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)
           0             0     float    none      -1     0.17    0.00    0.00       0     0.17    0.00    0.00       0
     1048576         16384     float    none      -1    315.1    3.33    3.12       0    314.1    3.34    3.13       0
   536870912       8388608     float    none      -1   2859.7  187.74  176.00       0   2852.6  188.20  176.44       0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 59.78
";

fn verify_as(stack: Option<Stack>, log: &str) -> Verdict {
    let mut verifier = Verifier::default();
    verifier.stack = stack;
    verifier.verify(log).unwrap()
}

fn verify(log: &str) -> Verdict {
    verify_as(None, log)
}

#[track_caller]
fn assert_fails(verdict: &Verdict, words: &str) {
    assert!(
        !verdict.passed && verdict.failures.iter().any(|failure| failure.contains(words)),
        "{verdict}"
    );
}

#[test]
fn the_published_figures_pass_at_a_hundred_percent() {
    assert_eq!(
        verify(LOG).to_string(),
        "\
all_gather on 16 ranks over tcpxo, bus bandwidth in GB/s
     size  measured  published   share
    1 MiB      3.12       3.12  100.0%
  512 MiB    176.00     176.00  100.0%
PASSED"
    );
    let tcpx = verify_as(
        Some(Stack::Tcpx),
        "536870912 8388608 float none -1 7101.7 75.60 70.87 0 7060.9 76.03 71.28 0",
    );
    assert!(tcpx.passed && tcpx.warnings[0].contains("NCCL_DEBUG=INFO"));
    assert_eq!((tcpx.comparisons[0].published_busbw, tcpx.comparisons[0].percent), (70.87, 100.0));
    assert_eq!(verify(&edit(LOG, "FasTrak", "GPUDirectTCPX_v7")).stack, Some(Stack::Tcpx));
}

#[test]
fn every_large_size_must_reach_the_mark_in_both_columns() {
    for enough in ["140.80", "140.81"] {
        assert!(verify(&edit(LOG, "176.00", enough)).passed, "{enough}");
    }
    for (figure, slow) in
        [("176.00", "140.79"), ("176.44", "141.1"), ("176.00", "nan"), ("176.00", "inf")]
    {
        assert_fails(&verify(&edit(LOG, figure, slow)), "1 of 2 sizes are below 80%");
    }
    let mut verifier = Verifier::default();
    verifier.min_size = 2 << 20;
    assert!(verifier.verify(&edit(LOG, "3.12", "2")).unwrap().passed);
    verifier.min_percent = 101.0;
    assert!(!verifier.verify(LOG).unwrap().passed);
    for percent in [0.0, -1.0, f64::NAN] {
        verifier.min_percent = percent;
        assert!(verifier.verify(LOG).is_err());
    }
}

#[test]
fn a_slow_small_size_only_warns_unless_it_is_the_largest_or_was_asked_for() {
    let log = edit(LOG, "3.12", "2.18");
    let verdict = verify(&log);
    assert!(verdict.passed && verdict.warnings[0].contains("under 512 MiB"), "{verdict}");
    assert_fails(&verify(&edit(&log, "536870912       8388608", "0 0")), "1 MiB reaches 69.9%");
    let mut verifier = Verifier::default();
    verifier.min_size = 0;
    assert!(!verifier.verify(&log).unwrap().passed);
}

#[test]
fn a_fast_run_still_fails_on_a_fault() {
    let cases = [
        (
            "FasTrak\n",
            "FasTrak\nworker-1:48:91 [7] NCCL INFO Using network Socket\n",
            "plain sockets",
        ),
        ("FasTrak", "IB", "not GPUDirect"),
        ("176.44       0", "176.44       3", "line 14 reports wrong"),
        ("0.00       0", "0.00   1e+06", "line 12 reports wrong"),
        ("0 OK", "2 FAILED", "line 15 reports wrong"),
        ("# Avg", "worker-1: Test NCCL failure common.cu:1\n# Avg", "line 16 reports a failure"),
        ("# Avg", "# ", "did not finish"),
        ("188.20  176.44       0", "188.20", "line 14 is cut off"),
        ("worker-1", "worker-0", "one host"),
    ];
    for (from, to, words) in cases {
        assert_fails(&verify(&edit(LOG, from, to)), words);
    }
    assert_fails(&verify_as(Some(Stack::Tcpx), LOG), "not that of tcpx");
}

#[test]
fn a_log_with_nothing_comparable_never_passes() {
    let resized = |count: &str, large: &str| {
        edit(&edit(LOG, "1048576         16384", count), "536870912       8388608", large)
    };
    let unnamed = edit(LOG, "Collective test starting", "");
    let cases = [
        (String::new(), "no result rows"),
        ("# Avg bus bandwidth    : 176".into(), "no result rows"),
        (edit(LOG, "all_gather", "alltoall"), "for all_gather"),
        (unnamed.replace("none", "sum"), "for all_gather"),
        (unnamed.replace("       0\n", "     N/A\n"), "for all_gather"),
        (resized("1048576 32768", "536870912 16777216"), "this run has 8"),
        (resized("1024 16", "3145728 49152"), "no size"),
        (edit(LOG, "Using network", ""), "give the stack"),
    ];
    for (log, words) in cases {
        assert_fails(&verify(&log), words);
    }
}

#[test]
fn unverified_results_pass_with_a_warning() {
    let verdict = verify(
        &LOG.replace("       0   2852", "     N/A   2852").replace("       0\n", "     N/A\n"),
    );
    assert!(verdict.passed && verdict.warnings[0].contains("not verified"), "{verdict}");
}

#[test]
fn prefixes_and_nccls_own_lines_change_nothing() {
    let prefixed =
        |prefix: &str| LOG.lines().map(|line| format!("{prefix}{line}\n")).collect::<String>();
    let noise =
        "worker-1:48:91 [7] NCCL INFO Channel 00/0 : 15[7] -> 0[0] [send] via NET/FasTrak/7\n";
    let logs = [
        format!("\u{feff}{}", LOG.replace('\n', "\r\n")),
        prefixed("[pod/headspan-launcher-x7k2p/launcher] "),
        prefixed("[pod/a/b] 2026-01-02T03:04:05.678901234Z "),
        prefixed("[1,0]<stdout>:"),
        prefixed("[mpirun-a-1@1,0]<stdout>: "),
        prefixed("\u{1b}[0;32m"),
        prefixed(" 0: "),
        prefixed("worker-0  | "),
        prefixed("2026-01-02T03:04:05.678901234Z stdout F "),
        prefixed("Jan  2 03:04:05 node-1 launcher[41]: "),
        prefixed("(train pid=41, ip=192.0.2.1) 7 "),
        prefixed("INFO:root:"),
        LOG.lines().map(|line| format!("{}\n", serde_json::json!({ "log": line }))).collect(),
        LOG.lines().map(|line| format!("  \"textPayload\": {line:?},\n")).collect(),
        LOG.lines().map(|line| format!("textPayload: '{line}'\n")).collect(),
        edit(LOG, "   2852.6", &format!("{noise}   2852.6")).replace('\n', "\npod a 0: "),
        LOG.replace('\n', &format!("\n{noise}")),
        edit(LOG, "   2859.7", &format!("{noise}{noise}   2859.7")),
        edit(LOG, "   2852.6", &format!("{noise}   2852.6")),
        edit(LOG, "176.44       0", &format!("176.44       0{noise}")),
        edit(LOG, "   536870912 ", "8 more processes have sent a message\n   536870912 "),
        edit(LOG, "#wrong\n", "#wrong Warning: Permanently added a host\n"),
        // Older releases.
        LOG.replace("   redop    root", "")
            .replace("    none      -1", "")
            .replace("#wrong", "error")
            .replace("       0\n", " 0e+00\n"),
        // `-S 1`.
        edit(LOG, "#wrong\n", "#wrong timestamp\n")
            .replace("       0\n", " 0 2026-01-02 03:04:05\n"),
    ];
    for log in logs {
        assert_eq!(verify(&log), verify(LOG), "{log}");
    }
}

#[test]
fn a_json_log_fails_when_it_is_cut_off_or_from_one_node() {
    let row = r#"{"algbw":188,"busbw":176,"collective":"all_gather","nodes":2,"ranks":16,"size":536870912,"wrong":0}"#;
    let verify = |log: &str| verify_as(Some(Stack::Tcpxo), log);
    assert!(verify(&format!("{row}\n{{\"another\": \"program\n")).passed);
    assert_fails(&verify(&format!("{row}\n{}", &row[..20])), "line 2 is cut off");
    assert_fails(&verify(&edit(row, r#""nodes":2"#, r#""nodes":1"#)), "one host");
}

#[test]
fn a_very_long_line_is_searched_for_failures_but_is_no_row() {
    let long = format!("1 1 float {}", "1 ".repeat(10_000));
    assert_eq!(verify(&format!("{LOG}{long}")), verify(LOG));
    assert_fails(&verify(&format!("{LOG}{long} Test timeout")), "line 17 reports a failure");
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_log_never_panics(
        edits in prop::collection::vec((any::<usize>(), 0..20_usize, "([-0-9.#\\[\\]{: \né\u{1b}]|NCCL INFO|N/A|9{20}){0,5}"), 1..6),
    ) {
        let verdict = verify(&damage(LOG, &edits));
        prop_assert!(!verdict.passed || !verdict.comparisons.is_empty());
    }
}
