//! The tokenizer, the template and the defaults of a GGUF file.

#[path = "../../../gguf/tests/writer/mod.rs"]
mod writer;

use std::path::PathBuf;
use std::{env, fs};

use headspan_generate::{Error, Generator, Message, Options, Prompt, Role, TextFiles};
use serde_json::{Value, json};

use self::writer::Writer;
use crate::declared::reply_of;
use crate::scripted::{Scripted, byte_tokenizer, ids};
use crate::{assert_refused, options};

/// After the 256 bytes, each with its type.
const MORE: [(&str, u8); 9] = [
    ("12", 1),
    ("Ã©", 1),
    ("abc", 1),
    ("</s>", 1),
    ("<think>", 4),
    ("<|im_end|>", 3),
    ("<|endoftext|>", 3),
    ("<|im_start|>", 3),
    ("[PAD264]", 5),
];

fn in_order(vocabulary: &Value) -> Vec<&str> {
    let mut tokens: Vec<_> = vocabulary.as_object().unwrap().iter().collect();
    tokens.sort_by_key(|(_, id)| id.as_u64());
    tokens.into_iter().map(|(text, _)| text.as_str()).collect()
}

fn read_keys(keys: Value) -> Result<TextFiles, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    Writer::default().with(keys).save(&path);
    TextFiles::read(path)
}

fn read(changes: Value) -> Result<TextFiles, Error> {
    let bytes = byte_tokenizer();
    let tokens = [in_order(&bytes["model"]["vocab"]), MORE.map(|(text, _)| text).into()].concat();
    let kinds = [vec![1; 256], MORE.map(|(_, kind)| kind).into()].concat();
    let mut keys = json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": ["1 2", "Ã ©"],
        "tokenizer.ggml.bos_token_id": 263,
        "tokenizer.ggml.eos_token_id": 261,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
    });
    keys.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    read_keys(keys)
}

#[test]
fn each_family_cuts_text_in_its_own_way() {
    let decomposed = ids("e\u{301}");
    for (pre, digits, accent, word) in [
        ("qwen2", ids("12"), vec![257], ids("abc")),
        ("smollm", ids("12"), decomposed.clone(), ids("abc")),
        ("gpt-2", vec![256], decomposed.clone(), ids("abc")),
        ("llama-bpe", vec![256], decomposed, vec![258]),
    ] {
        let files = read(json!({"tokenizer.ggml.pre": pre})).unwrap();
        let tokenizer = files.tokenizer().unwrap();
        let beginning = if pre == "llama-bpe" { &[263][..] } else { &[] };
        assert_eq!(tokenizer.beginning(), beginning);
        for (text, ids) in [("12", digits), ("e\u{301}", accent), ("abc", word)] {
            assert_eq!(
                tokenizer.encode(text).unwrap(),
                [beginning, &ids].concat(),
                "{pre}: {text}"
            );
        }
    }
}

#[test]
fn tokens_are_what_their_types_and_keys_say() {
    let files =
        read(json!({"tokenizer.ggml.add_bos_token": true, "tokenizer.ggml.add_eos_token": true}))
            .unwrap();
    let tokenizer = files.tokenizer().unwrap();
    let ids = tokenizer.encode("a<think>b").unwrap();
    assert_eq!(ids, [263, 97, 260, 98, 261]);
    assert_eq!(tokenizer.decode(&ids).unwrap(), "a<think>b");
    assert_eq!(tokenizer.vocabulary(), 264);
    let messages = [Message::new(Role::User, "a")];
    let prompt = files.template().unwrap().render(&messages, &Options::default()).unwrap();
    assert_eq!(prompt, "<|im_start|>a<|im_end|>");
    assert!(!files.template().unwrap().takes_tools());
    let files = read(json!({"tokenizer.chat_template.tool_use": "a"})).unwrap();
    assert!(files.template().unwrap().takes_tools());
}

#[test]
fn only_control_tokens_end_a_reply() {
    for end in [261, 262] {
        let said = vec![259, 260, 263, end];
        assert_eq!(reply_of(read(json!({})).unwrap(), said.clone()), said);
    }
    let no_vocabulary = read(json!({"tokenizer.ggml.model": "none"})).unwrap();
    assert_refused(no_vocabulary.tokenizer(), "only token ids");
    assert_eq!(reply_of(no_vocabulary, vec![262, 261]), [262, 261]);
}

