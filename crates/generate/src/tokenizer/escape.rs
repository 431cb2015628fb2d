//! Keeps the control tokens that a message spells out as text.
//!
//! A template mixes its own text with the messages', and the tokenizer cannot tell whose is whose.
//! So each such spelling in a message is first broken by [`ESCAPE`], which means that the next
//! character is only itself. The escapes go once the template's control tokens have been found,
//! and the text around them gets the tokens that it would have had if it spelt nothing.

use std::cell::Cell;
use std::mem;

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer};

use super::{Tokenizer, failed, guarded};
use crate::Error;

/// A noncharacter, which Unicode sets aside for such uses and no normal form changes.
pub(crate) const ESCAPE: char = '\u{fdd0}';

/// Finds the spellings of a tokenizer's control tokens.
#[derive(Debug)]
pub(super) struct Escaper<'a> {
    spellings: Vec<&'a str>,
    finder: AhoCorasick,
}

impl<'a> Escaper<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Result<Self, Error> {
        let added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        let control = added.filter(|token| token.special).map(|token| token.content.as_str());
        // One character cannot be broken, and a plain word might be a role or a key.
        let breakable =
            |text: &&str| text.chars().count() > 1 && !text.starts_with(char::is_alphabetic);
        let spellings: Vec<_> = control.filter(breakable).collect();
        let finder = AhoCorasick::new(&spellings).map_err(|error| failed(error.into()))?;
        Ok(Self { spellings, finder })
    }

    /// Escapes every string of a value, its keys too.
    pub(super) fn escape(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.escaped(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item)),
            Value::Object(fields) => {
                for (key, mut field) in mem::take(fields) {
                    self.escape(&mut field);
                    fields.insert(self.escaped(&key), field);
                }
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    fn escaped(&self, text: &str) -> String {
        let whole = self.finder.find_overlapping_iter(text).map(|found| found.start());
        // What the template writes next, perhaps another message, could complete a spelling.
        let end = text.trim_end();
        let begun = self.spellings.iter().flat_map(|spelling| {
            let cuts = spelling.char_indices().skip(1);
            cuts.filter_map(|(len, _)| end.strip_suffix(&spelling[..len]).map(str::len))
        });
        let second_letters = whole.chain(begun).map(|start| text.ceil_char_boundary(start + 1));
        let own_escapes = text.match_indices(ESCAPE).map(|(at, _)| at);
        let mut places: Vec<_> = second_letters.chain(own_escapes).collect();
        places.sort_unstable();
        places.dedup();
        let (mut escaped, mut copied) = (String::with_capacity(text.len()), 0);
        for place in places {
            escaped += &text[copied..place];
            escaped.push(ESCAPE);
            copied = place;
        }
        escaped + &text[copied..]
    }
}

impl Tokenizer {
    /// The steps of `tokenizers::Tokenizer::encode`, with one more that removes the escapes. It adds
    /// no beginning of sequence, since a template writes its own.
    pub(super) fn encode_escaped(&self, text: &str) -> Result<Encoding, Error> {
        let inner = &self.inner;
        let encoding = guarded(|| {
            let added = inner.get_added_vocabulary();
            let mut pieces = added.extract_and_normalize(inner.get_normalizer(), text);
            pieces.normalize(|piece| {
                if piece.get().contains(ESCAPE) {
                    let dropped = Cell::new(false);
                    piece.filter(|letter| {
                        dropped.set(letter == ESCAPE && !dropped.get());
                        !dropped.get()
                    });
                }
                Ok(())
            })?;
            if let Some(pre_tokenizer) = inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| inner.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        });
        encoding.map_err(failed)
    }
}
