//! Structured output: `llguidance` says which tokens may come next, and only those are sampled.
//!
//! A format binds the answer alone. A reasoning model first writes `<think>`, what it likes and
//! `</think>`, and the grammar starts after that.

use std::sync::Arc;
use std::{fmt, thread};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{
    ApproximateTokEnv, INVALID_TOKEN, SimpleVob, TokEnv, TokRxInfo, TokTrie,
};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::{Error, Format, Tokenizer};

/// The longest schema or grammar. The largest in public use are a few hundred kilobytes.
pub(crate) const MAX_FORMAT_BYTES: usize = 1 << 20;

/// `llguidance` recurses along a chain of references, however long, and an overflow would end the
/// process. So it gets a stack in proportion to the format, of which it touches only what it needs.
const STACK_BYTES: usize = 8 << 20;
const STACK_PER_FORMAT_BYTE: usize = 2048;

/// The longest token that `llguidance`'s trie is sure to hold. It panics on some longer ones.
const MAX_TOKEN_BYTES: usize = 1024;

/// The trie has a root and at most one node for each byte, and panics at 2²² nodes.
const MAX_VOCABULARY_BYTES: usize = 4_000_000;

/// A space, or a new line and its indent. With no bound, a model can write white space for ever.
const JSON_WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,20}";

/// The last tokens of a prompt that say whether reasoning has begun: a tag and its white space.
const PROMPT_TAIL: usize = 4;

/// What a template leaves between the reasoning and the answer.
const GAP_NEWLINES: usize = 2;

/// A vocabulary as `llguidance` needs it. It takes a fraction of a second to make, so it is kept.
pub(crate) struct Compiler {
    factory: ParserFactory,
    markers: Arc<Markers>,
}

/// The tokens around an answer.
#[derive(Debug)]
struct Markers {
    /// `<think>` and `</think>`, if the model has them.
    think: Option<[u32; 2]>,
    /// The tokens of one and of two newlines.
    newlines: [Option<u32>; GAP_NEWLINES],
    /// Every token that does not end a reply.
    reasoning: SimpleVob,
}

/// How far one reply has come in its format.
#[derive(Clone)]
pub(crate) struct Grammar {
    matcher: Matcher,
    markers: Arc<Markers>,
    phase: Phase,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    /// The reasoning or the answer may begin.
    Opening,
    Reasoning,
    /// The answer may begin, or up to this many newlines.
    Gap(usize),
    Answer,
}

impl Compiler {
    /// For the first `vocabulary` ids of the tokenizer.
    pub(crate) fn new(
        tokenizer: &Tokenizer,
        vocabulary: usize,
        end_ids: &[u32],
    ) -> Result<Self, Error> {
        let ids = 0..vocabulary as u32;
        let ends: Vec<_> = end_ids.iter().copied().filter(|id| ids.contains(id)).collect();
        let spell = |id| {
            let mut bytes = tokenizer.token_bytes(id);
            if tokenizer.is_special_id(id) || ends.contains(&id) {
                bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
            // No grammar allows a token without bytes, and shorter ones can spell the same text.
            if bytes.len() > MAX_TOKEN_BYTES {
                bytes.clear();
            }
            bytes
        };
        let words: Vec<_> = ids.clone().map(spell).collect();
        let bytes: usize = words.iter().map(Vec::len).sum();
        if bytes > MAX_VOCABULARY_BYTES {
            return Err(refused(format_args!(
                "the model's tokens have {bytes} bytes in all, more than {MAX_VOCABULARY_BYTES}"
            )));
        }
        let mut trie = TokTrie::from(&TokRxInfo::new(ids.end, INVALID_TOKEN), &words);
        if !ends.is_empty() {
            trie = trie.with_eos_tokens(&ends);
        }
        let tag = |text| tokenizer.id_of(text).filter(|id| ids.contains(id));
        let mut reasoning = SimpleVob::alloc_ones(vocabulary);
        ends.iter().for_each(|&id| reasoning.disallow_token(id));
        let markers = Markers {
            think: tag("<think>").zip(tag("</think>")).map(Into::into),
            newlines: [trie.token_id(b"\n"), trie.token_id(b"\n\n")],
            reasoning,
        };
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(refused)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, markers: Arc::new(markers) })
    }

    pub(crate) fn compile(&self, format: &Format) -> Result<Grammar, Error> {
        let (bytes, grammar) = match format {
            Format::Json => (0, json_grammar(json!({"type": "object"}))),
            Format::JsonSchema(schema) => (schema.to_string().len(), json_grammar(schema.clone())),
            Format::Lark(source) => (source.len(), TopLevelGrammar::from_lark(source.clone())),
        };
        if bytes > MAX_FORMAT_BYTES {
            return Err(refused(format_args!(
                "it has {bytes} bytes, more than {MAX_FORMAT_BYTES}"
            )));
        }
        let compile = || {
            let mut matcher =
                Matcher::new(Ok(self.factory.create_parser(grammar).map_err(refused)?));
            // A grammar that nothing can start is refused now, and not after a prompt's prefill.
            matcher.compute_mask().map(|_| matcher).map_err(refused)
        };
        let matcher = thread::scope(|scope| {
            let builder =
                thread::Builder::new().stack_size(STACK_BYTES + STACK_PER_FORMAT_BYTE * bytes);
            let compiling = builder.spawn_scoped(scope, compile).map_err(refused)?;
            compiling.join().unwrap_or_else(|_| Err(refused("its compiler crashed")))
        })?;
        Ok(Grammar { matcher, markers: self.markers.clone(), phase: Phase::Answer })
    }
}

