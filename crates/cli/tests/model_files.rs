//! How the command finds and reads a model: GGUF files, a mock hub on loopback, and warnings.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const GENERATE: &str =
    "generate --tokens 1,2,3 --max-tokens 6 --kv-cache f32 --activations f32 --json";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../qwen3/tests/fixtures").join(name)
}

fn gguf(name: &str) -> Vec<u8> {
    fs::read(fixture(&format!("gguf/{name}.gguf"))).unwrap()
}

/// `bytes` with each `old` overwritten by `new`, from its start.
fn patched(mut bytes: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let places = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(old)));
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| bytes[at..at + new.len()].copy_from_slice(new));
    bytes
}

/// A scratch folder to run in, with its own cache, and a hub whose every repository has `files`.
struct Place {
    folder: TempDir,
    endpoint: String,
    requests: Arc<AtomicUsize>,
}

struct Outcome {
    succeeded: bool,
    out: String,
    messages: String,
}

impl Place {
    fn new(files: Vec<(&'static str, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(AtomicUsize::new(0));
        let counted = requests.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                counted.fetch_add(1, Ordering::Relaxed);
                answer(stream.unwrap(), &files);
            }
        });
        Self { folder: tempfile::tempdir().unwrap(), endpoint, requests }
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn run(&self, words: &str, model: &str) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_headspan"));
        command.args(words.split(' ')).args(["--threads", "1", "--model", model]);
        command.env_clear().env("HOME", self.folder.path()).current_dir(self.folder.path());
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HUB_CACHE", "cache");
        let output = command.env("HEADSPAN_MACHINE", "builtin").output().unwrap();
        let [out, messages] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Outcome { succeeded: output.status.success(), out, messages }
    }

    #[track_caller]
    fn json(&self, words: &str, model: &str) -> Value {
        let Outcome { succeeded, out, messages } = self.run(words, model);
        assert!(succeeded, "{model}: {messages}");
        serde_json::from_str(&out).unwrap()
    }

    #[track_caller]
    fn reply(&self, model: &str) -> Vec<Value> {
        self.json(GENERATE, model)["tokens"].as_array().unwrap().clone()
    }

    #[track_caller]
    fn assert_refused(&self, words: &str, model: &str, cause: &str) {
        let Outcome { succeeded, messages, .. } = self.run(words, model);
        assert!(!succeeded && messages.contains(cause), "{model}: no `{cause}` in {messages}");
    }

    fn downloaded(&self, repository: &str) -> usize {
        let blobs = self.folder.path().join(format!("cache/models--o--{repository}/blobs"));
        fs::read_dir(blobs).map_or(0, Iterator::count)
    }
}

fn answer(mut stream: TcpStream, files: &[(&str, Vec<u8>)]) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = lines[0].split(' ').nth(1).unwrap();
    let asked = path.splitn(6, '/').nth(5);
    let (head, body) = match files.iter().find(|(name, _)| Some(*name) == asked) {
        _ if path.starts_with("/o/gated/") => {
            ("403 No\r\nx-error-message: Your request awaits a review.".into(), Vec::new())
        }
        _ if path.starts_with("/api/models/o/expired-gguf/") => {
            ("401 Who".into(), br#"{"error": "Expired\u001b[2J"}"#.to_vec())
        }
        _ if path.starts_with("/api/") => {
            let siblings = Vec::from_iter(files.iter().map(|(name, _)| json!({"rfilename": name})));
            ("200 OK".into(), json!({"sha": COMMIT, "siblings": siblings}).to_string().into_bytes())
        }
        Some((_, bytes)) => {
            let hash = digest(&SHA256, bytes);
            let etag: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            (format!("200 OK\r\netag: \"{etag}\""), bytes.clone())
        }
        None => ("404 No\r\nx-error-code: EntryNotFound".into(), Vec::new()),
    };
    let head = format!(
        "HTTP/1.1 {head}\r\nx-repo-commit: {COMMIT}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
        body.len()
    );
    let body = if lines[0].starts_with("GET") { &body[..] } else { &[] };
    // A client that wants only the header hangs up early.
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
}

#[test]
fn a_gguf_loads_by_its_path_or_its_folder() {
    let place = Place::new(Vec::new());
    let expected = place.reply(fixture("qwen2").to_str().unwrap());
    place.write("one/m.gguf", gguf("qwen2"));
    place.write("one/mmproj-F16.gguf", "");
    place.write("one/config.json", "{}");
    place.write("sha256-0123", gguf("qwen2"));
    for model in ["one/m.gguf", "one", "sha256-0123"] {
        assert_eq!(place.reply(model), expected, "{model}");
    }
    place.write("one/n.gguf", "version https://git-lfs.github.com/spec/v1\n");
    place.write("cut.gguf", &gguf("qwen2")[..50_000]);
    for (model, cause) in [
        ("one", "several GGUF models, so name one of m.gguf, n.gguf"),
        ("one/n.gguf", "Git LFS pointer"),
        ("one/absent.gguf", "there is no model at `one/absent.gguf`"),
        ("cut.gguf", "cut off at 50000 bytes, before the end of the tensor"),
    ] {
        place.assert_refused(GENERATE, model, cause);
    }
    assert_eq!(place.requests.load(Ordering::Relaxed), 0);
}

