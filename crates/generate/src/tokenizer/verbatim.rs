//! Encoding and decoding that add and drop nothing.

use super::{Tokenizer, failed, guarded};
use crate::Error;

impl Tokenizer {
    /// The tokens of a text, without those that the model puts around one.
    pub fn encode_verbatim(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(guarded(|| self.inner.encode_fast(text, false)).map_err(failed)?.get_ids().to_vec())
    }

    /// The text of some tokens, with the special ones spelt out.
    pub fn decode_verbatim(&self, tokens: &[u32]) -> Result<String, Error> {
        guarded(|| self.inner.decode(tokens, false)).map_err(failed)
    }
}
