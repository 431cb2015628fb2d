//! A long chat leaks nothing. This measures the whole process, so it is the only test in its own.

#![cfg(target_os = "linux")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use headspan_engine::text::{Message, Options, Role};
use headspan_engine::{Engine, EngineOptions, Strategy};
use serde_json::{Map, json};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../qwen3/tests/fixtures/qwen3-tied");
const TEMPLATE: &str = "{% for m in messages %}w1 {{ m.content }} w2 {% endfor %}w1";

const CONVERSATIONS: usize = 25;
const TURNS: usize = 8;
const REPLY_TOKENS: usize = 4;

/// A channel holds a block of messages more or less from one moment to the next. This is under 24
/// bytes a turn.
const HEAP_SLACK: usize = 4 << 10;
/// The cache's pages bypass the allocator. Keeping one a conversation would add 0.8 MB.
const RESIDENT_SLACK: usize = 256 << 10;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn resident_bytes() -> usize {
    let summary = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let kibibytes = summary.split_once("Anonymous:").unwrap().1.split_whitespace().next();
    kibibytes.unwrap().parse::<usize>().unwrap() << 10
}

/// The test model, with a word for each of its tokens.
fn write_model(folder: &Path) {
    for file in ["config.json", "model.safetensors"] {
        fs::copy(Path::new(MODEL).join(file), folder.join(file)).unwrap();
    }
    let words: Map<_, _> = (0..101).map(|id| (format!("w{id}"), id.into())).collect();
    let tokenizer = json!({
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
    });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.join("chat_template.jinja"), TEMPLATE).unwrap();
}

/// Each `topic` has other words, and the same lengths.
fn converse(engine: &mut Engine, topic: usize) {
    let (mut messages, mut options) = (Vec::new(), Options::default());
    options.max_tokens = Some(REPLY_TOKENS);
    for turn in 0..TURNS {
        messages.push(Message::new(Role::User, format!("w{} ", 10 + topic + turn).repeat(10)));
        // A reader that gives up must leave nothing behind either.
        engine.converse(&messages, &options).unwrap().next().unwrap().unwrap();
        let reply = engine.converse(&messages, &options).unwrap().replies().unwrap().remove(0);
        assert_eq!(reply.tokens.len(), REPLY_TOKENS);
        assert_eq!(reply.cached_tokens, reply.prompt_tokens.len() - 1);
        messages.push(Message::new(Role::Assistant, reply.text));
    }
}

#[test]
fn a_long_chat_leaks_nothing() {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path());
    for strategy in [Strategy::Headwise, Strategy::Sequence] {
        let mut options = EngineOptions::default();
        (options.launch.ranks, options.launch.threads) = (Some(2), Some(1));
        options.split.strategy = strategy;
        let mut engine = Engine::load(folder.path(), &options).unwrap().unwrap();

        // These grow every buffer to its size.
        (0..3).for_each(|topic| converse(&mut engine, topic));
        let (resident, heap) = (resident_bytes(), HEAP_BYTES.load(Relaxed));
        (3..3 + CONVERSATIONS).for_each(|topic| converse(&mut engine, topic));

        let grown = HEAP_BYTES.load(Relaxed).saturating_sub(heap);
        assert!(grown <= HEAP_SLACK, "{strategy}: the heap grew by {grown} bytes");
        let grown = resident_bytes().saturating_sub(resident);
        assert!(grown <= RESIDENT_SLACK, "{strategy}: the resident size grew by {grown} bytes");
    }
}