#[test]
fn the_file_says_how_to_sample() {
    let distinct = |keys: Value| {
        let model = Scripted::new(|_| vec![(97, 0.2), (98, 0.1), (99, 0.0)]);
        let options = options(|options| (options.max_tokens, options.seed) = (Some(60), Some(1)));
        let mut generator = Generator::new(model, read(keys).unwrap());
        let replies = generator.generate(&[Prompt::Tokens(vec![1])], &options).unwrap().replies();
        std::collections::BTreeSet::from_iter(replies.unwrap().remove(0).tokens).len()
    };
    assert_eq!(distinct(json!({})), 1);
    assert_eq!(distinct(json!({"general.sampling.temp": 1.0})), 3);
    assert_eq!(distinct(json!({"general.sampling.temp": 0.001})), 1);
    assert_eq!(distinct(json!({"general.sampling.top_k": 2})), 2);
    assert_eq!(distinct(json!({"general.sampling.top_p": 0.5})), 2);
    assert_eq!(distinct(json!({"general.sampling.min_p": 0.85})), 2);
}

#[test]
fn a_tokenizer_that_cannot_be_built_exactly_is_refused_by_name() {
    for (changes, cause) in [
        (json!({"tokenizer.ggml.model": "llama"}), "SentencePiece, is not supported"),
        (json!({"tokenizer.ggml.pre": "tekken"}), "`tekken` is not supported"),
        (json!({"tokenizer.ggml.pre": null}), "without `tokenizer.ggml.pre`"),
        (json!({"tokenizer.ggml.merges": null}), "`tokenizer.ggml.merges` must be present"),
        (json!({"tokenizer.ggml.merges": ["12"]}), "the merge \"12\" is not a pair"),
        (json!({"tokenizer.ggml.merges": ["1 3"]}), "in the GGUF file"),
        (json!({"tokenizer.ggml.token_type": [1]}), "265 tokens have 1 types"),
        (
            json!({"tokenizer.ggml.tokens": ["a", "a"], "tokenizer.ggml.token_type": null}),
            "0 and 1 are both",
        ),
        (json!({"tokenizer.ggml.eos_token_id": -1}), "`tokenizer.ggml.eos_token_id` must be"),
    ] {
        assert_refused(read(changes), cause);
    }
}

/// The keys are those that llama.cpp's converter writes for this tokenizer.
#[test]
#[ignore = "needs Qwen3-0.6B's published files in HEADSPAN_QWEN3_FILES"]
fn needs_qwen3_files_a_gguf_gives_the_ids_of_tokenizer_json() {
    let folder = PathBuf::from(env::var_os("HEADSPAN_QWEN3_FILES").unwrap());
    let json: Value =
        serde_json::from_slice(&fs::read(folder.join("tokenizer.json")).unwrap()).unwrap();
    let mut tokens = in_order(&json["model"]["vocab"]);
    let mut kinds = vec![1; tokens.len()];
    for added in json["added_tokens"].as_array().unwrap() {
        tokens.push(added["content"].as_str().unwrap());
        kinds.push(if tokens[kinds.len()].starts_with("<|") { 3 } else { 4 });
    }
    let join =
        |pair: &Value| format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    let merges = Vec::from_iter(json["model"]["merges"].as_array().unwrap().iter().map(join));
    let gguf = read_keys(json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": merges,
    }));
    let (gguf, published) = (gguf.unwrap(), TextFiles::read(folder).unwrap());
    let (gguf, published) = (gguf.tokenizer().unwrap(), published.tokenizer().unwrap());
    assert_eq!(gguf.vocabulary(), published.vocabulary());
    assert_eq!(gguf.encode("a<think>b").unwrap(), [64, 151_667, 65]);

    let pieces = [
        "Hello",
        " world",
        "cafe\u{301}",
        "café",
        "I'LL",
        "'s",
        " ",
        "   ",
        "\n",
        "\r\n\t",
        "12345",
        "٣",
        "3.14",
        "?!",
        "你好",
        "ก่อน",
        "🦙",
        "👩‍🔬",
        "</s>",
        "<think>",
        "</think>",
        "<|im_end|>",
        "<tool_call>",
        "<|im_",
        "\u{212b}",
        "\0",
    ];
    for text in pieces.iter().flat_map(|a| pieces.map(|b| format!("{a}{b}{a}"))) {
        let ids = published.encode(&text).unwrap();
        assert_eq!(gguf.encode(&text).unwrap(), ids, "{text:?}");
        assert_eq!(gguf.decode(&ids).unwrap(), published.decode(&ids).unwrap(), "{text:?}");
    }
}
