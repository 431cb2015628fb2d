//! What a folder's other files say of its tokenizer.
//!
//! `tokenizer.json` is not the whole tokenizer. `transformers` adds the tokens that
//! `tokenizer_config.json`, `special_tokens_map.json` and `added_tokens.json` declare, and builds a
//! Llama tokenizer's handling of spaces anew.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::{
    AddedToken, AddedVocabulary, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer,
};

use super::ends::Ends;
use super::part;
use crate::{Error, read};

const CONFIG: &str = "tokenizer_config.json";

/// In the order in which they get ids if they have none.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The tokens that a class of tokenizer names unless its files say otherwise.
const CLASS_DEFAULTS: [(&str, &str, &str); 6] = [
    ("LlamaTokenizer", "bos_token", "<s>"),
    ("LlamaTokenizer", "eos_token", "</s>"),
    ("LlamaTokenizer", "unk_token", "<unk>"),
    ("Qwen2Tokenizer", "eos_token", "<|endoftext|>"),
    ("GPT2Tokenizer", "bos_token", "<|endoftext|>"),
    ("GPT2Tokenizer", "eos_token", "<|endoftext|>"),
];

/// A token as the files write it: its text alone, or an object with any of its flags.
#[derive(Deserialize)]
pub(super) struct Declared {
    /// Only `tokenizer.json` has it here.
    id: Option<u32>,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    normalized: Option<bool>,
}

impl Declared {
    fn token(&self) -> AddedToken {
        let token = AddedToken::from(&self.content, self.special);
        let token = token.single_word(self.single_word).lstrip(self.lstrip).rstrip(self.rstrip);
        token.normalized(self.normalized.unwrap_or(!self.special))
    }
}

/// The special token in a field such as `bos_token`.
fn special(value: &Value) -> Option<AddedToken> {
    match value {
        Value::String(text) => Some(AddedToken::from(text, true)),
        _ => Some(Declared { special: true, ..Declared::deserialize(value).ok()? }.token()),
    }
}

pub(crate) struct Settings {
    /// `tokenizer_config.json`, with the special tokens of the other file and of its class.
    fields: Map<String, Value>,
    /// Special tokens that have no name of their own.
    unnamed: Vec<AddedToken>,
    /// `added_tokens_decoder`, which wins over `tokenizer.json`.
    decoder: BTreeMap<u32, Declared>,
    /// `added_tokens.json`, which does not.
    legacy: BTreeMap<String, u32>,
}

