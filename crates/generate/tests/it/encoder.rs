use std::fs;

use headspan_generate::{Encoder, TextFiles};
use serde_json::{Map, json};

/// In the style of SentencePiece: a mark before the text, merges across words, and bytes for the
/// letters that it lacks.
fn files() -> TextFiles {
    let pieces =
        ["<s>", "</s>", "▁", "a", "b", "\n", "▁a", "aa", "ab", "b▁", "b▁a", "<0xC3>", "<0xA9>"];
    let vocabulary: Map<_, _> = (0..).zip(pieces).map(|(id, p)| (p.into(), json!(id))).collect();
    let merges = [["▁", "a"], ["a", "a"], ["a", "b"], ["b", "▁a"], ["b", "▁"]];
    let end = |name| json!({"SpecialToken": {"id": name, "type_id": 0}});
    let template = [end("<s>"), json!({"Sequence": {"id": "A", "type_id": 0}}), end("</s>")];
    let special = |name, id| json!({"id": name, "ids": [id], "tokens": [name]});
    let tokenizer = json!({
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": true},
        "post_processor": {"type": "TemplateProcessing", "single": template, "pair": template,
            "special_tokens": {"<s>": special("<s>", 0), "</s>": special("</s>", 1)}},
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    TextFiles::read(folder.path()).unwrap()
}

#[test]
fn a_text_in_pieces_has_the_tokens_of_the_whole() {
    let files = files();
    let tokenizer = files.tokenizer().unwrap();
    let letter = |at: u64| ['a', 'a', 'b', ' ', 'é', '\n'][(at * at % 1009 % 6) as usize];
    let long: String = (0..70_000).map(letter).collect();
    for text in ["", "ab é", &long] {
        let (mut encoder, mut ids) = (Encoder::default(), Vec::new());
        for piece in text.split_inclusive('\n') {
            ids.extend(encoder.push(tokenizer, piece).unwrap());
        }
        assert_eq!(ids.is_empty(), text.len() < 10);
        ids.extend(encoder.finish(tokenizer).unwrap());
        assert!(ids == tokenizer.encode(text).unwrap(), "{} bytes", text.len());
    }
}