#[test]
fn a_repository_gives_the_file_that_is_named_and_then_needs_no_request() {
    let place = Place::new(vec![
        ("m-Q4_K_M.gguf", gguf("qwen2")),
        ("Q8_0/m-Q8_0.gguf", gguf("qwen3-tied")),
    ]);
    let [default, other] =
        ["qwen2", "qwen3-tied"].map(|name| place.reply(fixture(name).to_str().unwrap()));
    assert_ne!(default, other);
    assert!(place.run("plan", "o/m:q8_0").succeeded);
    assert_eq!(place.downloaded("m"), 0);
    assert_eq!(place.reply("o/m:q8_0"), other);
    assert_eq!(place.downloaded("m"), 1);
    assert_eq!([place.reply("o/m"), place.reply("o/fresh")], [&default[..]; 2]);

    let requests = place.requests.load(Ordering::Relaxed);
    assert_eq!(place.reply("https://huggingface.co/o/m"), default);
    for model in ["hf.co/o/m:Q8_0", "https://huggingface.co/o/m/blob/main/Q8_0/m-Q8_0.gguf"] {
        assert_eq!(place.reply(model), other, "{model}");
    }
    assert_eq!(place.requests.load(Ordering::Relaxed), requests);
}

#[test]
fn a_configuration_beside_gguf_files_does_not_hide_them() {
    let config = fs::read(fixture("qwen2/config.json")).unwrap();
    let place = Place::new(vec![("config.json", config), ("m.gguf", gguf("qwen2"))]);
    let expected = place.reply(fixture("qwen2").to_str().unwrap());
    assert_eq!(
        [place.reply("o/m"), place.reply("o/m"), place.reply("o/m-GGUF")],
        [&expected[..]; 3]
    );
}

#[test]
fn what_is_not_supported_is_refused_before_it_is_downloaded() {
    let norm =
        |kind: u8| [&b"output_norm.weight\x01\0\0\0\x20\0\0\0\0\0\0\0"[..], &[kind]].concat();
    let place = Place::new(vec![
        ("m-A.gguf", patched(gguf("qwen3-tied"), b"qwen3", b"mamba")),
        ("m-B.gguf", patched(gguf("qwen3-tied"), &norm(0), &norm(19))),
        ("m-C.gguf", patched(gguf("qwen3-tied"), b"none", b"rwkv")),
        ("m-D-00001-of-00002.gguf", gguf("qwen3-tied")),
    ]);
    for (model, cause) in [
        ("o/m:A", "the architecture `mamba` is not supported"),
        ("o/m:B", "`output_norm.weight` is IQ1_S, which is not supported"),
        ("o/m:C", "the tokenizer `rwkv` is not supported"),
        ("o/m:D", "the hub has no m-D-00002-of-00002.gguf in o/m"),
        ("o/m:E", "no GGUF model for `E`, only m-A.gguf, m-B.gguf"),
        ("o/m", "several GGUF models"),
    ] {
        place.assert_refused(GENERATE, model, cause);
    }
    assert_eq!(place.downloaded("m"), 0);
}

#[test]
fn whatever_is_not_applied_gets_one_warning() {
    let original: Value =
        serde_json::from_slice(&fs::read(fixture("qwen2/config.json")).unwrap()).unwrap();
    let tokenizer =
        json!({"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2, "d": 3}, "merges": []}});
    let yarn = json!({"type": "yarn", "factor": 2, "attn_factor": 0.9});
    let neutral =
        json!({"num_beams": 1, "suppress_tokens": [], "max_length": 20, "typical_p": null});
    for (file, fields, warning) in [
        ("generation_config.json", neutral, None),
        ("config.json", json!({"rope_scaling": yarn}), Some("`attn_factor` is not applied")),
        ("config.json", json!({"rope_parameters": null}), Some("does not give its `rope_theta`")),
        (
            "config.json",
            json!({"num_hidden_layers": 1}),
            Some("12 of the checkpoint's tensors are not used"),
        ),
        ("config.json", json!({"auto_map": {"AutoModel": "a.B"}}), Some("`auto_map`, is not run")),
        ("config.json", json!({"num_beams": 4}), Some("`num_beams` is not applied")),
        (
            "generation_config.json",
            json!({"suppress_tokens": [1]}),
            Some("`suppress_tokens` is not"),
        ),
        ("tokenizer_config.json", json!({"add_eos_token": true}), Some("`add_eos_token` is true")),
        (
            "tokenizer_config.json",
            json!({"added_tokens_decoder": {"9": {"content": "<x>"}}}),
            Some("cannot have the id 9"),
        ),
        ("adapter_config.json", json!({}), Some("adapter")),
    ] {
        let place = Place::new(Vec::new());
        place.write("m/model.safetensors", fs::read(fixture("qwen2/model.safetensors")).unwrap());
        place.write("m/config.json", original.to_string());
        place.write("m/tokenizer.json", tokenizer.to_string());
        let mut content = if file == "config.json" { original.clone() } else { json!({}) };
        content.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        place.write(&format!("m/{file}"), content.to_string());
        let Outcome { succeeded, messages, .. } = place.run(&format!("{GENERATE} --ranks 2"), "m");
        let warnings =
            Vec::from_iter(messages.lines().filter(|line| line.to_lowercase().contains("warn")));
        assert!(
            succeeded && warnings.len() == usize::from(warning.is_some()),
            "{fields}: {messages}"
        );
        assert!(warning.is_none_or(|warning| warnings[0].contains(warning)), "{messages}");
    }
    let llama = fixture("llama");
    let scaled = format!("{GENERATE} --rope-scaling yarn:2");
    Place::new(Vec::new()).assert_refused(
        &scaled,
        llama.to_str().unwrap(),
        "own `llama3` RoPE scaling",
    );
}

#[test]
fn a_refusal_gives_the_reason_and_the_source_of_the_token() {
    let place = Place::new(Vec::new());
    place.write(".cache/huggingface/token", "secret");
    place.assert_refused(GENERATE, "o/gated", "Your request awaits a review (the token came from");
    place.assert_refused(GENERATE, "o/expired-gguf", "Expired [2J (the token came from");
}
