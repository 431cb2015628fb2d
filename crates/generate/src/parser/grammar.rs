//! Grammars, in llguidance's Lark, of replies whose calls fit their schemas.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::schema::{self, Types};
use super::xml_call::{FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END};
use super::{CALL, CALL_END};
use crate::Error;
use crate::grammar::{MAX_FORMAT_BYTES, refused};

/// The most steps that finding the types of all parameters may take: some tens of milliseconds.
const MAX_STEPS: usize = 1 << 22;

/// How a model writes a call between `<tool_call>` and `</tool_call>`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallFormat {
    /// Qwen3's: a JSON object with `name` and `arguments`.
    Json,
    /// Qwen3-Coder's: `<function=NAME>` around `<parameter=KEY>` elements.
    Xml,
}

/// What a reply under [`CallFormat::grammar`] may be if it is not only calls.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Otherwise {
    /// Nothing: a call is required.
    Nothing,
    /// Any text, which calls may follow.
    Text,
    /// JSON that fits this schema.
    Json(Map<String, Value>),
}

impl CallFormat {
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let format = if source.contains(FUNCTION) { Self::Xml } else { Self::Json };
        source.contains(CALL).then_some(format)
    }

    /// The Lark grammar of a reply that calls one of the `tools`, or `several`, with arguments that
    /// fit its schema. XML's strings are bare text, so of their constraints only `enum` holds.
    ///
    /// # Errors
    ///
    /// [`Error::Format`] if the tools make a grammar that is too long, or too slow to write.
    pub fn grammar(
        self,
        tools: &[Value],
        several: bool,
        otherwise: Otherwise,
    ) -> Result<String, Error> {
        let (mut calls, mut cost) = (Vec::new(), Cost::default());
        for function in tools.iter().map(schema::function) {
            let (name, parameters) = (&function["name"], &function["parameters"]);
            let call = match self {
                Self::Json => cost.admit(json_call(name, parameters))?,
                Self::Xml => xml_call(name.as_str().unwrap_or_default(), parameters, &mut cost)?,
            };
            calls.push(format!("({call})"));
        }
        let functions = calls.join(" | ");
        let (open, close) = (literal(CALL), literal(format!("\n{CALL_END}")));
        let more = if several { format!(r#"("\n" {open} call)*"#) } else { String::new() };
        let start = match otherwise {
            Otherwise::Nothing => format!("{open} calls"),
            Otherwise::Text => format!("ANY | lead calls\nlead[lazy]: ANY {open}"),
            Otherwise::Json(schema) => format!("{open} calls | {}", json_value(schema.into())),
        };
        Ok([
            format!("start: {start}"),
            format!("calls: call {more}"),
            format!(r#"call: "\n" ({functions}) {close}"#),
            format!("text[lazy]: ANY {}", literal(format!("\n{PARAMETER_END}\n"))),
            "ANY: /(?s:.*)/\n".to_owned(),
        ]
        .join("\n"))
    }
}

/// What a grammar has cost so far. Every XML parameter may read and repeat all that its tool
/// defines, so the cost can be the square of the schema's size.
#[derive(Default)]
struct Cost {
    bytes: usize,
    steps: usize,
}

impl Cost {
    /// Counts a `piece` of the grammar, and fails once either limit is passed.
    fn admit(&mut self, piece: String) -> Result<String, Error> {
        self.bytes += piece.len();
        if self.bytes > MAX_FORMAT_BYTES {
            return Err(refused(format_args!("the tools need more than {MAX_FORMAT_BYTES} bytes")));
        }
        if self.steps > MAX_STEPS {
            return Err(refused("the tools' schemas have too many references to follow"));
        }
        Ok(piece)
    }
}

fn json_call(name: &Value, parameters: &Value) -> String {
    let head = literal(format!("{{\"name\": {name}, \"arguments\": "));
    let mut schema = parameters.as_object().cloned().unwrap_or_default();
    schema.insert("type".into(), "object".into());
    // A tool takes only the parameters that it lists, unless it says otherwise.
    let lists_all =
        ["$ref", "allOf", "anyOf", "oneOf"].iter().all(|key| !schema.contains_key(*key));
    if lists_all {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    format!("{head} {} \"}}\"", json_value(schema.into()))
}

fn xml_call(name: &str, parameters: &Value, cost: &mut Cost) -> Result<String, Error> {
    let required = parameters["required"].as_array().into_iter().flatten();
    let required: HashSet<&str> = required.filter_map(Value::as_str).collect();
    let mut call = literal(format!("{FUNCTION}{name}>\n"));
    for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
        let open = literal(format!("{PARAMETER}{key}>\n"));
        let value = xml_value(schema, parameters, &mut cost.steps);
        let optional = if required.contains(key.as_str()) { "" } else { "?" };
        call += &cost.admit(format!(" ({open} {value}){optional}"))?;
    }
    Ok(format!("{call} {}", literal(FUNCTION_END)))
}

/// A parameter's value with its closing tag.
fn xml_value(schema: &Value, root: &Value, steps: &mut usize) -> String {
    let end = literal(format!("\n{PARAMETER_END}\n"));
    let referred = schema["$ref"].as_str().and_then(|to| root.pointer(to.strip_prefix('#')?));
    if let Some(choices) = referred.unwrap_or(schema)["enum"].as_array() {
        let bare = |choice: &Value| choice.as_str().map_or_else(|| choice.to_string(), Into::into);
        let choices: Vec<_> = choices.iter().map(|choice| literal(bare(choice))).collect();
        return format!("({}) {end}", choices.join(" | "));
    }
    if Types::counting(schema, root, steps).may_be_string() {
        return "text".into();
    }
    let mut schema = schema.clone();
    for key in ["$defs", "definitions"] {
        if let Some(definitions) = root.get(key) {
            schema[key] = definitions.clone();
        }
    }
    format!("{} {end}", json_value(schema))
}

/// JSON of an object `schema`, spaced as the templates write it. Free white space could go on for ever.
fn json_value(mut schema: Value) -> String {
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    format!("%json {schema}")
}

/// Lark quotes strings as JSON does.
fn literal(text: impl Into<String>) -> String {
    Value::String(text.into()).to_string()
}
