//! Qwen3's calls: `{"name": "f", "arguments": {…}}`.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Deserializer, Value};

use super::{Miss, Part, Text, after};

/// The function's name, and the text from the brace that opens its arguments.
pub(super) fn head(call: &str) -> Result<(String, &str), Miss> {
    let rest = ["{", "\"name\"", ":"].into_iter().try_fold(call, after)?;
    after(rest, "\"")?;
    let (name, rest) = leading::<String>(rest)?;
    let rest = [",", "\"arguments\"", ":"].into_iter().try_fold(rest, after)?;
    after(rest, "{").map(|_| (name, rest.trim_start()))
}

/// A call in any other order or form that JSON allows, and the text after it.
pub(super) fn whole(call: &str) -> Result<([Part; 2], &str), Miss> {
    #[derive(Deserialize)]
    struct Call {
        name: String,
        #[serde(default, alias = "parameters")]
        arguments: Value,
    }
    after(call, "{")?;
    // Reading it as any value first keeps the verdict the same wherever the text is cut.
    let (call, rest) = leading::<Value>(call)?;
    let Call { name, arguments } = Call::deserialize(call).map_err(|_| Miss::Never)?;
    let arguments = match arguments {
        Value::Null => "{}".to_owned(),
        Value::String(json) => json,
        arguments => arguments.to_string(),
    };
    Ok(([Part::Call(name), Part::Arguments(arguments)], rest))
}

/// The JSON value that a text starts with, and what follows it.
fn leading<T: DeserializeOwned>(text: &str) -> Result<(T, &str), Miss> {
    let mut values = Deserializer::from_str(text).into_iter();
    match values.next() {
        Some(Ok(value)) => Ok((value, &text[values.byte_offset()..])),
        Some(Err(error)) if !error.is_eof() => Err(Miss::Never),
        _ => Err(Miss::NotYet),
    }
}

/// Passes the arguments on as they are written, and follows their nesting to find the end.
#[derive(Debug, Clone, Default)]
pub(super) struct JsonArguments {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl JsonArguments {
    /// Settles the unread arguments, and says whether they have ended.
    pub(super) fn read(&mut self, text: &mut Text) -> bool {
        let end = text.unread.bytes().enumerate().find_map(|(at, byte)| {
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' if self.in_string => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth -= 1,
                // JSON has none outside its strings, so the model has left a bracket open.
                b'<' => return Some(at),
                _ => {}
            }
            (self.depth == 0).then_some(at + 1)
        });
        text.emit(end.unwrap_or(text.unread.len()), Part::Arguments);
        end.is_some()
    }
}