impl Settings {
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        let object = |file| read::json(&folder.join(file)).map(Option::unwrap_or_default);
        let (mut fields, mut map): (Map<_, _>, Map<_, _>) =
            (object(CONFIG)?, object("special_tokens_map.json")?);
        let mut unnamed = Vec::new();
        for file in [&mut fields, &mut map] {
            for list in ["additional_special_tokens", "extra_special_tokens"] {
                match file.remove(list) {
                    Some(Value::Array(tokens)) => unnamed.extend(tokens.iter().filter_map(special)),
                    Some(Value::Object(named)) => file.extend(named),
                    _ => {}
                }
            }
        }
        let decoder = fields.remove("added_tokens_decoder").map(serde_json::from_value);
        let decoder: Option<Option<_>> = decoder.transpose().map_err(|error| {
            Error::damaged(&folder.join(CONFIG), format!("in `added_tokens_decoder`, {error}"))
        })?;
        // The map is the older file, and wins only over a configuration of its own age.
        for (name, token) in map.into_iter().filter(|(name, _)| name.ends_with("_token")) {
            if decoder.is_none() || !fields.contains_key(&name) {
                fields.insert(name, token);
            }
        }
        let legacy = read::json(&folder.join("added_tokens.json"))?.unwrap_or_default();
        Ok(Self { fields, unnamed, decoder: decoder.flatten().unwrap_or_default(), legacy })
    }

    pub(crate) fn chat_template(&self) -> Option<&Value> {
        self.fields.get("chat_template")
    }

    /// The text of `bos_token` and its like, by name.
    pub(crate) fn names(&self) -> Map<String, Value> {
        self.named().map(|(name, token)| (name.clone(), token.content.into())).collect()
    }

    fn named(&self) -> impl Iterator<Item = (&String, AddedToken)> {
        let fields = self.fields.iter().filter(|(name, _)| name.ends_with("_token"));
        fields.filter_map(|(name, value)| Some((name, special(value)?)))
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.fields.get(name)?.as_bool()
    }

    fn is_class(&self, class: &str) -> bool {
        let name = self.fields.get("tokenizer_class").and_then(Value::as_str);
        name.is_some_and(|name| name.trim_end_matches("Fast") == class)
    }

    /// Completes the tokenizer of a `tokenizer.json`, whose `added_tokens` were `own`.
    pub(super) fn apply(
        &mut self,
        tokenizer: &mut Tokenizer,
        own: &[Declared],
    ) -> tokenizers::Result<()> {
        for (class, name, text) in CLASS_DEFAULTS {
            if self.is_class(class) && tokenizer.token_to_id(text).is_some() {
                self.fields.entry(name).or_insert(text.into());
            }
        }
        // Models with byte-level tokenizers name this class too, by mistake.
        let is_byte_level = json!(tokenizer.get_decoder()).to_string().contains("ByteLevel");
        if self.is_class("LlamaTokenizer") && !is_byte_level {
            self.mark_spaces(tokenizer)?;
        }
        self.add_tokens(tokenizer, own)?;
        self.settle_ends(tokenizer)?;
        if self.flag("split_special_tokens") == Some(true) {
            tracing::warn!("the model's `split_special_tokens` is not applied");
        }
        Ok(())
    }

    /// Older files put a space after every special token. Now only `legacy` does.
    fn mark_spaces(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let mut decoders = vec![
            json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        let scheme = match (self.flag("add_prefix_space"), self.flag("legacy")) {
            (Some(false), _) => "never",
            (_, Some(true)) => "always",
            _ => "first",
        };
        if scheme != "never" {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(part::<PreTokenizerWrapper>(spaces)?);
        tokenizer.with_decoder(part::<DecoderWrapper>(
            json!({"type": "Sequence", "decoders": decoders}),
        )?);
        Ok(())
    }

    /// The tokenizers crate numbers new tokens as they come, so all are added afresh, by id.
    fn add_tokens(&self, tokenizer: &mut Tokenizer, own: &[Declared]) -> tokenizers::Result<()> {
        let mut named: Vec<_> = self.named().collect();
        named.sort_by_key(|(name, _)| {
            STANDARD_NAMES.iter().position(|known| known == name).unwrap_or(usize::MAX)
        });
        let named: Vec<_> = named.into_iter().map(|(_, token)| token).collect();
        let lists = |tokens: &[AddedToken], text: &str| tokens.iter().any(|t| t.content == text);
        let legacy = self.legacy.iter().map(|(text, &id)| {
            (id, AddedToken::from(text, lists(&named, text) || lists(&self.unnamed, text)))
        });
        let own = own.iter().filter_map(|token| Some((token.id?, token.token())));
        let configured = self.decoder.iter().map(|(&id, token)| (id, token.token()));
        let mut by_id = BTreeMap::<u32, AddedToken>::new();
        for (id, mut token) in legacy.chain(own).chain(configured) {
            token.special |= lists(&named, &token.content);
            match by_id.get(&id) {
                Some(old) if old.content == token.content => token.special |= old.special,
                Some(old) => tracing::warn!(
                    "the model's files spell token {id} both {:?} and {:?}: using the second",
                    old.content,
                    token.content
                ),
                None => {}
            }
            by_id.insert(id, token);
        }
        tokenizer.with_added_vocabulary(AddedVocabulary::new());
        tokenizer.add_tokens(by_id.values().cloned())?;
        let moved =
            by_id.iter().find(|&(&id, token)| tokenizer.token_to_id(&token.content) != Some(id));
        if let Some((id, AddedToken { content, .. })) = moved {
            tracing::warn!(
                "the model's token {content:?} cannot have the id {id} that its files give it"
            );
        }
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let rest =
            named.iter().chain(&self.unnamed).filter(|token| !added.contains_key(&token.content));
        let rest: Vec<_> = rest.cloned().collect();
        tokenizer.add_tokens(rest).map(drop)
    }

    /// `transformers` 4 follows `add_bos_token` and `add_eos_token` for some classes, and 5 follows
    /// `tokenizer.json`. A missing beginning harms a model, so either file may ask for one.
    fn settle_ends(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let ends = Ends::of(tokenizer)?;
        let bos = self.fields.get("bos_token").and_then(special);
        let bos = bos.and_then(|token| tokenizer.token_to_id(&token.content));
        for (flag, ids) in [("add_bos_token", &ends.before), ("add_eos_token", &ends.after)] {
            let Some(wanted) = self.flag(flag).filter(|&wanted| wanted == ids.is_empty()) else {
                continue;
            };
            let disagreement =
                format!("the model's `{flag}` is {wanted}, against its tokenizer.json");
            match bos.filter(|_| wanted && flag == "add_bos_token") {
                Some(bos) => {
                    Ends { before: vec![bos], after: ends.after.clone() }.apply(tokenizer)?;
                    tracing::warn!("{disagreement}: raw text starts with token {bos}");
                }
                None => tracing::warn!("{disagreement}, and is not applied"),
            }
        }
        Ok(())
    }
}
