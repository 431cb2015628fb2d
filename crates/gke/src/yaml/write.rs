//! Writes block-style YAML in which every string reads back as that string, in YAML 1.1 and 1.2.

use serde_json::Value;

use super::{as_bool, is_null};

/// One document. Keys are sorted as `kubectl` sorts them, but for `name`, which leads.
pub(crate) fn write(document: &Value) -> String {
    lines(document).into_iter().map(|line| line + "\n").collect()
}

fn lines(value: &Value) -> Vec<String> {
    match value {
        Value::Object(map) if !map.is_empty() => {
            let mut entries: Vec<_> = map.iter().collect();
            entries.sort_by_key(|&(key, _)| (key != "name", key));
            entries.into_iter().flat_map(|(key, value)| entry(&scalar(key), value)).collect()
        }
        Value::Array(items) if !items.is_empty() => {
            items.iter().flat_map(|item| hang("- ", lines(item))).collect()
        }
        Value::String(text) if fits_a_block(text) => {
            ["|"].into_iter().chain(text.lines()).map(String::from).collect()
        }
        Value::String(text) => vec![scalar(text)],
        other => vec![other.to_string()],
    }
}

fn entry(key: &str, value: &Value) -> Vec<String> {
    let below = |indent: &str| {
        let body = lines(value).into_iter().map(|line| format!("{indent}{line}"));
        [format!("{key}:")].into_iter().chain(body).collect()
    };
    match value {
        Value::Object(map) if !map.is_empty() => below("  "),
        Value::Array(items) if !items.is_empty() => below(""),
        _ => hang(&format!("{key}: "), lines(value)),
    }
}

/// Puts `lead` before the first line and indents the others.
fn hang(lead: &str, lines: Vec<String>) -> Vec<String> {
    let leads = [lead].into_iter().chain(std::iter::repeat("  "));
    leads.zip(lines).map(|(lead, line)| format!("{lead}{line}")).collect()
}

fn fits_a_block(text: &str) -> bool {
    let is_simple = |line: &str| !line.is_empty() && !line.ends_with(' ');
    text.ends_with('\n')
        && !text.starts_with(' ')
        && text.chars().all(|c| matches!(c, ' '..='~' | '\n'))
        && text.lines().all(is_simple)
}

fn scalar(text: &str) -> String {
    let word = text.trim_start_matches('-');
    let is_plain = word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=,:".contains(c))
        && !text.starts_with("---")
        && !text.ends_with(':')
        && !is_null(text)
        && as_bool(text).is_none();
    if is_plain {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' | '\n' | '\t' => c.escape_default().to_string(),
        // YAML forbids these, or reads them as line breaks.
        '\0'..='\u{1f}'
        | '\u{7f}'..='\u{9f}'
        | '\u{2028}'
        | '\u{2029}'
        | '\u{feff}'
        | '\u{fffe}'
        | '\u{ffff}' => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use crate::yaml::{Field, read, write};

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_string_reads_back(text in r#"(?s).{0,12}|[-a:# \n"'|0.~y]{0,8}|on|No|null|1e3|0x1f"#) {
            let documents = read(&write(&json!({ "key": text, "list": [text, { "key": text }] })), 100).unwrap();
            let root = Field::root(&documents[0]);
            let items: Vec<_> = root.get("list").items().collect();
            for field in [root.get("key"), items[0].clone(), items[1].get("key")] {
                prop_assert!(field.is_string());
                prop_assert_eq!(field.text(), Some(&*text));
            }
        }
    }
}
