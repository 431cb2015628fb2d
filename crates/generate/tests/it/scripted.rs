//! A model that says what it is told to, and a tokenizer with one token for each byte.

use std::fs;

use headspan_generate::{Candidate, Error, Feed, Generator, Limits, Model, TextFiles, Wanted};
use serde_json::{Map, Value, json};

/// The special token that `tokenizer_config.json` calls the end.
pub(crate) const END: u32 = 256;
/// A special token that nothing calls an end, unless a test does.
pub(crate) const OTHER: u32 = 257;
/// An id of the model's that has no text.
pub(crate) const BLANK: u32 = 290;
pub(crate) const LIMITS: Limits = Limits { vocabulary: 300, context: 200, sequences: 2 };

/// Drops earlier reasoning, as Qwen3's does.
const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}:\
    {{ m.content.split('</think>')[-1] }}<end>{% endfor %}a:";

/// The logits that follow a sequence, as the few that are not far below the rest.
type Script = Box<dyn Fn(&[u32]) -> Vec<(u32, f32)>>;

pub(crate) struct Scripted {
    script: Script,
    limits: Limits,
    sequences: [Vec<u32>; LIMITS.sequences],
    pub(crate) tokens_fed: usize,
}

impl Scripted {
    pub(crate) fn new(script: impl Fn(&[u32]) -> Vec<(u32, f32)> + 'static) -> Self {
        let script = Box::new(script);
        Self { script, limits: LIMITS, sequences: Default::default(), tokens_fed: 0 }
    }

    pub(crate) fn with_vocabulary(self, vocabulary: usize) -> Self {
        Self { limits: Limits { vocabulary, ..self.limits }, ..self }
    }
}

impl Model for Scripted {
    type Error = Error;

    fn limits(&self) -> Limits {
        self.limits
    }

    /// Returns more than is wanted, as a model may.
    fn feed(&mut self, feeds: &[Feed<'_>], _: Wanted) -> Result<Vec<Vec<Candidate>>, Error> {
        let mut candidates = Vec::new();
        for feed in feeds {
            let sequence = &mut self.sequences[feed.sequence];
            sequence.extend(feed.tokens);
            assert!(!feed.tokens.is_empty() && sequence.len() <= LIMITS.context);
            self.tokens_fed += feed.tokens.len();
            let likely = (self.script)(sequence).into_iter();
            candidates.push(likely.map(|(id, logit)| Candidate { id, logit }).collect());
        }
        Ok(candidates)
    }

    fn truncate(&mut self, sequence: usize, len: usize) -> Result<(), Error> {
        self.sequences[sequence].truncate(len);
        Ok(())
    }
}

pub(crate) fn generator(
    generation_config: Value,
    script: impl Fn(&[u32]) -> Vec<(u32, f32)> + 'static,
) -> Generator<Scripted> {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in [
        ("tokenizer.json", byte_tokenizer()),
        ("tokenizer_config.json", json!({"eos_token": "<end>", "chat_template": TEMPLATE})),
        ("generation_config.json", generation_config),
    ] {
        fs::write(folder.path().join(name), format!("\u{feff}{content}")).unwrap();
    }
    Generator::new(Scripted::new(script), TextFiles::read(folder.path()).unwrap())
}

/// A generator that answers a prompt of one token with `reply`, and then ends.
pub(crate) fn reciting(generation_config: Value, reply: Vec<u32>) -> Generator<Scripted> {
    generator(generation_config, move |seen| {
        vec![(*reply.get(seen.len() - 1).unwrap_or(&END), 0.0)]
    })
}

pub(crate) fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

pub(crate) fn byte_tokenizer() -> Value {
    // A byte-level vocabulary spells printable bytes as themselves, and the rest from U+0100 on.
    let mut spare = '\u{100}'..;
    let vocabulary: Map<_, _> = (0..=255u8)
        .map(|byte| {
            let printable = matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
            let letter = if printable { byte.into() } else { spare.next().unwrap() };
            (letter.to_string(), byte.into())
        })
        .collect();
    let special = |id, content| {
        json!({"id": id, "content": content, "special": true, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false})
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
        "use_regex": false});
    json!({
        "added_tokens": [special(END, "<end>"), special(OTHER, "<other>"), special(258, "<end>!")],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
}
