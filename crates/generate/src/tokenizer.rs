//! Between text and token ids.

mod bytes;
mod encoder;
mod ends;
mod escape;
mod gguf;
mod settings;
mod transcript;
mod verbatim;

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::ends::Ends;
use self::settings::Declared;
pub(crate) use self::settings::Settings;
use crate::{Error, read};
pub use encoder::Encoder;
pub(crate) use escape::ESCAPE;
pub(crate) use transcript::Transcript;

/// The largest tokenizers have about 35 MB.
const MAX_FILE_BYTES: u64 = 128 << 20;

/// Encoding takes over a hundred times a text's size in memory. Of a prompt longer than this, a
/// beginning is tried first.
const FIRST_TRY_BYTES: usize = 1 << 20;

/// The tokenizers crate caches words on each thread and never evicts one. Its default of 10,000
/// grows to gigabytes over a server's threads.
const CACHED_WORDS: usize = 0;

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: usize,
    beginning: Vec<u32>,
}

/// The added tokens of a `tokenizer.json`, with the ids that the tokenizers crate does not keep.
#[derive(Deserialize)]
struct Added {
    #[serde(default)]
    added_tokens: Vec<Declared>,
}

impl Tokenizer {
    /// Reads the folder's tokenizer, if it has one.
    pub(crate) fn read(folder: &Path, settings: &mut Settings) -> Result<Option<Self>, Error> {
        let path = folder.join("tokenizer.json");
        let Some(text) = read::text(&path, MAX_FILE_BYTES)? else { return Ok(None) };
        // The tokenizers crate would answer a file that is cut off with a panic.
        let Added { added_tokens } =
            serde_json::from_str(&text).map_err(|error| Error::damaged(&path, error))?;
        let read = guarded(|| {
            let mut inner: tokenizers::Tokenizer = text.parse()?;
            // Some files keep the padding and truncation that they were trained with.
            inner.with_padding(None).with_truncation(None)?;
            let mut model = inner.get_model().clone();
            model.resize_cache(CACHED_WORDS);
            inner.with_model(model);
            settings.apply(&mut inner, &added_tokens)?;
            let added = inner.get_added_vocabulary().get_added_tokens_decoder().keys();
            let vocabulary =
                added.fold(inner.get_vocab_size(false), |n, &id| n.max(id as usize + 1));
            Ok(Self { beginning: Ends::of(&inner)?.before, inner, vocabulary })
        });
        read.map(Some).map_err(|error| Error::damaged(&path, error))
    }

    /// The number of ids that have text. A model's own vocabulary is often padded past it.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The tokens of a text, after a beginning-of-sequence token if the model uses one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(guarded(|| self.inner.encode_fast(text, true)).map_err(failed)?.get_ids().to_vec())
    }

    /// The tokens that [`encode`](Self::encode) puts before every text, if any.
    pub fn beginning(&self) -> &[u32] {
        &self.beginning
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        guarded(|| self.inner.decode(tokens, true)).map_err(failed)
    }

    /// Fails if a mere beginning of `text[from..]` is twice too long for the context.
    pub(crate) fn check_size(&self, text: &str, from: usize, context: usize) -> Result<(), Error> {
        let (rest, mut len) = (&text[from..], FIRST_TRY_BYTES.max(context));
        while len < rest.len() {
            if self.encode(&rest[..rest.floor_char_boundary(len)])?.len() / 2 > context {
                return Err(Error::FarTooLong { bytes: text.len(), context });
            }
            len *= 2;
        }
        Ok(())
    }

    /// A token as the vocabulary spells it.
    pub(crate) fn spelling(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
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

/// The tokenizers crate trusts its file, and panics where the parts of one do not fit together.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    let unfit = |_| Err("the parts of the tokenizer do not fit together".into());
    panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(unfit)
}

/// A part of a tokenizer, from what `tokenizer.json` would say of it.
fn part<T: DeserializeOwned>(description: serde_json::Value) -> tokenizers::Result<Option<T>> {
    Ok(Some(serde_json::from_value(description)?))
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer { reason: error.to_string() }
}
