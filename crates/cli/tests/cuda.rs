//! `--device cuda` as a user runs it, with a GPU and without one.

use std::process::Command;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../qwen3/tests/fixtures/qwen3-tied");
const GENERATE: &str =
    "generate --tokens 1,2,3 --max-tokens 8 --temperature 0 --json --model MODEL";

/// The exit status, the output and the messages, with only these GPUs visible.
fn headspan(gpus: &str, words: &str) -> (Option<i32>, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_headspan"))
        .args(words.split(' ').map(|word| if word == "MODEL" { MODEL } else { word }))
        .env("CUDA_VISIBLE_DEVICES", gpus)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

#[test]
fn without_a_gpu_every_command_says_so() {
    for command in ["doctor", "bench collective all_reduce --comm nccl --ranks 2", GENERATE] {
        let (status, out, err) = headspan("", &format!("{command} --device cuda"));
        let causes = ["needs an NVIDIA GPU and its driver", "could not find a GPU"];
        assert!(causes.iter().any(|cause| err.contains(cause)), "{err}");
        assert_eq!((status, &*out), (Some(1), ""));
    }
    let (status, out, _) = headspan("", "doctor --json");
    let report: serde_json::Value = out.parse().unwrap();
    assert!(status == Some(0) && report["nvidia"]["cuda"]["missing"].is_string(), "{out}");
}

#[test]
fn what_only_the_cpu_has_is_refused_by_name() {
    for option in ["--weights q8", "--kv-cache q8", "--attention-algo standard"] {
        let (status, _, err) = headspan("", &format!("{GENERATE} --device cuda {option}"));
        assert!(
            status == Some(2) && err.contains(&format!("{option} is only for the CPU")),
            "{err}"
        );
    }
}

mod needs_gpu {
    use super::{GENERATE, headspan};

    fn output(words: &str) -> String {
        let (status, out, err) = headspan("0", words);
        assert_eq!(status, Some(0), "{out}{err}");
        out
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_reply_has_the_tokens_of_the_cpu() {
        let tokens = |options: &str| {
            let out = output(&format!("{GENERATE} --kv-cache f32 --activations f32{options}"));
            out.parse::<serde_json::Value>().unwrap()["tokens"].as_array().unwrap().clone()
        };
        assert_eq!(tokens(" --device cuda"), tokens(""));
        assert_eq!(tokens(" --device cuda --ranks 3"), tokens(""));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn threads_on_one_gpu_go_through_the_host_and_are_refused_nccl() {
        let doctor = output("doctor --device cuda --ranks 2");
        assert!(
            doctor.contains("over shm") && doctor.contains("2 ranks share its GPU"),
            "{doctor}"
        );
        let table = output("bench collective all_gather --device cuda --ranks 3 -b 1K -e 1M -f 32");
        assert!(
            table.contains("# Out of bounds values : 0 OK") && !table.contains("CPU"),
            "{table}"
        );

        let (status, _, err) = headspan("0", "doctor --device cuda --ranks 2 --comm nccl");
        assert!(status == Some(1) && err.contains("ranks 0 and 1 have the same GPU"), "{err}");
    }
}
