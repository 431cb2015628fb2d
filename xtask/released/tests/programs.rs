//! The programs that were written against the first release, run on this checkout.

use std::fs;
use std::path::Path;
use std::process::Command;

use sha2::{Digest, Sha256};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).current_dir(ROOT).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn what_stands_for_the_release_is_never_edited() {
    for line in include_str!("../SHA256SUMS").lines() {
        let (recorded, file) = line.split_once("  ").unwrap();
        let digest = Sha256::digest(fs::read(Path::new(ROOT).join(file)).unwrap());
        assert!(format!("{digest:x}") == recorded, "{file} is frozen: mend what broke it instead");
    }
}

#[test]
fn attention_alone() {
    let output = output_of(env!("CARGO_BIN_EXE_outside-attention"), &[]);
    assert_eq!(output, "all 6400 results are right\n");
}

#[test]
fn collectives_alone() {
    assert_eq!(output_of(env!("CARGO_BIN_EXE_outside-collectives"), &[]), "all 3 ranks agree\n");
}

#[test]
fn a_model_on_home_made_back_ends() {
    let model = "crates/qwen3/tests/fixtures/qwen3-tied";
    let output = output_of(env!("CARGO_BIN_EXE_outside-toys"), &[model]);
    assert_eq!(output.matches("logits differ by at most").count(), 5, "{output}");
}

#[test]
#[ignore = "needs SmolLM2"]
fn the_engine_alone_needs_model() {
    let arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", "One, two, three,", "1"];
    assert_eq!(output_of(env!("CARGO_BIN_EXE_outside-reply"), &arguments), " four");
}
