//! Special tokens, wherever a model's files declare them.

use std::fs;

use headspan_generate::{Generator, Message, Options, Prompt, Role, TextFiles};
use serde_json::{Value, json};

use crate::options;
use crate::scripted::{Scripted, byte_tokenizer};

fn read(files: &Value) -> TextFiles {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files.as_object().unwrap() {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    TextFiles::read(folder.path()).unwrap()
}

fn cases() -> Vec<Value> {
    serde_json::from_str(include_str!("../fixtures/declared.json")).unwrap()
}

/// The tokens of the reply of a model that would say `tokens` for ever.
pub(crate) fn reply_of(files: TextFiles, tokens: Vec<u32>) -> Vec<u32> {
    let options = options(|options| options.max_tokens = Some(tokens.len() + 1));
    let model = Scripted::new(move |seen| vec![(tokens[(seen.len() - 1) % tokens.len()], 0.0)]);
    let mut generator = Generator::new(model, files);
    generator
        .generate(&[Prompt::Tokens(vec![3])], &options)
        .unwrap()
        .replies()
        .unwrap()
        .remove(0)
        .tokens
}

#[test]
fn a_folder_is_read_as_transformers_reads_it() {
    for case in cases() {
        let (files, name) = (read(&case["files"]), &case["name"]);
        let tokenizer = files.tokenizer().unwrap();
        let ids = tokenizer.encode(case["input"].as_str().unwrap()).unwrap();
        assert_eq!(json!(ids), case["ids"], "{name}");
        assert_eq!(tokenizer.decode(&ids).unwrap(), case["text"], "{name}");
        let messages = [Message::new(Role::User, "a")];
        let prompt = files.template().unwrap().render(&messages, &Options::default()).unwrap();
        assert_eq!(prompt, case["prompt"], "{name}");
        if let Some(end) = case["end"].as_u64() {
            assert_eq!(reply_of(files, vec![3, end as u32]), [3, end as u32], "{name}");
        }
    }
}

#[test]
fn a_token_that_tokenizer_json_skips_does_not_shift_the_next() {
    let mut tokenizer = byte_tokenizer();
    tokenizer["added_tokens"].as_array_mut().unwrap().remove(1);
    let config = json!({"added_tokens_decoder": {"257": {"content": "<think>"}}});
    let files = read(&json!({"tokenizer.json": tokenizer, "tokenizer_config.json": config}));
    assert_eq!(files.tokenizer().unwrap().encode("<end><think><end>!").unwrap(), [256, 257, 258]);
}

#[test]
fn either_file_may_ask_for_a_beginning() {
    let encoded = |config: Value| {
        let files =
            read(&json!({"tokenizer.json": byte_tokenizer(), "tokenizer_config.json": config}));
        let tokenizer = files.tokenizer().unwrap();
        (tokenizer.beginning().to_vec(), tokenizer.encode("a").unwrap())
    };
    assert_eq!(
        encoded(json!({"bos_token": "<other>", "add_bos_token": true})),
        (vec![257], vec![257, 97])
    );
    assert_eq!(encoded(json!({"bos_token": "<other>"})), (vec![], vec![97]));
    assert_eq!(encoded(json!({"bos_token": null, "add_bos_token": true})), (vec![], vec![97]));
    let llama = cases().into_iter().find(|case| case["name"] == "SentencePiece").unwrap();
    assert_eq!(read(&llama["files"]).tokenizer().unwrap().beginning(), [1]);
}

#[test]
fn a_sentence_piece_reply_goes_back_into_the_prompt_as_it_came() {
    let mut llama = cases().into_iter().find(|case| case["name"] == "SentencePiece").unwrap();
    llama["files"]["tokenizer_config.json"]["chat_template"] =
        "{% for m in messages %}<s> {{ m.content }}</s>{% endfor %}<s>".into();
    let id = |text: &str| {
        llama["files"]["tokenizer.json"]["model"]["vocab"][text].as_u64().unwrap() as u32
    };
    let [start, end, a, b] = ["<s>", "</s>", "▁a", "▁b"].map(id);
    let model = Scripted::new(move |seen| vec![(if seen.ends_with(&[b]) { end } else { b }, 0.0)]);
    let (mut generator, options) =
        (Generator::new(model, read(&llama["files"])), Options::default());

    let mut messages = vec![Message::new(Role::User, "a")];
    let first = generator.converse(&messages, &options).unwrap().replies().unwrap().remove(0);
    assert_eq!(first.text, "b");
    messages.extend([Message::new(Role::Assistant, first.text), Message::new(Role::User, "a")]);
    let second = generator.converse(&messages, &options).unwrap().replies().unwrap().remove(0);
    assert_eq!(second.prompt_tokens, [start, a, end, start, b, end, start, a, end, start]);

    // Raw text goes on from where it stops, so there the space belongs to the reply.
    let raw = generator.generate(&[Prompt::Raw("a".into())], &options).unwrap().replies();
    assert_eq!(raw.unwrap()[0].text, " b");
}
