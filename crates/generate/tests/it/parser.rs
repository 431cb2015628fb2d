//! Replies into reasoning, content and calls, wherever they are cut.

use headspan_generate::{CallFormat, Otherwise, Part, Reasoning, ReplyParser};
use proptest::prelude::*;
use proptest::test_runner::Config;
use serde_json::{Value, json};

use crate::{assert_refused, seeded};

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    content: String,
    /// Names and arguments.
    calls: Vec<(String, String)>,
}

fn tools() -> [Value; 1] {
    let properties = json!({
        "s": {"type": "string"},
        "t": {"$ref": "#/$defs/word"},
        "n": {"type": "integer"},
        "b": {"type": "boolean"},
        "o": {"type": "object"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "cycle": {"$ref": "#/properties/cycle"},
    });
    let parameters = json!({"properties": properties, "$defs": {"word": {"enum": ["true"]}}});
    [json!({"type": "function", "function": {"name": "f", "parameters": parameters}})]
}

fn parse_pieces<'a>(start: Reasoning, pieces: impl Iterator<Item = &'a str>) -> Parsed {
    let mut parser = ReplyParser::new(start, &tools());
    let mut parts: Vec<_> = pieces.flat_map(|piece| parser.push(piece)).collect();
    parts.extend(parser.finish());
    let mut parsed = Parsed::default();
    for part in parts {
        match part {
            Part::Reasoning(text) => parsed.reasoning += &text,
            Part::Content(text) => parsed.content += &text,
            Part::Call(name) => parsed.calls.push((name, String::new())),
            Part::Arguments(text) => parsed.calls.last_mut().unwrap().1 += &text,
            part => panic!("{part:?}"),
        }
    }
    parsed
}

/// Parses a reply whole, and holds every cut in two, and the cut into letters, to the same result.
#[track_caller]
fn parse(start: Reasoning, reply: &str) -> Parsed {
    let whole = parse_pieces(start, [reply].into_iter());
    assert_eq!(parse_pieces(start, reply.split_inclusive(|_| true)), whole, "{reply:?} in letters");
    for (at, _) in reply.char_indices() {
        let halves = [&reply[..at], &reply[at..]];
        assert_eq!(parse_pieces(start, halves.into_iter()), whole, "{halves:?}");
    }
    whole
}

fn parsed(reasoning: &str, content: &str, arguments: &[&str]) -> Parsed {
    let calls = arguments.iter().map(|&arguments| ("f".into(), arguments.into())).collect();
    Parsed { reasoning: reasoning.into(), content: content.into(), calls }
}

fn json_call(arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")
}

fn xml_call(parameters: &[(&str, &str)]) -> String {
    let element =
        |(key, value): &(&str, &str)| format!("<parameter={key}>\n{value}\n</parameter>\n");
    let elements: String = parameters.iter().map(element).collect();
    format!("<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>")
}

#[test]
fn reasoning_is_told_from_content() {
    use Reasoning::{Closed, Open, Possible};
    for (start, reply, reasoning, content) in [
        (Open, "a</think>b", "a", "b"),
        (Possible, "<think>\na\n\nb\n</think>\n\n  c </think>\n", "a\n\nb", "  c </think>\n"),
        (Possible, " <thin é <think>", "", " <thin é <think>"),
        (Possible, "<think>cut </thi", "cut </thi", ""),
        (Open, "<tool_call>{\"name\": \"f\"}</think>", "<tool_call>{\"name\": \"f\"}", ""),
        (Closed, "\n<think>a</think>", "", "\n<think>a</think>"),
    ] {
        assert_eq!(parse(start, reply), parsed(reasoning, content, &[]));
    }
}

