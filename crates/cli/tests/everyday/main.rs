//! The command in a terminal, under memory limits, and behind slow readers.

mod chat;
mod limits;

use std::fs;
use std::path::Path;

use serde_json::{Map, json};
use tempfile::TempDir;

const HEADSPAN: &str = env!("CARGO_BIN_EXE_headspan");

/// A tiny model with a long context, whose tokens are the printable ASCII characters.
fn talking_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let write = |file, text: String| fs::write(folder.path().join(file), text).unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../qwen3/tests/fixtures/qwen3-tied");
    fs::copy(fixture.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let mut config: Map<_, _> =
        serde_json::from_slice(&fs::read(fixture.join("config.json")).unwrap()).unwrap();
    config.insert("max_position_embeddings".into(), json!(1 << 16));
    config.remove("eos_token_id");
    write("config.json", json!(config).to_string());
    let letters = (' '..='~').chain(['\n']).zip(0..);
    let vocabulary: Map<_, _> = letters.map(|(letter, id)| (letter.into(), id.into())).collect();
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    write("tokenizer.json", json!({"model": model, "decoder": {"type": "Fuse"}}).to_string());
    let template = "{% for m in messages if m.role != 'assistant' %}{{ m.content }};{% endfor %}\
        {% if enable_thinking %}<think>{% endif %}";
    write("chat_template.jinja", template.into());
    folder
}
