//! `cargo xtask bench` and `cargo xtask hosts`, on a script that stands in for `headspan`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tempfile::TempDir;

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand-in.sh");
const HOST: &str = "=<script>alert(1)</script>&<b>";
const SMALL: &str = "bench attention --sizes 64 --ranks 2,3,4,8 --threads 1 --repeats 2";

type Row = HashMap<String, String>;

/// A folder to run in, which also holds the output.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// xtask with these `words`, on the stand-in.
    fn xtask(&self, words: &str) -> Command {
        let (task, rest) = words.split_once(' ').unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        command.args([task, "--headspan", STAND_IN]);
        if task == "bench" {
            command.args(["--out", "out"]);
        }
        command.args(rest.split(' ')).current_dir(&self.0).stdout(Stdio::piped());
        command.env("HEADSPAN_TOOLS", self.0.path()).env("HOST", HOST).stderr(Stdio::piped());
        command
    }

    fn rows(&self, case: &str) -> Vec<Row> {
        let mut reader = csv::Reader::from_path(self.path("out/results.csv")).unwrap();
        reader.deserialize().map(Result::unwrap).filter(|row: &Row| row["case"] == case).collect()
    }

    fn column(&self, case: &str, name: &str) -> Vec<String> {
        self.rows(case).iter().map(|row| row[name].clone()).collect()
    }

    /// Waits until the stand-in stalls, and returns its process.
    fn stalled(&self) -> Pid {
        wait_until(|| self.path("stalled").exists());
        Pid::from_raw(self.text("stalled").trim().parse().unwrap()).unwrap()
    }
}

fn wait_until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain");
        sleep(Duration::from_millis(50));
    }
}

fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn assert_fails_with(output: &Output, cause: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && errors.contains(cause), "{errors}");
}

fn send(child: Child, signal: Signal) -> Output {
    kill_process(Pid::from_child(&child), signal).unwrap();
    child.wait_with_output().unwrap()
}

/// The cells of every table, as one line of text for each row.
fn tables(html: &str) -> String {
    html.replace("</td>\n<td>", " | ").replace('\u{a0}', " ")
}

#[test]
fn the_report_finds_the_laws_that_the_stand_in_follows() {
    let folder = Folder::new();
    succeeds(&mut folder.xtask("bench --quick --repeats 1 --ranks 2,4,8 --threads 1 --comm shm"));
    let report = tables(&folder.text("out/report.html"));
    for line in [
        // Amdahl's law on the three points that fit four cores; the fourth would spoil it.
        "strong | 64 | ranks (shm) | rows | flash | 4 ranks × 1 thread | 2.50× | 62.5% | 20.0% | 5× | 3 | 0.0%",
        "all_gather | shm, 2 ranks | 10 µs | 2 | 8 | 0.0%",
        // The ceiling of f64 is half of the one that `plan` measured.
        "1 GFLOP/s | 25.0%",
        "1 GFLOP/s | 50.0%",
        "prefill | 128 | shm | 4 ranks × 1 thread | sequence",
        "shm | prefill | 128 | 2 ranks × 1 thread | headwise | 1.2 s | sequence | 600 ms | 100.0%",
        "shm | attention | 24 | 10.0% | 10.0%",
        "60.0% | 30.0% | 10.0%",
    ] {
        assert!(report.contains(line), "the report lacks {line}");
    }
    assert_eq!(folder.column("strong", "oversubscribed")[..4], ["false", "false", "false", "true"]);
    let plot = folder.text("out/plots/attention-speed-up-strong-scaling-over-ranks-shm.svg");
    for label in ["Ranks", "Speed-up", "ideal", "fit", "oversubscribed"] {
        assert!(plot.lines().any(|line| line == label), "the plot lacks {label}");
    }
}

#[test]
fn markup_stays_text_and_the_rows_alone_give_the_report() {
    let folder = Folder::new();
    succeeds(&mut folder.xtask("bench kernels --quick --repeats 1"));
    assert_eq!(folder.column("decode", "host")[0], format!("'{HOST}"));
    let report = folder.text("out/report.html");
    assert!(report.contains("<td>=&lt;script&gt;alert(1)&lt;/script&gt;&amp;&lt;b&gt;</td>"));

    let redraw = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        command.args(["bench", "--from", "results.csv"]).current_dir(folder.path("out"));
        fs::remove_file(folder.path("out/report.html")).unwrap();
        succeeds(&mut command);
        folder.text("out/report.html")
    };
    assert!(redraw() == report);
    // The processor's name also reaches the titles of plots.
    let processor = format!(",{},", folder.column("decode", "processor")[0]);
    let rows = folder.text("out/results.csv").replace(&processor, ",</text><script>,");
    fs::write(folder.path("out/results.csv"), rows).unwrap();
    let report = redraw();
    assert!(report.contains("thread, &lt;/text&gt;&lt;script&gt;") && !report.contains("<script"));
}

#[test]
fn the_rows_of_the_first_release_still_give_a_report() {
    let (folder, rows) = (Folder::new(), Path::new(STAND_IN).with_file_name("released.csv"));
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    succeeds(command.args(["bench", "--from"]).arg(rows).arg("--out").arg(folder.path("out")));
    let report = folder.text("out/report.html");
    assert!(report.contains("<svg") && report.contains("d4b50f6"), "{report}");
}

