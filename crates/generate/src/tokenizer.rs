//! Between text and token ids.

use std::fmt;
use std::path::Path;

use crate::{Error, files};

/// A model's `tokenizer.json`.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: usize,
}

impl Tokenizer {
    /// Reads the folder's tokenizer, if it has one.
    pub fn read(folder: impl AsRef<Path>) -> Result<Option<Self>, Error> {
        let path = folder.as_ref().join("tokenizer.json");
        let Some(text) = files::read_text(&path)? else { return Ok(None) };
        // The tokenizers crate panics on some malformed JSON, so it sees only the well-formed.
        serde_json::from_str::<serde::de::IgnoredAny>(&text).map_err(|e| Error::file(&path, e))?;
        let mut inner: tokenizers::Tokenizer = text.parse().map_err(|e| Error::file(&path, e))?;
        // Some files keep the padding and truncation that they were trained with.
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let added = inner.get_added_vocabulary().get_added_tokens_decoder().keys();
        let vocabulary = added.fold(inner.get_vocab_size(false), |n, &id| n.max(id as usize + 1));
        Ok(Some(Self { inner, vocabulary }))
    }

    /// The number of ids that have text. A model's own vocabulary is often padded past it.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The tokens of a text, after a beginning-of-sequence token if the model uses one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_with(text, true)
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        self.inner.decode(tokens, true).map_err(failed)
    }

    /// A chat template writes its own beginning of sequence, so it goes without `framing`.
    pub(crate) fn encode_with(&self, text: &str, framing: bool) -> Result<Vec<u32>, Error> {
        Ok(self.inner.encode_fast(text, framing).map_err(failed)?.get_ids().to_vec())
    }

    pub(crate) fn special_id(&self, text: &str) -> Option<u32> {
        let is_special = self.inner.get_added_vocabulary().is_special_token(text);
        self.inner.token_to_id(text).filter(|_| is_special)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocabulary", &self.vocabulary).finish_non_exhaustive()
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}
