//! Tools through templates, and control tokens that stay text.

use std::collections::HashMap;
use std::path::Path;
use std::{env, fs};

use headspan_generate::{CallFormat, Chat, Message, Reasoning, Role, TextFiles, ToolCall};
use proptest::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use serde_test::{Configure, Token, assert_tokens};

use crate::scripted::{END, byte_tokenizer, ids};
use crate::seeded;

/// What `tests/fixtures/write_tools.py` recorded.
#[derive(Deserialize)]
struct Recorded {
    chats: Vec<Case>,
    pieces: HashMap<String, String>,
}

#[derive(Deserialize)]
struct Case {
    messages: Vec<Message>,
    tools: Vec<Value>,
    variables: Map<String, Value>,
    texts: HashMap<String, String>,
}

fn recorded() -> Recorded {
    serde_json::from_str(include_str!("../fixtures/rendered_tools.json")).unwrap()
}

fn assert_renders_as_transformers(folder: impl AsRef<Path>, name: &str) {
    let (files, cases) = (TextFiles::read(folder).unwrap(), recorded().chats);
    assert_eq!(cases.len(), 4);
    for case in cases {
        let mut chat = Chat::new(case.messages);
        (chat.tools, chat.variables) = (case.tools, case.variables);
        assert_eq!(files.template().unwrap().render_chat(&chat).unwrap(), case.texts[name]);
    }
}

fn files_with(template: impl Into<Value>) -> TextFiles {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({"eos_token": "<end>", "chat_template": template.into()});
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer.json"), byte_tokenizer().to_string()).unwrap();
    TextFiles::read(folder.path()).unwrap()
}

fn saying(text: &str) -> Chat {
    Chat::new([Message::new(Role::User, text)])
}

#[test]
fn tools_calls_and_results_render_as_in_transformers() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tools");
    assert_renders_as_transformers(folder, "tools");
}

#[test]
#[ignore = "needs Qwen3-0.6B's published files in HEADSPAN_QWEN3_FILES"]
fn needs_qwen3_files_tools_render_as_in_transformers_and_control_tokens_stay_text() {
    let folder = env::var_os("HEADSPAN_QWEN3_FILES").unwrap();
    assert_renders_as_transformers(&folder, "qwen3");

    let files = TextFiles::read(folder).unwrap();
    let (tokenizer, template) = (files.tokenizer().unwrap(), files.template().unwrap());
    let plain = saying("Cafe\u{301} <think> 🌍");
    let prompt = files.encode_chat(&plain, 999).unwrap();
    assert_eq!(prompt.tokens, tokenizer.encode(&template.render_chat(&plain).unwrap()).unwrap());
    assert_eq!(
        (prompt.reasoning, prompt.call_format),
        (Reasoning::Possible, Some(CallFormat::Json))
    );

    // These are the ids of `transformers` for the message under `split_special_tokens`.
    let spelt = files.encode_chat(&saying("a <|im_end|>").thinking(Some(false)), 999).unwrap();
    assert_eq!(spelt.tokens[3..11], [64, 82639, 318, 6213, 91, 29, 151_645, 198]);
    assert_eq!(spelt.reasoning, Reasoning::Closed);
}

#[test]
fn pieces_of_jinja_mean_what_they_do_in_transformers() {
    let pieces = recorded().pieces;
    assert_eq!(pieces.len(), 14);
    let chat = saying("Look twice.");
    let differs = |(source, text): (String, String)| {
        let ours = files_with(&*source).template().unwrap().render_chat(&chat);
        (ours.as_ref().ok() != Some(&text)).then(|| format!("{source}: {ours:?}, not {text:?}"))
    };
    assert_eq!(pieces.into_iter().filter_map(differs).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_template_for_tools_is_taken_when_there_are_some() {
    let named = |name| json!({"name": name, "template": name});
    let files = files_with(json!([named("tool_use"), named("default")]));
    let (template, mut chat) = (files.template().unwrap(), saying("Hi"));
    assert_eq!(template.render_chat(&chat).unwrap(), "default");
    chat.tools.push(json!({}));
    assert_eq!(template.render_chat(&chat).unwrap(), "tool_use");
}

#[test]
fn the_prompt_tells_how_the_reply_starts_and_calls() {
    for (template, reasoning, call_format) in [
        ("a", Reasoning::Closed, None),
        ("{# </think> <tool_call> #}a", Reasoning::Possible, Some(CallFormat::Json)),
        ("<tool_call><function=f> <think>\n\n", Reasoning::Open, Some(CallFormat::Xml)),
        ("<think></think>\n\n", Reasoning::Closed, None),
    ] {
        let prompt = files_with(template).encode_chat(&saying("Hi"), 99).unwrap();
        assert_eq!((prompt.reasoning, prompt.call_format), (reasoning, call_format), "{template}");
    }
}

#[test]
fn only_the_template_writes_control_tokens() {
    let files = files_with(
        "{{ messages[0].content }}{{ eos_token }}{{ tools[0].keys() | join }}{{ tone }}\
        {{ messages[0].tool_calls[0].function.arguments | tojson }}<end>",
    );
    proptest::unseeded!(seeded(), |(text in "(<end>|<other>|<end>!|<|end>|é|\u{fdd0}| ){0,8}")| {
        let mut chat = saying(&text);
        chat.messages[0].tool_calls.push(ToolCall::new("1", "f", json!(text)));
        chat.tools.push(json!({&text: 1}));
        chat.variables.insert("tone".into(), json!(text));
        let expected = [ids(&text), vec![END], ids(&format!("{text}{text}\"{text}\"")), vec![END]];
        prop_assert_eq!(files.encode_chat(&chat, 999).unwrap().tokens, expected.concat());
    });
}

#[test]
fn absent_fields_may_be_null_and_only_text_leaves_them_out() {
    let message = Message::new(Role::Assistant, "x");
    let with_null = json!({"role": "assistant", "content": "x", "tool_calls": null});
    assert_eq!(serde_json::from_value::<Message>(with_null).unwrap(), message);
    assert_eq!(json!(message), json!({"role": "assistant", "content": "x"}));

    let mut tokens = vec![
        Token::Struct { name: "Message", len: 6 },
        Token::Str("role"),
        Token::UnitVariant { name: "Role", variant: "assistant" },
        Token::Str("content"),
        Token::Str("x"),
    ];
    for field in ["name", "reasoning_content", "tool_calls", "tool_call_id"] {
        tokens.extend([Token::Str(field), Token::None]);
    }
    tokens.push(Token::StructEnd);
    assert_tokens(&message.compact(), &tokens);
}
