//! A byte-level BPE tokenizer from the keys of a GGUF file.
//!
//! The file has the tokens and the merges, but only a name for how text is cut into words. Each
//! name here stands for what the `tokenizer.json` of that family says.

use headspan_gguf::Metadata;
use serde_json::json;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::{AddedToken, DecoderWrapper, PreTokenizerWrapper};

use super::ends::Ends;
use super::{CACHED_WORDS, Tokenizer, failed, guarded, part};
use crate::Error;

/// The most tokens, and the most merges: several times any model's. Each takes about a hundred
/// bytes of memory, however short it is in the file.
const MAX_ENTRIES: usize = 1 << 21;

/// Values of `token_type`.
const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const PADDING: u8 = 5;

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// How a family of models cuts text into words.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    Gpt2,
    /// As GPT-2, after setting each digit apart.
    SmolLm,
    /// By a pattern, after NFC, which the file does not mention.
    Qwen(&'static str),
    /// By a pattern. A word that is a token needs no merges, and a text starts with `bos_token`.
    Llama3,
}

/// By `tokenizer.ggml.pre`.
const FAMILIES: [(&str, Family); 10] = [
    ("qwen2", Family::Qwen(QWEN2_WORDS)),
    ("deepseek-r1-qwen", Family::Qwen(QWEN2_WORDS)),
    ("qwen35", Family::Qwen(QWEN35_WORDS)),
    ("llama-bpe", Family::Llama3),
    ("llama3", Family::Llama3),
    ("llama-v3", Family::Llama3),
    ("smollm", Family::SmolLm),
    ("starcoder", Family::SmolLm),
    ("refact", Family::SmolLm),
    ("gpt-2", Family::Gpt2),
];

impl Family {
    /// `None` if the file has no vocabulary.
    fn of(metadata: &Metadata) -> Result<Option<Self>, Error> {
        let names = || FAMILIES.map(|(name, _)| name).join(", ");
        let refusal = |what: String| Error::UnsupportedTokenizer { what, supported: names() };
        match metadata.string("tokenizer.ggml.model")? {
            None | Some("none" | "no_vocab") => return Ok(None),
            Some("gpt2") => {}
            Some("llama") => return Err(refusal("the tokenizer `llama`, SentencePiece,".into())),
            Some(other) => {
                return Err(refusal(format!("the tokenizer `{}`", other.escape_debug())));
            }
        }
        let pre = metadata.string("tokenizer.ggml.pre")?;
        let pre = pre.ok_or_else(|| refusal("a tokenizer without `tokenizer.ggml.pre`".into()))?;
        match FAMILIES.iter().find(|&&(name, _)| name == pre) {
            Some(&(_, family)) => Ok(Some(family)),
            None => Err(refusal(format!("the pre-tokenizer `{}`", pre.escape_debug()))),
        }
    }

    fn pre_tokenizer(self) -> serde_json::Value {
        let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let steps = match self {
            Self::Gpt2 => vec![byte_level(true)],
            Self::SmolLm => {
                vec![json!({"type": "Digits", "individual_digits": true}), byte_level(true)]
            }
            Self::Qwen(words) => vec![split(words), byte_level(false)],
            Self::Llama3 => vec![split(LLAMA3_WORDS), byte_level(false)],
        };
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

fn byte_level(cuts_as_gpt2: bool) -> serde_json::Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts_as_gpt2})
}

impl Tokenizer {
    /// Fails if the file has a tokenizer of a kind that cannot be built. This takes no time.
    pub(crate) fn check_gguf(metadata: &Metadata) -> Result<(), Error> {
        Family::of(metadata).map(drop)
    }

    /// The file's tokenizer, if it has one.
    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Option<Self>, Error> {
        let Some(family) = Family::of(metadata)? else { return Ok(None) };
        let wrong = |reason: String| failed(format!("in the GGUF file, {reason}").into());
        let list = |key| match metadata.strings(key)?.ok_or_else(|| metadata.missing(key))? {
            list if list.len() <= MAX_ENTRIES => Ok(list),
            list => Err(wrong(format!("`{key}` has {} entries, over {MAX_ENTRIES}", list.len()))),
        };
        let tokens = list("tokenizer.ggml.tokens")?;
        let kinds = metadata.integers("tokenizer.ggml.token_type")?;
        let kinds = kinds.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
        if kinds.len() != tokens.len() {
            return Err(wrong(format!("{} tokens have {} types", tokens.len(), kinds.len())));
        }

        // Added tokens are in the vocabulary too, which is what gives them their ids.
        let (mut vocabulary, mut added, mut len) = (Vocab::default(), Vec::new(), 0);
        for ((&text, kind), id) in tokens.iter().zip(kinds).zip(0..) {
            match kind {
                PADDING => continue,
                UNKNOWN | CONTROL => added.push(AddedToken::from(text, true)),
                USER_DEFINED => added.push(AddedToken::from(text, false).normalized(false)),
                _ => {}
            }
            if let Some(first) = vocabulary.insert(text.into(), id) {
                return Err(wrong(format!("the tokens {first} and {id} are both {text:?}")));
            }
            len = id as usize + 1;
        }
        let merges = list("tokenizer.ggml.merges")?.into_iter().map(|merge| {
            let pair = merge.split_once(' ').map(|(left, right)| (left.into(), right.into()));
            pair.ok_or_else(|| wrong(format!("the merge {merge:?} is not a pair")))
        });
        let merges = merges.collect::<Result<_, _>>()?;

        let end = |name: &str, by_default| -> Result<Vec<u32>, Error> {
            let is_added = metadata.flag(&format!("tokenizer.ggml.add_{name}_token"))?;
            let id = metadata.integer(&format!("tokenizer.ggml.{name}_token_id"))?;
            Ok(Vec::from_iter(id.filter(|_| is_added.unwrap_or(by_default))))
        };
        let ends =
            Ends { before: end("bos", family == Family::Llama3)?, after: end("eos", false)? };
        let built = guarded(|| {
            let model =
                BPE::builder().vocab_and_merges(vocabulary, merges).cache_capacity(CACHED_WORDS);
            let mut inner =
                tokenizers::Tokenizer::new(model.ignore_merges(family == Family::Llama3).build()?);
            inner.with_normalizer(matches!(family, Family::Qwen(_)).then_some(NFC))?;
            inner.with_pre_tokenizer(part::<PreTokenizerWrapper>(family.pre_tokenizer())?);
            inner.with_decoder(part::<DecoderWrapper>(byte_level(false))?);
            inner.add_tokens(added)?;
            ends.apply(&mut inner)?;
            Ok(Self { inner, vocabulary: len, beginning: ends.before })
        });
        built.map(Some).map_err(|error| wrong(error.to_string()))
    }
}
