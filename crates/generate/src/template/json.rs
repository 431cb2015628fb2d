//! `tojson` as `transformers` defines it, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::limits::charge;
use crate::tokenizer::ESCAPE;

/// The options of `json.dumps`.
struct Style {
    ensure_ascii: bool,
    indent: Option<usize>,
    after_item: String,
    after_key: String,
    sort_keys: bool,
}

pub(super) fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let [after_item, after_key] = match separators {
        Some(given) => given.try_into().map_err(|_| invalid("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()],
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (ensure_ascii, sort_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    let padding = indent.unwrap_or(0).saturating_add((after_item.len() + after_key.len()) / 4);
    // This also bounds the depth, and so the recursion below.
    charge(state, value, padding.max(1))?;
    let mut json = String::new();
    Style { ensure_ascii, indent, after_item, after_key, sort_keys }.write(value, 0, &mut json)?;
    Ok(json)
}

impl Style {
    fn write(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => *json += "null",
            ValueKind::Bool => *json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => *json += &python_float(value).unwrap_or_else(|| value.to_string()),
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default(), json),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_items(value, depth, json)?;
            }
            kind => return Err(invalid(format!("{kind} cannot be written as JSON"))),
        }
        Ok(())
    }

    fn write_items(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                *json += &self.after_item;
            }
            self.start_line(depth + 1, json);
            if is_map {
                self.write_string(&item.to_string(), json);
                *json += &self.after_key;
                self.write(&value.get_item(item)?, depth + 1, json)?;
            } else {
                self.write(item, depth + 1, json)?;
            }
        }
        if !items.is_empty() {
            self.start_line(depth, json);
        }
        json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn start_line(&self, depth: usize, json: &mut String) {
        if let Some(indent) = self.indent {
            json.push('\n');
            *json += &" ".repeat(indent * depth);
        }
    }

    fn write_string(&self, text: &str, json: &mut String) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' && letter != ESCAPE {
                let mut units = [0; 2];
                json.extend(letter.encode_utf16(&mut units).iter().map(|u| format!("\\u{u:04x}")));
            } else {
                json.push(letter);
            }
        }
    }
}

/// A float as Python writes it: `0.0001` and `1000.0`, but `1e-05` and `1e+16`.
pub(super) fn python_float(value: &Value) -> Option<String> {
    if value.kind() != ValueKind::Number || value.is_integer() {
        return None;
    }
    let scientific = format!("{:e}", f64::try_from(value.clone()).ok()?);
    let (digits, exponent) = scientific.split_once('e')?;
    Some(match exponent.parse::<i32>().ok()? {
        -4..16 => value.to_string(),
        exponent => format!("{digits}e{exponent:+03}"),
    })
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}
