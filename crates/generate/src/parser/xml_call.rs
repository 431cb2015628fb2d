//! Qwen3-Coder's calls: `<function=NAME>` around `<parameter=KEY>` elements, turned into JSON.

use serde_json::Value;

use super::{CALL_END, Miss, Part, Text, after, find, schema};

pub(super) const FUNCTION: &str = "<function=";
pub(super) const FUNCTION_END: &str = "</function>";
pub(super) const PARAMETER: &str = "<parameter=";
pub(super) const PARAMETER_END: &str = "</parameter>";

/// The function's name, and the text after its tag.
pub(super) fn head(call: &str) -> Result<(String, &str), Miss> {
    named_tag(call, FUNCTION)
}

fn named_tag<'a>(text: &'a str, start: &str) -> Result<(String, &'a str), Miss> {
    let rest = after(text, start)?;
    let (name, rest) = rest.split_at(rest.find(['>', '\n']).ok_or(Miss::NotYet)?);
    Ok((name.trim().to_owned(), rest.strip_prefix('>').ok_or(Miss::Never)?))
}

#[derive(Debug, Clone)]
pub(super) struct XmlArguments {
    /// The schema of all the parameters.
    schema: Value,
    parameters: usize,
    open: Option<Parameter>,
}

/// A parameter whose value is being read.
#[derive(Debug, Clone)]
struct Parameter {
    types: schema::Types,
    /// The value so far, unless it can only be a string, which streams.
    held: Option<String>,
    /// Whether the line feed before the value is behind us.
    begun: bool,
}

impl XmlArguments {
    pub(super) fn new(schema: Value) -> Self {
        Self { schema, parameters: 0, open: None }
    }

    /// Settles the unread arguments, and says whether they have ended.
    pub(super) fn read(&mut self, text: &mut Text) -> bool {
        loop {
            if let Some(parameter) = &mut self.open {
                if !parameter.read(text) {
                    return false;
                }
                self.open = None;
            }
            let tag = named_tag(&text.unread, PARAMETER).map(|(key, rest)| (key, rest.len()));
            match tag {
                Ok((key, rest)) => {
                    text.keep_last(rest);
                    self.open(key, text);
                }
                // A reply that is cut off leaves its JSON open, so that nobody acts on half a call.
                Err(Miss::NotYet) => return false,
                Err(Miss::Never) => return self.close(text),
            }
        }
    }

    fn open(&mut self, key: String, text: &mut Text) {
        let types = schema::Types::of(&self.schema["properties"][&key], &self.schema);
        let streams = types.is_only_string();
        let before = if self.parameters == 0 { "{" } else { ", " };
        let quote = if streams { "\"" } else { "" };
        text.parts.push(Part::Arguments(format!("{before}{}: {quote}", Value::from(key))));
        self.parameters += 1;
        self.open = Some(Parameter { types, held: (!streams).then(String::new), begun: false });
    }

    fn close(&self, text: &mut Text) -> bool {
        if after(&text.unread, FUNCTION_END) == Err(Miss::NotYet) {
            return false;
        }
        // Models sometimes leave the tag out.
        text.skip(FUNCTION_END).ok();
        text.parts.push(Part::Arguments(if self.parameters == 0 { "{}" } else { "}" }.into()));
        true
    }
}

impl Parameter {
    /// Settles the unread value, and says whether it has ended.
    fn read(&mut self, text: &mut Text) -> bool {
        if !self.begun {
            let Some(first) = text.unread.chars().next() else { return false };
            text.unread.drain(..usize::from(first == '\n'));
            self.begun = true;
        }
        let found = closing_tag(&text.unread, text.ended);
        let (Ok(at) | Err(at)) = found;
        let len = text.unread[..at].strip_suffix('\n').map_or(at, str::len);
        let piece: String = text.unread.drain(..len).collect();
        let mut json = String::new();
        match &mut self.held {
            Some(held) => *held += &piece,
            None => {
                let quoted = Value::from(piece).to_string();
                json += &quoted[1..quoted.len() - 1];
            }
        }
        if found.is_ok() {
            text.unread.drain(..at - len + PARAMETER_END.len());
            json += &self.held.as_ref().map_or("\"".into(), |held| self.types.json(held));
        }
        if !json.is_empty() {
            text.parts.push(Part::Arguments(json));
        }
        found.is_ok()
    }
}

/// Where a value's closing tag starts, or else how much of the text surely is not that tag. A value
/// may spell the tag itself, as an XML file does, so it counts only where the call goes on after it.
fn closing_tag(text: &str, ended: bool) -> Result<usize, usize> {
    let mut from = 0;
    loop {
        let at = from + find(&text[from..], PARAMETER_END).map_err(|at| from + at)?;
        from = at + PARAMETER_END.len();
        let next = [PARAMETER, FUNCTION_END, CALL_END].map(|tag| after(&text[from..], tag));
        if next.iter().any(Result::is_ok) {
            return Ok(at);
        }
        if next.contains(&Err(Miss::NotYet)) {
            return if ended { Ok(at) } else { Err(at) };
        }
    }
}