#[test]
fn json_arguments_are_passed_on_as_written() {
    let arguments = [r#"{"n":[7]}"#, "{}", r#"{"s": "}\"</tool_call>\\"}"#];
    let reply = format!("<think>Hm</think>\n\nOK.\n\n{}\n", arguments.map(json_call).join("\n"));
    assert_eq!(parse(Reasoning::Possible, &reply), parsed("Hm", "OK.", &arguments));
}

#[test]
fn arguments_stream_before_the_call_ends() {
    for (begun, arguments) in [
        ("<tool_call>{\"name\":\"f\",\"arguments\":{\"s\": \"ab", "{\"s\": \"ab"),
        ("<tool_call><function=f><parameter=s>\nab", "ab"),
    ] {
        let parts = ReplyParser::new(Reasoning::Closed, &tools()).push(begun);
        assert_eq!(parts[0], Part::Call("f".into()));
        assert_eq!(parts.last(), Some(&Part::Arguments(arguments.into())));
    }
}

#[test]
fn odd_calls_are_read_and_what_is_none_stays_content() {
    for (call, arguments) in [
        (r#"{"arguments": {"n": 1}, "name": "f"}</tool_call>"#, r#"{"n":1}"#),
        (r#"{"name": "f"}"#, "{}"),
        (r#"{"name": "f", "arguments": "{\"n\": 1}"}</tool_"#, r#"{"n": 1}"#),
        (r#"{"name": "f", "arguments": {"n": [1}</tool_call>"#, r#"{"n": [1}"#),
        (r#"{"name": "f", "arguments": {"s": "cut"#, r#"{"s": "cut"#),
        ("<function=f><parameter=n>1</parameter></tool_call>", r#"{"n": 1}"#),
        ("<function=f><parameter=s>\ncut", r#"{"s": "cut"#),
    ] {
        let reply = format!("<tool_call>{call}");
        assert_eq!(parse(Reasoning::Closed, &reply), parsed("", "", &[arguments]), "{call}");
    }
    for reply in ["Use <tool_call> tags. ", "a\n<tool_call>{\"name\": 1}</tool_call>", "<tool_c"] {
        assert_eq!(parse(Reasoning::Closed, reply), parsed("", reply, &[]));
    }
    let call = json_call("{}");
    assert_eq!(ReplyParser::new(Reasoning::Closed, &[]).push(&call), [Part::Content(call)]);
}

#[test]
fn the_schema_gives_xml_parameters_their_types() {
    for (key, written, value) in [
        ("s", "007", json!("007")),
        ("s", "true", json!("true")),
        ("s", "", json!("")),
        ("s", "\n <a></parameter>\"\n", json!("\n <a></parameter>\"\n")),
        ("t", "true", json!("true")),
        ("n", "7", json!(7)),
        ("n", "seven", json!("seven")),
        ("b", "True", json!(true)),
        ("o", "{\"a\": [null]}", json!({"a": [null]})),
        ("maybe", "None", json!(null)),
        ("maybe", "7", json!("7")),
        ("cycle", "7", json!(7)),
        ("unlisted", "007", json!("007")),
    ] {
        let parsed = parse(Reasoning::Closed, &(xml_call(&[(key, written)]) + &xml_call(&[])));
        let arguments = |call: &(_, String)| serde_json::from_str(&call.1).unwrap();
        let calls: Vec<Value> = parsed.calls.iter().map(arguments).collect();
        assert_eq!((calls, &*parsed.content), (vec![json!({key: value}), json!({})], ""));
    }
}

const JUMBLE: &str = "(<think>|</think>|<tool_call>|</tool_call>|<tool_call>\n<function=f>|\
    </function>|<parameter=s>|<parameter=n>|</parameter>|<tool_call>\\{\"name\": \"f\"|\
    , \"arguments\": |[{}\\[\\]\"\\\\<>:, \n\u{a0}a7.eé-]){0,16}";

proptest! {
    #![proptest_config(Config { cases: 400, ..seeded() })]

    #[test]
    fn any_jumble_of_tags_parses_the_same_wherever_it_is_cut(reply in JUMBLE, start in 0..3usize) {
        let start = [Reasoning::Closed, Reasoning::Possible, Reasoning::Open][start];
        let parsed = parse(start, &reply);
        if start == Reasoning::Closed && parsed.calls.is_empty() {
            prop_assert_eq!(parsed.content, reply);
        }
    }

    #[test]
    fn any_arguments_come_back_from_both_forms(
        text in "(</parameter>x|</tool_call>|[{}\"\\\\<\n a🌍]){0,8}",
        number: i64,
    ) {
        let arguments = json!({"s": text, "n": number});
        let xml = xml_call(&[("s", &text), ("n", &number.to_string())]);
        for reply in [json_call(&arguments.to_string()), xml] {
            let parsed = parse_pieces(Reasoning::Possible, reply.split_inclusive(|_| true));
            prop_assert_eq!(&serde_json::from_str::<Value>(&parsed.calls[0].1).unwrap(), &arguments);
            prop_assert_eq!((parsed.calls.len(), &*parsed.content), (1, ""));
        }
    }
}

#[test]
fn parameters_that_share_a_large_definition_are_refused_early() {
    let grammar = |count: usize, definition: &Value| {
        let property = |index: usize| (index.to_string(), json!({"$ref": "#/$defs/a"}));
        let properties = Value::from_iter((0..count).map(property));
        let parameters = json!({"properties": properties, "$defs": {"a": definition}});
        let tool = json!({"name": "f", "parameters": parameters});
        CallFormat::Xml.grammar(&[tool], false, Otherwise::Nothing)
    };
    let long = json!({"type": "integer", "description": "x".repeat(128 << 10)});
    let cyclic = json!({"$ref": "#/$defs/a", "type": vec!["string"; 30_000]});
    for (definition, cause) in [(long, "more than 1048576 bytes"), (cyclic, "too many references")]
    {
        assert!(grammar(2, &definition).is_ok());
        assert_refused(grammar(200, &definition), cause);
    }
}
