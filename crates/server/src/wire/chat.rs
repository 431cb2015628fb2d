//! Requests to `/v1/chat/completions`.

use headspan_engine::text::{Chat, Message, Prompt, Role, ToolCall};
use serde_json::{Value, json};

use super::chat_reply::ChatWriter;
use super::tools::{self, Calls};
use super::{Envelope, Fields, Job, Work, options};
use crate::Api;
use crate::error::{ApiError, Result};
use crate::limits::{self, MAX_TOP_LOGPROBS};

/// What OpenAI or vLLM would act on, each with the value that asks for nothing.
const LACKING: &[(&str, &str)] = &[
    ("add_special_tokens", "false"),
    ("audio", "null"),
    ("chat_template", "null"),
    ("continue_final_message", "false"),
    ("documents", "null"),
    ("echo", "false"),
    ("function_call", "\"none\""),
    ("functions", "null"),
    ("modalities", "[\"text\"]"),
    ("moderation", "null"),
    ("verbosity", "\"medium\""),
    ("web_search_options", "null"),
];

pub(crate) fn read(api: &Api, fields: &mut Fields) -> Result<Job> {
    let chat = conversation(api, fields)?;
    let calls = Calls::read(fields, &chat.tools)?;
    let mut options = options::read(fields)?;
    let top_logprobs = fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    options.logprobs = fields.flag("logprobs")?.then_some(top_logprobs);
    if top_logprobs > 0 && options.logprobs.is_none() {
        return Err(fields.wrong("top_logprobs", "needs `logprobs` to be true"));
    }
    let mut envelope = Envelope::read(api, fields, "chatcmpl-", "chat.completion")?;
    let streams = envelope.streams;
    if streams {
        envelope.object = "chat.completion.chunk";
    }

    let prompt = api.engine.files().encode_chat(&chat, api.engine.limits().context)?;
    options.format = calls.format(prompt.call_format, options.format.take())?;
    let writer = ChatWriter::new(api, envelope, &options, prompt.reasoning, &calls);
    let prompts = vec![Prompt::ChatTokens(prompt.tokens)];
    let work = Work::Generate { prompts, options: Box::new(options) };
    Ok(Job { work, writer: Box::new(writer), streams })
}

/// All that the template is given.
pub(super) fn conversation(api: &Api, fields: &mut Fields) -> Result<Chat> {
    fields.refuse(LACKING)?;
    let mut chat = Chat::new(messages(fields)?);
    if chat.messages.is_empty() {
        return Err(fields.wrong("messages", "must have at least one message"));
    }
    chat.tools = tools::definitions(fields)?;
    if !chat.tools.is_empty() && !api.engine.files().template()?.takes_tools() {
        return Err(ApiError::unsupported("tools", "have no place in this model's chat template"));
    }

    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        chat = chat.thinking(Some(effort != "none"));
        chat.variables.insert("reasoning_effort".into(), effort.into());
    }
    if let Some(add) = fields.take::<bool>("add_generation_prompt")? {
        chat.variables.insert("add_generation_prompt".into(), add.into());
    }
    let variables: serde_json::Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    if let Some(name) = ["messages", "tools"].into_iter().find(|&name| variables.contains_key(name))
    {
        return Err(fields.wrong("chat_template_kwargs", format!("cannot replace `{name}`")));
    }
    chat.variables.extend(variables);
    Ok(chat)
}

/// The arguments of calls are JSON inside strings, whose values the body's limit has not counted.
/// They share one limit of their own.
fn messages(fields: &mut Fields) -> Result<Vec<Message>> {
    let mut parsed = 0;
    fields.each("messages", |fields| message(fields, &mut parsed))
}

fn message(mut fields: Fields, parsed: &mut usize) -> Result<Message> {
    fields.refuse(&[("audio", "null"), ("function_call", "null")])?;
    let role = match fields.require::<String>("role")?.as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => {
            let fault = "must be `system`, `developer`, `user`, `assistant` or `tool`";
            return Err(fields.wrong("role", fault));
        }
    };
    let content = match fields.peek("content") {
        Value::Array(_) => fields.each("content", text_part)?.join("\n"),
        Value::Null if role == Role::Assistant => fields.take("refusal")?.unwrap_or_default(),
        _ => fields.require("content")?,
    };
    let mut message = Message::new(role, content);
    message.name = fields.take("name")?;
    message.reasoning_content = fields.take("reasoning_content")?.or(fields.take("reasoning")?);
    message.tool_calls = fields.each("tool_calls", |fields| call(fields, parsed))?;
    message.tool_call_id = fields.take("tool_call_id")?;
    Ok(message)
}

/// Images, sound and files are refused here, so no address in a request is ever fetched.
fn text_part(mut part: Fields) -> Result<String> {
    match part.require::<String>("type")?.as_str() {
        kind @ ("text" | "refusal") => part.require(kind),
        kind => {
            let why = format!("is `{kind}`, but only text is supported");
            Err(ApiError::unsupported(&part.path_of("type"), why))
        }
    }
}

fn call(mut call: Fields, parsed: &mut usize) -> Result<ToolCall> {
    tools::require_function_type(&mut call)?;
    let id: String = call.take("id")?.unwrap_or_default();
    let mut function = call.require_object("function")?;
    let arguments = match function.remove("arguments") {
        Some(Value::String(text)) if text.trim().is_empty() => json!({}),
        // A call that was cut short is no JSON, and the conversation must still go on.
        Some(Value::String(text)) => {
            limits::parse_json(text.as_bytes(), parsed).unwrap_or(text.into())
        }
        arguments => arguments.unwrap_or(json!({})),
    };
    Ok(ToolCall::new(id, function.require::<String>("name")?, arguments))
}

#[cfg(test)]
mod tests {
    use serde_json::Map;

    use super::*;

    #[test]
    fn the_arguments_of_all_calls_share_one_limit() {
        let text = format!("[{}0]", "0,".repeat(limits::MAX_VALUES / 2));
        let function = json!({"name": "f", "arguments": text});
        let turn = json!({"role": "assistant", "tool_calls": [{"function": function}]});
        let body = Map::from_iter([("messages".to_owned(), json!([turn, turn]))]);
        let read = messages(&mut Fields::new(body)).unwrap();
        let unparsed = ToolCall::new("", "f", text.into());
        assert!(read.iter().map(|message| message.tool_calls[0] == unparsed).eq([false, true]));
    }
}
