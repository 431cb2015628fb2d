//! `headspan batch`.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

struct Batch {
    model: TempDir,
    output: PathBuf,
}

impl Batch {
    fn of(input: impl AsRef<[u8]>) -> Self {
        let model = tiny_model();
        fs::write(model.path().join("in.jsonl"), input).unwrap();
        Self { output: model.path().join("out.jsonl"), model }
    }

    fn command(&self) -> Command {
        let words = "batch in.jsonl --output out.jsonl";
        let mut command = on_model(Command::new(HEADSPAN), self.model.path(), words);
        command.current_dir(&self.model);
        command
    }

    /// Runs to the end, and holds the command to its status and to something that it says.
    #[track_caller]
    fn run(&self, status: i32, says: &str) {
        let output = self.command().output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && said.contains(says), "{said}");
    }

    fn results(&self) -> Vec<Value> {
        let text = fs::read_to_string(&self.output).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The choices under each `custom_id`, none of which may come twice.
    fn choices(&self) -> BTreeMap<String, Value> {
        let mut choices = BTreeMap::new();
        for result in self.results() {
            let id = result["custom_id"].as_str().unwrap().to_owned();
            assert!(choices.insert(id, result["response"]["body"]["choices"].clone()).is_none());
        }
        choices
    }
}

#[test]
fn each_row_gets_the_servers_answer_or_its_own_error() {
    let body = chat(json!({"seed": 1, "temperature": 1}));
    let full = json!({"custom_id": "a", "method": "POST", "url": CHAT,
        "body": with(body.clone(), json!({"model": "gpt", "stream": true}))});
    let rows = format!(
        "{full}\n\n{body}\n{{\"prompt\": \"a\"}}\n{full}\n{{\"prompt\": \n{{\"prompt\": \"a\", \"n\": 0}}\n\
        {{\"custom_id\": 99, \"url\": \"/v1/other\", \"body\": {{}}}}\n{{\"input\": \"a\"}}\n"
    );
    let batch = Batch::of([rows.as_bytes(), b"{\"prompt\": \"\xe9\"}"].concat());
    batch.run(0, "9 rows: 4 answered, 5 with an error, 0 done before");
    batch.run(0, "9 rows: 0 answered, 0 with an error, 9 done before");

    let (results, served) = (batch.results(), Server::tiny("").answer(CHAT, &body));
    assert_eq!(results.len(), 9);
    let answer = |id: &str| {
        let result = results.iter().find(|r| r["custom_id"] == id && r["error"].is_null()).unwrap();
        assert_eq!(result["response"]["status_code"], 200);
        &result["response"]["body"]
    };
    assert_eq!([&answer("a")["choices"], &answer("3")["choices"]], [&served["choices"]; 2]);
    assert_eq!([&answer("4")["object"], &answer("9")["object"]], ["text_completion", "list"]);
    for (line, id, cause) in [
        (5, "a", "of an earlier line"),
        (6, "6", "not JSON"),
        (7, "7", "`n` must be"),
        (8, "99", "no such route"),
        (10, "10", "not JSON"),
    ] {
        let result = results.iter().find(|result| result["error"]["line"] == line).unwrap();
        assert!(
            result["custom_id"] == id && joined([result], "/error/message").contains(cause),
            "{result}"
        );
    }
}

#[test]
fn after_a_kill_every_row_ends_with_exactly_one_result() {
    let row = |n: usize| json!({"prompt": format!("row {n}"), "max_tokens": 1 + n % 20, "ignore_eos": true});
    let batch = Batch::of((1..=300).map(|n| format!("{}\n", row(n))).collect::<String>());
    let mut first = batch.command().spawn().unwrap();
    let written = || fs::read(&batch.output).unwrap_or_default();
    wait_until("some rows are done", || {
        written().iter().filter(|&&byte| byte == b'\n').count() > 5
    });
    signal(first.id(), libc::SIGSTOP);
    batch.run(1, "another batch is writing");
    first.kill().unwrap();
    first.wait().unwrap();
    // As if the kill had come in the middle of a write.
    let torn = &written()[..written().len() - 9];
    fs::write(&batch.output, torn).unwrap();
    let whole = torn.iter().filter(|&&byte| byte == b'\n').count();
    batch.run(
        0,
        &format!("300 rows: {} answered, 0 with an error, {whole} done before", 300 - whole),
    );
    let choices = batch.choices();
    assert!(choices.len() == 300 && (1..=300).all(|n| choices[&n.to_string()].is_array()));
}

#[test]
fn every_way_to_save_the_input_gives_the_same_results() {
    let clean = "{\"prompt\": \"a\"}\n\n{\"prompt\": \"b\"}\n";
    let choices = |input: Vec<u8>| {
        let batch = Batch::of(input);
        batch.run(0, "2 answered");
        batch.choices()
    };
    let expected = choices(clean.into());
    assert!(expected.keys().eq(["1", "3"]));
    let windows = format!("\u{feff}{}", clean.replace('\n', " \r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [utf16, windows.into(), clean.trim().replace('\n', "\r").into()] {
        assert_eq!(choices(saved), expected);
    }
    Batch::of("[\n  {\"prompt\": \"a\"},\n  {\n  \"prompt\": \"b\"}\n]").run(1, "not JSON Lines");
}

#[test]
fn an_output_that_is_not_this_inputs_is_left_as_it_is() {
    let batch = Batch::of("{\"prompt\": \"a\"}");
    batch.run(0, "1 answered");
    let answered = fs::read_to_string(&batch.output).unwrap();
    fs::write(batch.model.path().join("in.jsonl"), "{\"prompt\": \"b\"}").unwrap();
    for (output, cause) in
        [(&*answered, "answers another request"), ("notes", "no result of a batch")]
    {
        fs::write(&batch.output, output).unwrap();
        batch.run(1, cause);
        assert_eq!(fs::read_to_string(&batch.output).unwrap(), output);
    }
}
