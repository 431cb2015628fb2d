//! What scripts were promised by the first release: its flags, the fields of its JSON, and its
//! files. All that `fixtures/released` holds came from that release's binary, and is frozen.

use std::collections::BTreeMap;
use std::process::{Command, Output};

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_headspan");
const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// The paragraphs of a list, each as its first line and the others. `#` starts a comment.
fn sections(list: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    list.split("\n\n").filter_map(|section| {
        let mut lines = section.lines().filter(|line| !line.starts_with('#')).map(str::trim);
        Some((lines.next()?, lines.collect()))
    })
}

/// A line of `flags.txt`.
struct Flag<'a> {
    names: Vec<&'a str>,
    values: Vec<&'a str>,
}

impl<'a> Flag<'a> {
    fn parse(line: &'a str) -> Self {
        let (names, values) = line.split_whitespace().partition(|word| word.starts_with('-'));
        Self { names, values }
    }

    /// How many turns it takes to use every name and every value.
    fn turns(&self) -> usize {
        self.names.len().max(self.values.len())
    }

    fn words(&self, turn: usize) -> impl Iterator<Item = &'a str> {
        let pick = move |words: &Vec<&'a str>| words.get(turn).or(words.first()).copied();
        pick(&self.names).into_iter().chain(pick(&self.values))
    }
}

#[test]
fn every_command_flag_and_value_is_still_accepted() {
    for (command, lines) in sections(include_str!("fixtures/released/flags.txt")) {
        let flags: Vec<_> = lines.into_iter().map(Flag::parse).collect();
        for turn in 0..flags.iter().map(Flag::turns).max().unwrap_or(1) {
            // Each word is parsed before `--help` is reached, and no conflict is looked for.
            let output = Command::new(PROGRAM)
                .args(command.split(' ').skip(1))
                .args(flags.iter().flat_map(|flag| flag.words(turn)))
                .arg("--help")
                .output()
                .unwrap();
            let refusal = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{command}: {refusal}");
        }
    }
}

/// Runs a line of bash in an empty folder.
fn bash(line: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    Command::new("bash")
        .args(["-c", &format!("headspan() {{ \"$PROGRAM\" \"$@\"; }}; {line}")])
        .envs([("PROGRAM", PROGRAM), ("HEADSPAN_MACHINE", "builtin")])
        .env("MODEL", format!("{CRATE}/../qwen3/tests/fixtures/qwen3-tied"))
        .env("STORED", format!("{CRATE}/tests/fixtures/released"))
        .env("SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
        .current_dir(&folder)
        .output()
        .unwrap()
}

/// Notes the types of all that `value` holds, by its path as jq writes it.
fn note_types(value: &Value, path: String, types: &mut BTreeMap<String, Vec<&str>>) {
    let name = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| note_types(item, format!("{path}[]"), types));
            "array"
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, item)| note_types(item, format!("{path}.{key}"), types));
            "object"
        }
    };
    types.entry(path).or_default().push(name);
}

fn check_fields(is_wanted: impl Fn(&str) -> bool) {
    let all = sections(include_str!("fixtures/released/fields.txt"));
    let wanted: Vec<_> = all.filter(|(line, _)| is_wanted(line)).collect();
    assert!(!wanted.is_empty());
    for (line, fields) in wanted {
        let (output, mut types) = (bash(line), BTreeMap::new());
        for value in serde_json::Deserializer::from_slice(&output.stdout).into_iter() {
            note_types(&value.unwrap(), String::new(), &mut types);
        }
        let messages = String::from_utf8_lossy(&output.stderr);
        for (path, released) in fields.iter().map(|field| field.split_once(' ').unwrap()) {
            let now = types.get(path).unwrap_or_else(|| panic!("{line}: no {path}\n{messages}"));
            let is_kept = released == "any" || now.contains(&released);
            assert!(is_kept, "{line}: {path} was a {released}, and is a {}", now[0]);
        }
    }
}

#[test]
fn every_json_field_keeps_its_place_and_type() {
    check_fields(|line| !line.contains("$SMOLLM2"));
}

#[test]
#[ignore = "needs SmolLM2"]
fn so_do_those_that_take_a_tokenizer_needs_model() {
    check_fields(|line| line.contains("$SMOLLM2"));
}

fn output_of(line: &str) -> String {
    let output = bash(line);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_stored_case_still_verifies() {
    let output = output_of(r#"headspan attend "$STORED/case.bin" --tolerance 1e-12 --json"#);
    let report: Value = output.parse().unwrap();
    assert!(report["passed"] == true && report["shape"] == serde_json::json!([5, 3]), "{report}");
}

#[test]
fn a_stored_machine_description_still_plans() {
    let stored: Value = include_str!("fixtures/released/machine.json").parse().unwrap();
    let plan = output_of(r#"headspan plan --machine "$STORED/machine.json""#);
    let rate = stored["fma_gflops"]["one_thread"].as_f64().unwrap();
    assert!(plan.contains(&format!("FMA: {rate:.0} GFLOP/s on one thread")), "{plan}");
}
