use std::collections::HashMap;
use std::path::Path;
use std::{env, fs};

use headspan_generate::{Error, Message, Options, Role, TextFiles};
use serde::Deserialize;
use serde_json::json;

use crate::{assert_refused, options};

const OWN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/template");

/// Holds the folder's template to what `tests/fixtures/write.py` recorded under `name`.
fn assert_renders_as_transformers(folder: impl AsRef<Path>, name: &str) {
    #[derive(Deserialize)]
    struct Case {
        messages: Vec<Message>,
        thinking: Option<bool>,
        texts: HashMap<String, String>,
    }
    let files = TextFiles::read(folder).unwrap();
    let cases: Vec<Case> = serde_json::from_str(include_str!("../fixtures/rendered.json")).unwrap();
    assert_eq!(cases.len(), 12);
    for case in cases {
        let options = options(|o| o.thinking = case.thinking);
        let text = files.template().unwrap().render(&case.messages, &options).unwrap();
        assert_eq!(text, case.texts[name]);
    }
}

fn render(file: &str, content: &str) -> Result<String, Error> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(file), content).unwrap();
    let messages = [Message::new(Role::User, "Hi")];
    TextFiles::read(folder.path())?.template()?.render(&messages, &Options::default())
}

#[test]
#[ignore = "needs Qwen3-0.6B's published files in HEADSPAN_QWEN3_FILES"]
fn needs_qwen3_files_its_template_renders_as_in_transformers() {
    assert_renders_as_transformers(env::var_os("HEADSPAN_QWEN3_FILES").unwrap(), "qwen3");
}

#[test]
fn a_template_in_its_own_file_renders_as_in_transformers_however_it_is_saved() {
    assert_renders_as_transformers(OWN, "template");
    let windows = tempfile::tempdir().unwrap();
    for file in ["chat_template.jinja", "tokenizer_config.json"] {
        let text = fs::read_to_string(Path::new(OWN).join(file)).unwrap().replace('\n', "\r\n");
        let bytes: Vec<_> =
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        fs::write(windows.path().join(file), bytes).unwrap();
    }
    assert_renders_as_transformers(windows.path(), "template");
}

#[test]
fn of_several_templates_the_default_is_taken() {
    let named = |name| json!({"name": name, "template": name});
    let config = json!({"chat_template": [named("tools"), named("default")]});
    assert_eq!(render("tokenizer_config.json", &config.to_string()).unwrap(), "default");
}

#[test]
fn there_is_no_fallback_for_a_missing_or_failing_template() {
    assert_refused(render("tokenizer_config.json", "{}"), "no chat template");
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    let doubling = "{% set n = namespace(s='x') %}{% for _ in range(30) %}\
        {% set n.s = n.s ~ n.s %}{% endfor %}";
    for (source, cause) in [
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (endless, "runs for too long"),
        (doubling, "runs for too long"),
    ] {
        assert_refused(render("chat_template.jinja", source), cause);
    }
}

#[test]
fn what_templates_write_for_transformers_alone_is_understood() {
    for (source, text) in [
        ("a {%- generation -%} generation {%- endgeneration %}b", "agenerationb"),
        ("{{ 'é<' | tojson(ensure_ascii=False) }}", "\"é<\""),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("{{ '5551234567 {:>3}'.format(1) }}", "5551234567   1"),
    ] {
        assert_eq!(render("chat_template.jinja", source).unwrap(), text);
    }
}

#[test]
fn a_template_cannot_exhaust_the_memory_or_the_stack() {
    let shared = "{% set n = namespace(a='x' * 9999) %}\
        {% for _ in range(30) %}{% set n.a = [n.a, n.a] %}{% endfor %}";
    for (source, cause) in [
        ("{{ [1] | tojson(indent=99999999999) }}".into(), "too much text"),
        ("{{ '{:>99999999999}'.format('a') }}".into(), "too much text"),
        ("{{ ('{0}' * 99999).format('a' * 999999) }}".into(), "too much text"),
        (format!("{shared}{{{{ n.a }}}}"), "too much text"),
        (format!("{shared}{{{{ n.a | tojson }}}}"), "too much text"),
        (format!("{shared}{{{{ ''.join(n.a) }}}}"), "too much text"),
        ("{% set n = namespace() %}{% set n.a = n %}{{ n }}".into(), "nested too deeply"),
        (format!("{{{{ {}", "-".repeat(130_000)), "syntax error"),
        ("x".repeat(140_000), "it has 140000 bytes, over 131072"),
    ] {
        assert_refused(render("chat_template.jinja", &source), cause);
    }
    let config = json!({"chat_template": "x".repeat(140_000)}).to_string();
    assert_refused(render("tokenizer_config.json", &config), "over 131072 bytes");
}
