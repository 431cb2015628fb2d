use std::fs::{self, File};
use std::os::unix::fs::symlink;

use headspan_generate::{Error, TextFiles};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::scripted::byte_tokenizer;
use crate::{assert_refused, seeded};

const SETTINGS: [&str; 4] =
    ["config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"];

fn read(file: &str, content: impl AsRef<[u8]>) -> Result<TextFiles, Error> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(file), content).unwrap();
    TextFiles::read(folder.path())
}

#[test]
fn what_stands_in_for_a_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(TextFiles::read(folder.path().join("absent")), "absent: No such file");
    for file in SETTINGS.into_iter().chain(["tokenizer.json", "chat_template.jinja"]) {
        assert_refused(read(file, "version https://git-lfs.github.com/spec/v1\n"), "Git LFS");
        assert_refused(read(file, b"{\"caf\xe9\": 1}"), "it is not UTF-8");
        let path = folder.path().join(file);
        for (target, cause) in [("absent", "is not there"), ("/dev/zero", "not an ordinary file")] {
            symlink(target, &path).unwrap();
            assert_refused(TextFiles::read(folder.path()), cause);
            fs::remove_file(&path).unwrap();
        }
        File::create(&path).unwrap().set_len(1 << 30).unwrap();
        assert_refused(TextFiles::read(folder.path()), "it has 1073741824 bytes, over");
        fs::remove_file(&path).unwrap();
    }
}

#[test]
fn a_tokenizer_whose_parts_do_not_fit_is_refused() {
    let model = |merges| json!({"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": merges});
    let unknown_merge = json!({"model": model(json!(["a b"]))});
    assert_refused(read("tokenizer.json", unknown_merge.to_string()), "tokenizer.json is damaged");
    let huge_number = r#"{"decoder": {"type": "Strip", "stop": 1e999}}"#;
    assert_refused(read("tokenizer.json", huge_number), "tokenizer.json is damaged");
    for (start, stop) in [(0, 2), (1, 1)] {
        let strip = json!({"type": "Strip", "content": "a", "start": start, "stop": stop});
        let strips_too_much = json!({"model": model(json!([])), "decoder": strip});
        let files = read("tokenizer.json", strips_too_much.to_string()).unwrap();
        assert_refused(files.tokenizer().unwrap().decode(&[0]), "the tokenizer failed");
    }
}

#[test]
fn deep_nesting_is_refused() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    for (file, field) in [
        ("tokenizer.json", "decoder"),
        ("tokenizer_config.json", "chat_template"),
        ("generation_config.json", "eos_token_id"),
    ] {
        assert_refused(read(file, format!("{{\"{field}\": {deep}}}")), "is damaged");
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let key = || "name|template|content|default";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        key().prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 8, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((key(), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_cut_off_tokenizer_is_refused(at: prop::sample::Index) {
        let whole = byte_tokenizer().to_string().into_bytes();
        assert_refused(read("tokenizer.json", &whole[..at.index(whole.len())]), "tokenizer.json");
    }

    #[test]
    fn any_setting_is_taken_or_refused_with_its_file(
        field in "eos_token_id|do_sample|temperature|top_k|top_p|eos_token|chat_template",
        value in any_json(),
    ) {
        for file in SETTINGS {
            if let Err(error) = read(file, json!({&field: value}).to_string()) {
                prop_assert!(error.to_string().contains(&format!("/{file} is damaged")), "{error}");
            }
        }
    }
}
