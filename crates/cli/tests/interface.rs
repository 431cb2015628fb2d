//! What scripts rely on: the fields of `--json`, whole output files, and completions.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const SETUP: &str = "gke setup --stack tcpx --project my-project --region us-central1 \
    --cluster a3 --prefix a3 --output .";

/// Runs a line of bash in `folder`. `$MODEL` is a tiny model, and `$CASE` an input of `attend`.
fn bash(folder: &TempDir, line: &str) -> Output {
    let (here, program) = (Path::new(env!("CARGO_MANIFEST_DIR")), env!("CARGO_BIN_EXE_headspan"));
    let mut command = Command::new("bash");
    command.args(["-c", &format!("headspan() {{ \"$PROGRAM\" \"$@\"; }}; {line}")]);
    command.env("PROGRAM", program).env("HEADSPAN_MACHINE", "builtin");
    command.env("MODEL", here.join("../qwen3/tests/fixtures/qwen3-tied"));
    command.env("CASE", here.join("tests/fixtures/attend/plain.npz"));
    command.current_dir(folder).output().unwrap()
}

/// The keys at every depth.
fn keys(value: &Value) -> BTreeSet<&str> {
    match value {
        Value::Object(map) => {
            map.keys().map(|key| &**key).chain(map.values().flat_map(keys)).collect()
        }
        Value::Array(items) => items.iter().flat_map(keys).collect(),
        _ => BTreeSet::new(),
    }
}

#[test]
fn every_json_field_stays_and_is_in_the_manual() {
    const RAN: &str = "seconds ranks threads strategy algorithm isa gpu";
    const PROFILE: &str =
        "profile compute_seconds communication_seconds waiting_seconds bytes_sent";
    let commands: [(&str, &str, &[&str]); 10] = [
        (
            "headspan generate --model $MODEL --tokens 1 --max-tokens 1",
            "json",
            &[
                "prompt_tokens tokens text finish_reason cached_tokens prefill_seconds decode_seconds",
                "index choice drafted_tokens accepted_tokens",
            ],
        ),
        ("headspan logits --model $MODEL --tokens 1 --output a.npy", "json", &["shape seconds"]),
        (
            "headspan bench model --model $MODEL --seq-len 4 --decode 1 --profile",
            "json",
            &[
                RAN,
                PROFILE,
                "prefill_tokens_per_s decode_tokens_per_s peak_memory_bytes",
                "model seq_len decode batch weights kv_cache activations",
            ],
        ),
        ("headspan attend $CASE", "attention-files", &[RAN, "shape max_error passed"]),
        (
            "headspan bench attention --queries 4",
            "attention-files",
            &[
                RAN,
                "gflops max_error passed batch heads kv_heads queries keys head_dim value_dim dtype",
            ],
        ),
        (
            "headspan bench collective all_reduce -b 8 -e 8",
            "json",
            &[
                "collective comm ranks nodes size count type redop root time_us algbw busbw wrong in_place",
            ],
        ),
        (
            "CUDA_VISIBLE_DEVICES= headspan doctor",
            "json",
            &[
                "comm launcher mpi nvidia cuda nvrtc cublas nccl missing elements wrong advice ranks",
                "host node local_rank threads isa best_isa gpu cores allowed online per_core quota",
            ],
        ),
        (
            "headspan plan",
            "planning",
            &[
                "strategy grid algorithm ranks threads nodes auto recommended fits memory_bytes",
                "node_memory_bytes seconds prefill_seconds decode_seconds communication_seconds shares",
            ],
        ),
        ("echo | headspan gke check -", "gke", &["file line severity object path cause fix"]),
        (
            "echo 1048576 16384 float none -1 1 1 1 0 1 1 1 0 | headspan gke verify --stack tcpx -",
            "gke",
            &["passed stack rows failures warnings comparisons size busbw published_busbw percent"],
        ),
    ];
    let folder = tempfile::tempdir().unwrap();
    for (line, page, fields) in commands {
        let output = bash(&folder, &format!("{line} --json"));
        let first = serde_json::Deserializer::from_slice(&output.stdout).into_iter().next();
        let first: Value = first.unwrap_or_else(|| panic!("{line}: {output:?}")).unwrap();
        let mut actual = keys(&first);
        // Whether `doctor` finds one of NVIDIA's libraries depends on the machine.
        actual.remove("found");
        assert_eq!(actual, fields.iter().flat_map(|names| names.split(' ')).collect(), "{line}");

        let page = format!("{}/../../docs/{page}.md", env!("CARGO_MANIFEST_DIR"));
        let manual = fs::read_to_string(&page).unwrap();
        actual.retain(|name| !manual.contains(&format!("`{name}`")));
        assert!(actual.is_empty(), "{page} lacks {actual:?} of {line}");
    }
}

#[test]
fn a_disk_that_fills_leaves_the_old_files_and_no_new_one() {
    // Each of these writes more than the 3 KiB allowed, though `gke setup`'s smaller files fit.
    for (command, old) in [
        ("make-case --queries 99 --keys 99 --head-dim 8 --output old.bin", "old.bin"),
        ("logits --model $MODEL --tokens 1,2,3,4,5,6,7,8,9 --output old.npy", "old.npy"),
        ("bench model --model $MODEL --seq-len 4 --trace old.json", "old.json"),
        (&format!("{SETUP} --force"), "teardown.sh"),
    ] {
        // A write past the limit fails if the signal is ignored, and otherwise kills.
        for (trap, status) in [("trap '' XFSZ;", 1), ("", 128 + libc::SIGXFSZ)] {
            let folder = tempfile::tempdir().unwrap();
            let limits = format!("{trap} ulimit -c 0 -f 3");
            let output =
                bash(&folder, &format!("echo old >{old}; {limits}; headspan {command}; exit $?"));
            assert_eq!(output.status.code(), Some(status), "{command}: {output:?}");
            let names_the_file = String::from_utf8_lossy(&output.stderr).contains("cannot write /");
            assert_eq!(names_the_file, status == 1, "{command}: {output:?}");
            assert_eq!(fs::read_to_string(folder.path().join(old)).unwrap(), "old\n");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "{command}");
        }
    }
}

#[test]
fn only_standard_output_may_close_early() {
    let folder = tempfile::tempdir().unwrap();
    let make = "headspan make-case --queries 4096 --keys 1 --head-dim 64 --output pipe.bin";
    let cut = bash(&folder, &format!("mkfifo pipe.bin; head -c 1 pipe.bin & {make}"));
    assert_eq!(cut.status.code(), Some(1), "{cut:?}");

    let quiet = bash(&folder, "set -o pipefail; headspan completions bash | true");
    assert_eq!((quiet.status.code(), &quiet.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn bash_completes_commands_options_and_values() {
    let folder = tempfile::tempdir().unwrap();
    for (typed, expected) in [
        ("perp", "perplexity"),
        ("bench model --seq", "--seq-len"),
        ("attend --parallel-strategy head", "headwise"),
        ("gke job --stack tcp", "tcpx tcpxo"),
    ] {
        let line = format!(
            "source <(headspan completions bash); COMP_WORDS=(headspan {typed}); \
             COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _headspan headspan ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        let output = bash(&folder, &line);
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim_end(), expected, "{output:?}");
    }
}
