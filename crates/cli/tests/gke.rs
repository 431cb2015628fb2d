//! `headspan gke`: arguments, files, streams and exit statuses. The rules are tested in their crate.

use std::fs;
use std::io::{Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;

const JOB: &str =
    "gke job --stack tcpxo --nodes 2 --zone us-central1-c --image example.com/headspan:1";
const SETUP: &str = "gke setup --stack tcpx --project my-project --region us-central1 --cluster a3";
const ROW: &str = "536870912 8388608 float none -1 7101.7 75.60 70.87 0 7060.9 76.03 71.28 0\n";

fn command(line: &str, input: &[u8]) -> Command {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_headspan"));
    command.args(line.split(' ')).stdin(stdin);
    command
}

/// Asserts the exit status, and gives standard output and standard error.
#[track_caller]
fn expect(status: i32, command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[track_caller]
fn run(status: i32, line: &str, input: &str) -> (String, String) {
    expect(status, &mut command(line, input.as_bytes()))
}

#[test]
fn setup_writes_three_files_and_keeps_those_of_another_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let setup = |status, rest: &str| {
        expect(status, command(&format!("{SETUP} {rest}"), b"").current_dir(&folder))
    };
    assert!(setup(2, "--prefix $(id)").1.contains("invalid prefix"));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    let (listing, _) = setup(0, "--prefix one");
    assert_eq!(listing, "gke-setup/setup.sh\ngke-setup/networks.yaml\ngke-setup/teardown.sh\n");
    let teardown = folder.path().join("gke-setup/teardown.sh");
    assert_ne!(fs::metadata(&teardown).unwrap().permissions().mode() & 0o100, 0);
    setup(0, "--prefix one");
    assert!(setup(1, "--prefix two").1.contains("--force"));
    assert!(fs::read_to_string(&teardown).unwrap().contains("prefix='one'"));
    setup(0, "--prefix two --force");
    assert!(fs::read_to_string(&teardown).unwrap().contains("prefix='two'"));
}

#[test]
fn a_job_passes_the_check_in_utf8_and_in_utf16() {
    let (manifest, warnings) = run(0, JOB, "");
    assert_eq!(warnings, "");
    let windows = format!("\u{feff}{}", manifest.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [manifest.as_bytes(), &utf16] {
        let (report, _) = expect(0, &mut command("gke check -", bytes));
        assert_eq!(report, "<stdin>: checked MPIJob headspan for tcpxo, plugin v1.0.15\n");
    }
}

#[test]
fn a_jobs_command_may_leave_out_the_program() {
    let manifest = |rest: &str| run(0, &format!("{JOB} -- {rest}"), "").0;
    assert_eq!(manifest("gke check -"), manifest("headspan gke check -"));
    assert!(!manifest("nvidia-smi").contains("- headspan\n"));
    assert!(run(2, &format!("{JOB} --name Upper"), "").1.contains("invalid job name `Upper`"));
}

#[test]
fn findings_are_text_or_json_and_only_errors_fail() {
    let manifest = run(0, JOB, "").0;
    assert!(
        run(0, "gke check -", &manifest.replace("v1.0.21", "v1.0.17")).0.contains(": warning: ")
    );

    let faulty = manifest.replace("gpu: 8", "gpu: 4");
    let line = faulty.lines().position(|line| line.ends_with("gpu: 4")).unwrap() + 1;
    let (report, summary) = run(1, "gke check -", &faulty);
    assert!(report.contains(&format!("<stdin>:{line}: error: the GPU limit is `4`")), "{report}");
    assert_eq!(summary, "error: found 1 error and 0 warnings\n");
    let finding: Value = run(1, "gke check --json -", &faulty).0.parse().unwrap();
    assert_eq!((&finding["line"], &finding["severity"]), (&line.into(), &"error".into()));
    assert!(run(1, "gke check no-such.yaml", "").1.contains("cannot read no-such.yaml"));
}

#[test]
fn verify_sets_the_exit_status() {
    assert!(run(0, "gke verify --stack tcpx -", ROW).0.ends_with("PASSED\n"));
    assert!(run(1, "gke verify --stack tcpxo -", ROW).0.ends_with("FAILED\n"));
    let verdict: Value =
        run(0, "gke verify --stack tcpxo --min-percent 40 --json -", ROW).0.parse().unwrap();
    assert_eq!(verdict["comparisons"][0]["published_busbw"], 176.0);
    assert!(
        run(1, "gke verify --stack tcpx --min-size 1G -", ROW).0.contains("nothing to compare")
    );
    run(2, "gke verify --min-percent 0 -", ROW);
}

#[test]
fn a_closed_pipe_does_not_hide_a_failure() {
    for line in ["gke check -", "gke verify -"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        expect(1, command(line, b"").stdout(writer));
    }
}

#[test]
fn verify_reads_what_the_jobs_benchmark_prints() {
    // The job's own command, on 16 CPU ranks and cut short.
    let manifest = run(0, JOB, "").0;
    let items = manifest.lines().map(str::trim).skip_while(|line| *line != "- bench");
    let words: Vec<_> =
        items.map_while(|line| Some(line.strip_prefix("- ")?.trim_matches('"'))).collect();
    let local = [
        ("cuda", "cpu"),
        ("nccl", "shm --ranks 16"),
        ("-e 8192M", "-e 1M"),
        ("-w 5 -n 100", "-w 0 -n 1"),
    ];
    let bench = local.iter().fold(words.join(" "), |line, (from, to)| line.replace(from, to));
    let verify = |status, log: &str| -> Value {
        run(status, "gke verify --stack tcpxo --min-percent 1e-9 --json -", log).0.parse().unwrap()
    };

    let table = verify(1, &run(0, &bench, "").0);
    assert_eq!(table["comparisons"][0]["size"], 1 << 20);
    assert_eq!(table["failures"][0], "every rank ran on one host, so nothing crossed the network");

    let log = run(0, &format!("{bench} --json"), "").0;
    assert_eq!(verify(1, &log)["failures"][0], table["failures"][0]);
    let log = log.replace("\"nodes\":1", "\"nodes\":2");
    let first: Value = log.lines().next().unwrap().parse().unwrap();
    let compared = &verify(0, &log)["comparisons"][0];
    let measured =
        [&first["busbw"], &first["in_place"]["busbw"]].map(|busbw| busbw.as_f64().unwrap());
    assert!(
        measured
            .iter()
            .any(|busbw| (compared["busbw"].as_f64().unwrap() / busbw - 1.0).abs() < 1e-9)
    );
    let wrong = verify(1, &log.replacen("\"wrong\":0", "\"wrong\":1", 1));
    assert_eq!(wrong["failures"][0], "line 1 reports wrong results");

    let other = verify(1, &run(0, "bench collective alltoall --ranks 2 -b 1K -e 2K -f 2", "").0);
    assert_eq!(other["rows"], 2);
    assert!(other["failures"].to_string().contains("are for all_gather"), "{other}");
}
