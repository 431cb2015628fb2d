//! What a tool's JSON schema says about the types of its parameters.

use std::collections::HashSet;
use std::ptr;

use serde_json::Value;

/// A tool's definition, which some callers give without OpenAI's wrapper.
pub(super) fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

/// The schema of the parameters of the function `name`, or null.
pub(super) fn parameters<'a>(tools: &'a [Value], name: &str) -> &'a Value {
    let found = tools.iter().map(function).find(|function| function["name"] == name);
    found.map_or(&Value::Null, |function| &function["parameters"])
}

/// The JSON types that a parameter may have. With none, it may have any.
#[derive(Debug, Clone, Copy)]
pub(super) struct Types(u8);

impl Types {
    pub(super) fn of(schema: &Value, root: &Value) -> Self {
        Self::counting(schema, root, &mut 0)
    }

    /// Also adds the list items and bytes of references that it reads to `steps`. It visits no
    /// schema twice, so they are fewer than the bytes of `root`.
    pub(super) fn counting(schema: &Value, root: &Value, steps: &mut usize) -> Self {
        let (mut bits, mut pending, mut visited) = (0, vec![schema], HashSet::new());
        while let Some(schema) = pending.pop() {
            *steps += 1;
            if !visited.insert(ptr::from_ref(schema)) {
                continue;
            }
            let list = |key| schema[key].as_array().into_iter().flatten();
            let stated = list("type").chain([&schema["type"]]).map(Value::as_str);
            let implied = list("enum").chain(schema.get("const")).map(type_of).map(Some);
            for name in stated.chain(implied) {
                *steps += 1;
                bits |= name.map_or(0, bit);
            }
            pending.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list));
            let reference = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
            *steps += reference.map_or(0, str::len);
            pending.extend(reference.and_then(|pointer| root.pointer(pointer)));
        }
        Self(bits)
    }

    pub(super) fn is_only_string(&self) -> bool {
        self.0 == bit("string")
    }

    pub(super) fn may_be_string(&self) -> bool {
        self.0 == 0 || self.has("string")
    }

    fn has(&self, name: &str) -> bool {
        self.0 & bit(name) != 0
    }

    /// The JSON for a value as the model wrote it: a string bare, and a boolean or null perhaps as
    /// Python spells it. What is no JSON stays a string, so nothing is lost.
    pub(super) fn json(&self, written: &str) -> String {
        let json = match written.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            json => json,
        };
        match serde_json::from_str::<Value>(json) {
            Ok(value) if !value.is_string() && self.has(type_of(&value)) => json.to_owned(),
            Ok(_) if !self.has("string") => json.to_owned(),
            _ => Value::from(written).to_string(),
        }
    }
}

/// A type's place in [`Types`]. Names that JSON does not know share the last.
fn bit(name: &str) -> u8 {
    match name {
        "null" => 1,
        "boolean" => 2,
        "number" | "integer" => 4,
        "string" => 8,
        "array" => 16,
        "object" => 32,
        _ => 64,
    }
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
