//! The script of `cargo xtask dist`, on scripts that stand in for the command and the tests.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

/// Finds NCCL only on the loader's path, and a GPU unless `NO_GPU` is set.
const HEADSPAN: &str = r#"#!/bin/sh
case "$*" in
*--json) echo '{"nvrtc":{"found":"13.0"},"nccl":{"missing":"it was not found"}}' ;;
*) echo "looked in $LD_LIBRARY_PATH"; [ -z "$NO_GPU" ] ;;
esac"#;

/// A program with a test for each outcome.
const TESTS: &str = r#"#!/bin/sh
echo "kernel: $HEADSPAN_TEST_KERNEL"
case $4 in
*passes) echo 'test result: ok. 1 passed; 0 failed' ;;
*is_absent) echo 'test result: ok. 0 passed; 0 failed' ;;
*crashes) kill -SEGV $$ ;;
*hangs) sleep 600 ;;
*does_not_apply) exit 77 ;;
esac"#;

const LIST: [(&str, &str); 6] = [
    ("device", "crashes"),
    ("device", "hangs"),
    ("ops", "is_absent"),
    ("flash", "a::cases::passes"),
    ("hopper", "does_not_apply"),
    ("model", "passes"),
];

struct Kit(TempDir);

impl Kit {
    fn new() -> Self {
        let kit = Self(tempfile::Builder::new().prefix("a kit").tempdir().unwrap());
        let link = format!("'{}/link'", kit.0.path().display());
        kit.write("test-gpu", &include_str!("../src/dist/test-gpu.sh").replace("@LINK@", &link));
        kit.write("headspan", HEADSPAN);
        kit.write("tests", TESTS);
        kit.write(
            "tests.tsv",
            &LIST.map(|(stage, name)| format!("{stage}\tcrate\ttests\t{name}\n")).concat(),
        );
        kit.write("bin/python3", "#!/bin/sh\necho \"$PWD/site\"; echo \"| --- | $*\"");
        kit.write("bin/compute-sanitizer", "#!/bin/sh\necho \"$*\"; shift 6; exec \"$@\"");
        kit.write("site/nvidia/cu13/lib/libnvrtc.so.13", "");
        kit.write("site/nvidia/nccl/lib/libnccl.so.2", "");
        assert_eq!(kit.bash("tar -czf programs.tar.gz tests").0, 0);
        kit
    }

    fn write(&self, name: &str, text: &str) {
        let file = self.0.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        // By another process, since a file that this one had open for writing may not be run yet.
        let mut write = Command::new("sh");
        assert!(
            write
                .args(["-c", r#"printf %s "$1" >"$0""#])
                .arg(&file)
                .arg(text)
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// The status, and the output with single blanks.
    fn bash(&self, line: &str) -> (i32, String) {
        let output = Command::new("bash")
            .args(["-c", &format!("PATH=$PWD/bin:$PATH; unset LD_LIBRARY_PATH; {line}")])
            .current_dir(&self.0)
            .output()
            .unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        (output.status.code().unwrap(), text.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// The first column of the last run's table.
    fn results(&self) -> String {
        self.bash("grep ' s  ' logs/summary.txt | cut -c1-9").1
    }
}

#[test]
fn no_failure_hides_another() {
    let kit = Kit::new();
    let (status, output) = kit.bash("./test-gpu --limit 3");
    assert_eq!(kit.results(), "FAILED TIMED OUT FAILED ok skipped ok");
    assert!(status == 1 && output.ends_with("2 passed, 3 failed, 1 skipped"), "{output}");
    assert!(kit.bash("cat logs/flash-*.log").1.starts_with("kernel: flash"));
    assert_eq!(kit.bash("test -L link").0, 1);
}

#[test]
fn the_whole_run_has_a_limit_too() {
    let kit = Kit::new();
    assert_eq!(kit.bash("./test-gpu --total 2").0, 1);
    assert!(kit.results().ends_with("NOT RUN NOT RUN NOT RUN NOT RUN"));
}

#[test]
fn only_a_missing_library_is_taken_from_pip_and_without_a_gpu_nothing_runs() {
    let kit = Kit::new();
    let (status, output) = kit.bash("NO_GPU=1 ./test-gpu");
    let path = format!("looked in {}/site/nvidia/nccl/lib", kit.0.path().display());
    assert!(status == 1 && output.ends_with(&path), "{output}");
    assert_eq!(kit.bash("ls logs").1, "doctor.log");
}

#[test]
fn options_choose_a_stage_the_sanitizers_or_the_comparisons() {
    let kit = Kit::new();
    let (status, output) = kit.bash("./test-gpu --stage flash --sanitize");
    assert!(status == 0 && output.ends_with("3 passed, 0 failed, 0 skipped"), "{output}");
    let log = kit.bash("cat logs/flash-racecheck*").1;
    assert!(log.starts_with("--tool racecheck --report-api-errors no"), "{log}");

    let (status, output) = kit.bash("./test-gpu --compare --stage model");
    assert!(
        status == 0 && output.contains("model.py --headspan ./headspan --model qwen3-8b"),
        "{output}"
    );
    assert_eq!(kit.results(), "ok ok");

    for wrong in ["--stage none", "--stage", "--limit 0", "--total '$(x)'", "--fast"] {
        assert_eq!(kit.bash(&format!("./test-gpu {wrong}")).0, 2, "{wrong}");
    }
}
