//! `generate`: its prompts, and the options of a request.

use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// A folder to work in that holds a model, each of whose tokens is a printable ASCII character.
fn talking_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../qwen3/tests/fixtures/qwen3-tied");
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture.join(file), folder.path().join(file)).unwrap();
    }
    let letters = (' '..='~').chain(['\n']).zip(0..);
    let vocabulary: Map<_, _> = letters.map(|(letter, id)| (letter.into(), id.into())).collect();
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    write(&folder, "tokenizer.json", json!({"model": model, "decoder": {"type": "Fuse"}}));
    write(&folder, "chat_template.jinja", "{% for m in messages %}{{ m.content }};{% endfor %}");
    folder
}

fn write(folder: &TempDir, name: &str, content: impl ToString) {
    fs::write(folder.path().join(name), content.to_string()).unwrap();
}

fn command(folder: &TempDir, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_headspan"));
    command.args(["generate", "--threads", "1", "--model", "."]).args(words.split_whitespace());
    command.current_dir(folder.path()).env("HEADSPAN_MACHINE", "builtin").stdin(Stdio::null());
    command
}

fn message(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[track_caller]
fn records(folder: &TempDir, words: &str) -> Vec<Value> {
    let output = command(folder, words).output().unwrap();
    assert!(output.status.success(), "{}", message(&output));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

fn prompt(record: &Value) -> String {
    let ids = record["prompt_tokens"].as_array().unwrap().iter();
    ids.map(|id| char::from(b' ' + id.as_u64().unwrap() as u8)).collect()
}

#[test]
fn replies_come_in_the_order_of_the_command_line_with_their_index() {
    let folder = talking_model();
    write(&folder, "f.txt", "file\n");
    write(&folder, "system.txt", "\u{feff}system\r\n");
    let words = "--prompt-file f.txt one --prompt-file f.txt last --system-file system.txt";
    let replies = records(&folder, &format!("{words} --json --max-tokens 2 --choices 2"));
    assert_eq!(replies.len(), 8);
    for (place, reply) in replies.iter().enumerate() {
        assert_eq!(
            prompt(reply),
            format!("system;{};", ["file", "one", "file", "last"][place / 2])
        );
        assert_eq!([&reply["index"], &reply["choice"]], [place / 2, place % 2]);
    }
}

#[test]
fn input_that_no_option_reads_gets_a_warning() {
    let folder = talking_model();
    write(&folder, "document.txt", "A document.");
    for (words, warns) in [("Summarise", true), ("--prompt-file -", false)] {
        let document = fs::File::open(folder.path().join("document.txt")).unwrap();
        let output =
            command(&folder, words).arg("--max-tokens=1").stdin(document).output().unwrap();
        assert!(output.status.success());
        assert_eq!(message(&output).contains("--prompt-file -"), warns, "{}", message(&output));
    }
}

#[test]
fn a_refusal_names_its_prompt_or_its_option() {
    let (folder, long) = (talking_model(), "x".repeat(200));
    write(&folder, "long.txt", &long);
    write(&folder, "broken.json", "{");
    write(&folder, "unknown.json", json!({"type": "banana"}));
    for (words, status, cause) in [
        (
            "a --prompt-file long.txt b --context 99",
            1,
            "prompt 2 of 3, in long.txt: the prompt has 201",
        ),
        (&format!("a {long} --cache-memory 32K"), 1, "prompt 2 of 2, which starts \"xxx"),
        ("a --cache-memory 1K", 1, "--cache-memory must be at least 32768"),
        ("a --json-schema broken.json", 1, "broken.json is not JSON"),
        ("a --json-schema unknown.json", 1, "banana"),
        ("a --draft-model absent", 1, "absent"),
        ("a --logit-bias 101=1", 1, "past the vocabulary"),
        ("a --logprobs 21", 2, "--logprobs"),
        ("a --presence-penalty -3", 2, "-2 or more"),
        ("a --speculate always", 2, "auto, off, lookup"),
    ] {
        let output = command(&folder, words).output().unwrap();
        assert!(message(&output).contains(cause), "{words}: {}", message(&output));
        assert_eq!((output.status.code(), output.stdout.len()), (Some(status), 0), "{words}");
    }
}

#[test]
fn a_schema_binds_the_reply_and_log_probabilities_come_with_it() {
    let folder = talking_model();
    write(&folder, "schema.json", json!({"enum": ["yes", "no"]}));
    let [reply] =
        &records(&folder, "abc --json-schema schema.json --logprobs 2 --prompt-logprobs 0")[..]
    else {
        panic!("one prompt gets one reply");
    };
    assert!(["\"yes\"", "\"no\""].contains(&reply["text"].as_str().unwrap()), "{reply}");
    assert_eq!(reply["finish_reason"], "stop");
    let list = |value: &Value| value.as_array().unwrap().clone();
    assert!(
        list(&reply["logprobs"]).iter().map(|one| one["id"].clone()).eq(list(&reply["tokens"]))
    );
    assert_eq!(
        [&reply["logprobs"][0]["top"], &reply["prompt_logprobs"]].map(|v| list(v).len()),
        [2, 3]
    );
}

#[test]
fn each_sampling_option_changes_the_reply_and_speculation_does_not() {
    let folder = talking_model();
    let reply = |words: &str| {
        records(&folder, &format!("abc --json --max-tokens 80 --seed 1 --temperature 0.3 {words}"))
            .remove(0)
    };
    let plain = reply("--speculate off");
    let drafted = reply("--speculate off --draft-model .");
    assert_eq!((&drafted["tokens"], &plain["drafted_tokens"]), (&plain["tokens"], &json!(0)));
    assert!(drafted["accepted_tokens"].as_u64() > Some(40));
    for words in
        ["--min-p 0.9", "--presence-penalty -1", "--frequency-penalty 1", "--logit-bias 5=9"]
    {
        assert_ne!(reply(words)["tokens"], plain["tokens"], "{words}");
    }
    let penalised = reply("--repetition-penalty 2");
    assert_ne!(penalised["tokens"], plain["tokens"]);
    write(&folder, "generation_config.json", json!({"repetition_penalty": 2}));
    assert_eq!(reply("")["tokens"], penalised["tokens"]);
}
