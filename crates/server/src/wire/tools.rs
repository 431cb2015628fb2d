//! A request's tools, and the grammar that its choice among them calls for.

use headspan_engine::text::{CallFormat, Format, Otherwise};
use serde_json::{Map, Value};

use super::Fields;
use crate::error::{ApiError, Result};
use crate::limits::{self, MAX_SCHEMA_BYTES, MAX_TOOLS};

/// The tools as they were written, since the template shows them to the model as they are.
pub(super) fn definitions(fields: &mut Fields) -> Result<Vec<Value>> {
    let tools = fields.peek("tools").as_array().cloned().unwrap_or_default();
    limits::check("tools", tools.len(), MAX_TOOLS, "tools")?;
    fields.each("tools", |mut tool| {
        require_function_type(&mut tool)?;
        let mut function = tool.require_object("function")?;
        let name: String = function.require("name")?;
        // These would end the name early in one form of call or the other.
        if name.is_empty() || name.contains(|c: char| c.is_whitespace() || "<>\"\\".contains(c)) {
            return Err(function.wrong("name", "must be a word, with no quotes or angle brackets"));
        }
        function.take::<String>("description")?;
        function.object("parameters").map(drop)
    })?;
    Ok(tools)
}

pub(super) fn require_function_type(fields: &mut Fields) -> Result<()> {
    match fields.take::<String>("type")?.as_deref() {
        None | Some("function") => Ok(()),
        Some(_) => Err(ApiError::unsupported(&fields.path_of("type"), "can only be `function`")),
    }
}

/// The calls that a reply may make.
pub(super) struct Calls {
    pub(super) tools: Vec<Value>,
    pub(super) several: bool,
    required: bool,
}

impl Calls {
    pub(super) fn read(fields: &mut Fields, tools: &[Value]) -> Result<Self> {
        let several = fields.take("parallel_tool_calls")?.unwrap_or(true);
        let mut calls = Self { tools: tools.to_vec(), several, required: false };
        match fields.peek("tool_choice") {
            Value::Null => {}
            choice if choice == "auto" => {}
            choice if choice == "none" => calls.tools.clear(),
            choice if choice == "required" => calls.required = true,
            Value::Object(_) => {
                let mut choice = fields.require_object("tool_choice")?;
                require_function_type(&mut choice)?;
                let name: String = choice.require_object("function")?.require("name")?;
                calls.tools.retain(|tool| tool["function"]["name"] == name);
                (calls.required, calls.several) = (true, false);
            }
            _ => {
                let fault = "must be `none`, `auto`, `required` or a function";
                return Err(fields.wrong("tool_choice", fault));
            }
        }
        if calls.required && calls.tools.is_empty() {
            return Err(
                fields.wrong("tool_choice", "asks for a function that `tools` does not have")
            );
        }
        Ok(calls)
    }

    /// The reply's format, given the model's `form` of call and the format of an `answer` in words.
    pub(super) fn format(
        &self,
        form: Option<CallFormat>,
        answer: Option<Format>,
    ) -> Result<Option<Format>> {
        if self.tools.is_empty() {
            return Ok(answer);
        }
        let Some(form) = form else {
            let why = "need a model that writes calls in <tool_call> tags, as Qwen3 does";
            return Err(ApiError::unsupported("tools", why));
        };
        let otherwise = match answer {
            _ if self.required => Otherwise::Nothing,
            Some(Format::JsonSchema(Value::Object(schema))) => Otherwise::Json(schema),
            Some(_) => Otherwise::Json(Map::from_iter([("type".into(), "object".into())])),
            None if self.tools.iter().any(|tool| tool["function"]["strict"] == true) => {
                Otherwise::Text
            }
            None => return Ok(None),
        };
        let schemas =
            self.tools.iter().map(|tool| tool["function"]["parameters"].to_string().len());
        limits::check("tools", schemas.sum(), MAX_SCHEMA_BYTES, "bytes of schema")?;
        Ok(Some(Format::Lark(form.grammar(&self.tools, self.several, otherwise)?)))
    }
}
