//! Limits on memory and on time.

use std::io::Read;
use std::process::{Command, Output, Stdio};
use std::thread;
use std::time::Duration;

use crate::HEADSPAN;

/// Runs the command with these words under a `ulimit`.
fn limited(ulimit: &str, words: &str) -> Output {
    let script = format!("ulimit {ulimit}; exec \"$0\" {words} --threads 1");
    Command::new("sh")
        .args(["-c", &script, HEADSPAN])
        .env_remove("RUST_BACKTRACE")
        .output()
        .unwrap()
}

#[track_caller]
fn assert_refused(output: &Output, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(cause), "{output:?}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_model_beyond_a_ulimit_is_refused_before_it_loads() {
    for ulimit in ["-v 1000000", "-d 1000000"] {
        let output = limited(ulimit, "bench model --model qwen3-0.6b --seq-len 1");
        assert_refused(&output, "too large for memory");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn an_allocation_that_nobody_counted_is_no_abort() {
    let list = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&list, "- a\n".repeat(1_500_000)).unwrap();
    let output = Command::new("sh")
        .args(["-c", "ulimit -d 40000; exec \"$0\" gke check \"$1\"", HEADSPAN])
        .arg(list.path())
        .env_remove("RUST_BACKTRACE")
        .output();
    assert_refused(&output.unwrap(), "out of memory: raise the limit");
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct"]
fn needs_model_uneven_loading_and_a_slow_reader_are_no_stall() {
    let tokens: Vec<_> = (0..100).map(|token| token.to_string()).collect();
    let mut logits = Command::new(HEADSPAN)
        .args(["logits", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--ranks", "2"])
        .args(["--parallel-strategy", "headwise", "--shares", "50,1", "--timeout", "1"])
        .args(["--output", "/dev/stdout", "--tokens", &tokens.join(",")])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut pipe, mut bytes) = (logits.stdout.take().unwrap(), vec![0; 1 << 16]);
    pipe.read_exact(&mut bytes).unwrap();
    thread::sleep(Duration::from_secs(3));
    pipe.read_to_end(&mut bytes).unwrap();
    assert!(logits.wait().unwrap().success());
    assert!(bytes.len() > 100 * 49152 * 4);
}
