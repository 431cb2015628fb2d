//! What a tool's JSON schema says about the types of its parameters.

use serde_json::Value;

/// References may form a cycle, so only this many schemas are visited for one parameter.
const MAX_VISITS: usize = 256;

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
#[derive(Debug, Clone)]
pub(super) struct Types(Vec<String>);

impl Types {
    pub(super) fn of(schema: &Value, root: &Value) -> Self {
        let (mut names, mut pending) = (Vec::new(), vec![schema]);
        for _ in 0..MAX_VISITS {
            let Some(schema) = pending.pop() else { break };
            let list = |key| schema[key].as_array().into_iter().flatten();
            names.extend(list("type").chain([&schema["type"]]).filter_map(Value::as_str));
            names.extend(list("enum").chain(schema.get("const")).map(type_of));
            pending.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list));
            let reference = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
            pending.extend(reference.and_then(|pointer| root.pointer(pointer)));
        }
        Self(names.into_iter().map(str::to_owned).collect())
    }

    pub(super) fn is_only_string(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|name| name == "string")
    }

    pub(super) fn may_be_string(&self) -> bool {
        self.0.is_empty() || self.has("string")
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|own| own == name || (own == "integer" && name == "number"))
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
