//! The bytes of single tokens, which need not be whole characters.

use tokenizers::DecoderWrapper;

use super::{Tokenizer, guarded};

impl Tokenizer {
    /// The bytes that a token adds in the middle of a text. A special token gives its name, and an
    /// id that has no text gives nothing.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let Some(piece) = self.inner.id_to_token(id) else { return Vec::new() };
        if self.is_special_id(id) {
            return piece.into_bytes();
        }
        if self.decodes_with(&|step| matches!(step, DecoderWrapper::ByteLevel(_))) {
            let bytes: Option<_> = piece.chars().map(byte_of).collect();
            return bytes.unwrap_or_else(|| piece.into_bytes());
        }
        if self.decodes_with(&|step| matches!(step, DecoderWrapper::ByteFallback(_)))
            && let Some(hex) = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'))
            && let Ok(byte) = u8::from_str_radix(hex, 16)
        {
            return vec![byte];
        }
        // A text's first token may lose its space, so look at the second of two.
        let decode = |ids: &[u32]| guarded(|| self.inner.decode(ids, false)).unwrap_or_default();
        let (once, twice) = (decode(&[id]), decode(&[id, id]));
        twice.strip_prefix(&once).unwrap_or(&once).into()
    }

    /// Whether decoding leaves this token out.
    pub(crate) fn is_special_id(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    /// The one token that is spelt so, if there is one.
    pub(crate) fn id_of(&self, piece: &str) -> Option<u32> {
        self.inner.token_to_id(piece)
    }

    fn decodes_with(&self, is_it: &dyn Fn(&DecoderWrapper) -> bool) -> bool {
        self.inner.get_decoder().is_some_and(|decoder| match decoder {
            DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_it),
            step => is_it(step),
        })
    }
}

/// A byte-level vocabulary spells printable bytes as themselves, and the rest from U+0100 on.
fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100.. => (0..=0x20).chain(0x7f..=0xa0).chain([0xad]).nth(code as usize - 0x100),
        _ => None,
    }
}