#[test]
fn a_point_that_fails_or_hangs_is_shown_and_the_sweep_goes_on() {
    let folder = Folder::new();
    let mut command = folder.xtask(&format!("{SMALL} --timeout 5"));
    let output =
        command.env("FAIL", "--queries=64 *--ranks=2").env("STALL", "--queries=192").output();
    assert_fails_with(&output.unwrap(), "2 of 10 rows failed");
    assert_eq!(folder.column("strong", "status"), ["ok", "failed", "ok", "ok", "ok"]);
    assert_eq!(folder.column("weak", "runs"), ["2", "2", "0", "2", "2"]);
    let report = folder.text("out/report.html");
    for text in ["FAILED", "rank &lt;1&gt; is out of memory", "stopped after 5 s"] {
        assert!(report.contains(text), "the report lacks {text}");
    }
    assert!(test_kill_process(folder.stalled()).is_err());
}

#[test]
fn an_interrupted_sweep_keeps_its_rows() {
    for signal in [Signal::INT, Signal::TERM] {
        let folder = Folder::new();
        let sweep = folder.xtask(SMALL).env("STALL", "--ranks=4").spawn().unwrap();
        let point = folder.stalled();
        let kept = ["ok", "ok", "ok", "not_run", "not_run"];
        assert_eq!(folder.column("strong", "status"), kept, "they are safe before the signal");
        assert_fails_with(&send(sweep, signal), "interrupted");
        assert_eq!(folder.column("strong", "status"), kept);
        assert!(folder.text("out/report.html").contains("7 of 10 rows were not run"));
        assert!(test_kill_process(point).is_err());
    }
}

#[test]
fn the_time_limit_ends_a_point_without_failing_it() {
    let folder = Folder::new();
    succeeds(folder.xtask(&format!("{SMALL} --time-limit 2")).env("STALL", "attention"));
    assert_eq!(folder.column("strong", "status"), ["not_run"; 5]);
}

#[test]
fn a_launcher_gets_its_words_and_the_rank_count() {
    let folder = Folder::new();
    let script = "echo \"$0 $1 $2\" >> launches; RANKS=$2; export RANKS; shift 2; exec \"$@\"";
    let mut command = folder.xtask("bench strategies --quick --sizes 8 --ranks 2 --threads 1");
    succeeds(command.args(["--launcher", &format!("sh -c '{script}' 'my hosts'")]));
    assert!(folder.text("launches").lines().any(|line| line == "my hosts -n 2"));
    assert!(folder.rows("decode").iter().all(|row| row["transport"] == "mpi"));
    // The stand-in is this fast only if the launcher told it of two ranks.
    assert!(tables(&folder.text("out/report.html")).contains("sequence | flash | 600 ms"));
}

#[test]
fn wrong_options_are_named() {
    let folder = Folder::new();
    for (words, cause) in [
        ("bench --ranks 0", "--ranks"),
        ("bench --sizes 64", "<STUDY>"),
        ("bench --rate 1gbit", "--hosts"),
        ("bench --hosts 2 --rate fast", "such as 2.5gbit"),
        ("bench collectives --ranks 1", "nothing to measure"),
    ] {
        assert_fails_with(&folder.xtask(words).output().unwrap(), cause);
    }
}

mod needs_netns_needs_mpi {
    use super::*;

    /// Hosts are pinned, so the stand-in has to name a core that this process may really use.
    fn on_hosts(folder: &Folder, words: &str) -> Command {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let (_, allowed) = status.split_once("Cpus_allowed_list:").unwrap();
        let mut command = folder.xtask(words);
        command.env("CORES", allowed.trim_start().split([',', '-', '\n']).next().unwrap());
        command
    }

    #[test]
    #[ignore = "needs network namespaces and mpirun"]
    fn each_host_has_its_own_name_and_a_limited_link() {
        let folder = Folder::new();
        let output = succeeds(&mut on_hosts(&folder, "hosts --hosts 2 --rate 100mbit -- describe"));
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines.len(), 2, "{output}");
        for (line, name) in lines.iter().zip(["host0 ", "host1 "]) {
            assert!(line.starts_with(name) && line.contains("rate 100Mbit"), "{output}");
        }
    }

    #[test]
    #[ignore = "needs network namespaces and mpirun"]
    fn nothing_is_left_after_an_interrupt() {
        let folder = Folder::new();
        let mut command = on_hosts(&folder, "bench collectives --quick --hosts 2");
        let sweep = command.env("STALL", "all_reduce").spawn().unwrap();
        let network_of = |process: &Path| fs::read_link(process.join("ns/net")).ok();
        let host = network_of(format!("/proc/{}", folder.stalled().as_raw_nonzero()).as_ref());
        assert!(host.is_some() && host != network_of("/proc/self".as_ref()));

        assert_fails_with(&send(sweep, Signal::INT), "interrupted");
        let processes = || fs::read_dir("/proc").unwrap().flatten();
        wait_until(|| processes().all(|process| network_of(&process.path()) != host));
        assert!(folder.text("out/report.html").contains("The 1 Gbit/s link is emulated"));
    }
}