fn json_grammar(schema: Value) -> TopLevelGrammar {
    let mut schema = if schema == Value::Bool(true) { json!({}) } else { schema };
    if let Some(keywords) = schema.as_object_mut()
        && let Some(options) = keywords.entry("x-guidance").or_insert(json!({})).as_object_mut()
    {
        options.entry("whitespace_pattern").or_insert(JSON_WHITESPACE.into());
    }
    TopLevelGrammar::from_json_schema(schema)
}

impl Grammar {
    /// A copy for the reply to this prompt, which may have opened or closed the reasoning.
    pub(crate) fn after(&self, prompt: &[u32], tokenizer: &Tokenizer) -> Self {
        let is_text = |&&id: &&u32| !tokenizer.token_bytes(id).trim_ascii().is_empty();
        let last = prompt.iter().rev().take(PROMPT_TAIL).find(is_text).copied();
        let phase = match self.markers.think {
            Some([open, _]) if last == Some(open) => Phase::Reasoning,
            Some([_, close]) if last != Some(close) => Phase::Opening,
            _ => Phase::Answer,
        };
        Self { phase, ..self.clone() }
    }

    /// The tokens that may come next.
    pub(crate) fn allowed(&mut self) -> Result<SimpleVob, Error> {
        let Markers { think, newlines, reasoning } = &*self.markers;
        let opening = [think.map(|[open, _]| open)];
        let others = match self.phase {
            Phase::Reasoning => return Ok(reasoning.clone()),
            Phase::Opening => &opening[..],
            Phase::Gap(left) => &newlines[..left],
            Phase::Answer => &[],
        };
        let mut allowed = self.matcher.compute_mask().map_err(refused)?;
        others.iter().flatten().for_each(|&id| allowed.allow_token(id));
        Ok(allowed)
    }

    /// Takes one of the [`allowed`](Self::allowed) tokens, and says whether the answer is complete.
    pub(crate) fn push(&mut self, token: u32) -> Result<bool, Error> {
        let [opens, closes] =
            self.markers.think.map_or([false; 2], |ids| ids.map(|id| id == token));
        let newlines = self.markers.newlines.iter().position(|&id| id == Some(token));
        self.phase = match (self.phase, newlines) {
            (Phase::Opening, _) if opens => Phase::Reasoning,
            (Phase::Reasoning, _) if closes => Phase::Gap(GAP_NEWLINES),
            (Phase::Reasoning, _) => Phase::Reasoning,
            (Phase::Gap(left), Some(index)) if index < left => Phase::Gap(left - index - 1),
            _ => {
                self.matcher.consume_token(token).map_err(refused)?;
                Phase::Answer
            }
        };
        Ok(self.matcher.is_stopped())
    }
}

pub(crate) fn refused(reason: impl fmt::Display) -> Error {
    let reason = format!("{reason:#}");
    Error::Format { reason: reason.trim_end_matches("<non-verbose/>").trim_end().into() }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiler").finish_non_exhaustive()
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammar").field("phase", &self.phase).finish_non_exhaustive()
    }
}
