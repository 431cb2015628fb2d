//! The most that one request may ask for.

use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

/// The largest request. It holds a million tokens, as text or as ids.
pub const MAX_BODY_BYTES: usize = 16 << 20;

/// Templates and grammars recurse into what they are given.
const MAX_DEPTH: usize = 64;

/// A parsed value takes some 70 bytes, however short its text.
pub(crate) const MAX_VALUES: usize = 1 << 21;

/// The prompts of one request times `n`. This, and the next three, are OpenAI's.
pub(crate) const MAX_CHOICES: usize = 128;
pub(crate) const MAX_TOOLS: usize = 128;
pub(crate) const MAX_TOP_LOGPROBS: usize = 20;
pub(crate) const MAX_EMBEDDING_INPUTS: usize = 2048;

/// Every token is searched for every stop string, on the thread that all requests share.
pub(crate) const MAX_STOPS: usize = 32;
pub(crate) const MAX_STOP_BYTES: usize = 256;
pub(crate) const MAX_LOGIT_BIASES: usize = 1024;

/// A schema or a list of tools that becomes a grammar, which takes time to compile.
pub(crate) const MAX_SCHEMA_BYTES: usize = 256 << 10;

/// Encoding takes over a hundred times a text's size in memory, and here no context bounds it.
pub(crate) const MAX_TOKENIZE_BYTES: usize = 1 << 20;

/// The log-probabilities that a request may pile up, at some 70 bytes each as JSON.
pub(crate) const MAX_LOGPROBS: usize = 1 << 22;

/// Refuses a `param` that has more than `most` of some `things`.
pub(crate) fn check(param: &str, count: usize, most: usize, things: &str) -> Result<()> {
    if count > most {
        return Err(ApiError::field(
            param,
            format!("has {count} {things}, over the limit of {most}"),
        ));
    }
    Ok(())
}

/// The JSON object in a request's bytes, if it is within the limits of size and nesting.
///
/// # Errors
///
/// What is wrong, as the rest of a sentence: "is not JSON: …".
#[doc(hidden)]
pub fn parse_request(json: &[u8]) -> Result<Map<String, Value>, String> {
    if json.len() > MAX_BODY_BYTES {
        return Err(format!("is over the limit of {} MiB", MAX_BODY_BYTES >> 20));
    }
    // Windows' tools start a file with a byte-order mark.
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    match parse_json(json, &mut 0)? {
        Value::Object(fields) => Ok(fields),
        _ => Err("is not a JSON object".into()),
    }
}

/// Parses JSON once a pass over its bytes has shown that it is neither too deep nor too full.
/// Texts that share one count of the values `parsed` share one limit.
pub(crate) fn parse_json(json: &[u8], parsed: &mut usize) -> Result<Value, String> {
    let (mut depth, mut values, mut in_string) = (0_usize, *parsed, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => {}
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(format!("is nested over {MAX_DEPTH} deep"));
        }
        if values > MAX_VALUES {
            return Err(format!("has over {MAX_VALUES} values"));
        }
    }
    *parsed = values;
    serde_json::from_slice(json).map_err(|error| format!("is not JSON: {error}"))
}
