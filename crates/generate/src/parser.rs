//! Splits a reply, while it streams, into reasoning, content and calls of tools.
//!
//! Each state takes what it can settle from the front of the unread text, and leaves whatever might
//! still turn out to be a tag. So the result does not depend on where the text was cut.

mod grammar;
mod json_call;
mod schema;
mod xml_call;

use std::mem;
use std::sync::Arc;

use serde_json::Value;

pub use grammar::{CallFormat, Otherwise};
use json_call::JsonArguments;
use xml_call::XmlArguments;

const THINK: &str = "<think>";
const THINK_END: &str = "</think>";
const CALL: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";

/// Whether a reply starts with reasoning, which ends at `</think>`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reasoning {
    /// The answer starts at once.
    #[default]
    Closed,
    /// The reply may open with `<think>`.
    Possible,
    /// The prompt has opened it.
    Open,
}

impl Reasoning {
    pub(crate) fn after(prompt: &str, model_reasons: bool) -> Self {
        match prompt.trim_end() {
            prompt if prompt.ends_with(THINK) => Self::Open,
            prompt if model_reasons && !prompt.ends_with(THINK_END) => Self::Possible,
            _ => Self::Closed,
        }
    }
}

/// A piece of a reply. Neighbours of one kind join, except for calls.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of its answer.
    Content(String),
    /// The start of a call, with the function's name.
    Call(String),
    /// More of the last call's arguments, which are a JSON object unless the reply is cut short.
    Arguments(String),
}

/// Reads a reply's reasoning, and its calls in either [`CallFormat`]. What only looks like a call is
/// content. White space around the tags is dropped.
///
/// ```
/// use headspan_generate::{Part, Reasoning, ReplyParser};
///
/// let mut parser = ReplyParser::new(Reasoning::Open, &[]);
/// assert_eq!(parser.push("Easy.</th"), [Part::Reasoning("Easy.".into())]);
/// assert_eq!(parser.push("ink>\n\nFour."), [Part::Content("Four.".into())]);
/// assert_eq!(parser.finish(), []);
/// ```
#[derive(Debug, Clone)]
pub struct ReplyParser {
    state: State,
    text: Text,
    tools: Arc<[Value]>,
}

#[derive(Debug, Clone)]
enum State {
    /// Reasoning may open.
    Start,
    /// Line feeds that follow `<think>`.
    BeforeReasoning,
    Reasoning,
    /// Line feeds that follow the reasoning or a call.
    BeforeContent,
    Content,
    /// The unread text starts a call, after any white space.
    CallHead,
    JsonArguments(JsonArguments),
    XmlArguments(XmlArguments),
    /// The arguments are complete, and only closing brackets and tags remain.
    CallTail,
}

/// The text that has come and not been settled, and the parts that have.
#[derive(Debug, Clone, Default)]
struct Text {
    unread: String,
    /// No more will come.
    ended: bool,
    parts: Vec<Part>,
}

/// Whether some text starts as expected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Miss {
    /// More text will tell.
    NotYet,
    Never,
}

/// What follows `tag`, which may have white space before it.
fn after<'a>(text: &'a str, tag: &str) -> Result<&'a str, Miss> {
    let text = text.trim_start();
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Miss::NotYet } else { Miss::Never })
}

/// Where `tag` starts, or else where the end of the text might be its beginning.
fn find(text: &str, tag: &str) -> Result<usize, usize> {
    text.find(tag).ok_or_else(|| {
        let begun = (1..tag.len()).rev().find(|&len| text.ends_with(&tag[..len]));
        text.len() - begun.unwrap_or(0)
    })
}

impl ReplyParser {
    /// A parser for a reply to a [`ChatPrompt`](crate::ChatPrompt) with this `reasoning`. The
    /// schemas of the `tools` give XML parameters their types; with no tools, nothing is a call.
    pub fn new(reasoning: Reasoning, tools: &[Value]) -> Self {
        let state = match reasoning {
            Reasoning::Closed => State::Content,
            Reasoning::Possible => State::Start,
            Reasoning::Open => State::BeforeReasoning,
        };
        Self { state, text: Text::default(), tools: tools.into() }
    }

    /// Takes more of the reply, and gives the parts that it settles.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.text.unread += text;
        while let Some(next) = self.advance() {
            self.state = next;
        }
        mem::take(&mut self.text.parts)
    }

    /// Ends the reply, and gives what was held back.
    pub fn finish(&mut self) -> Vec<Part> {
        self.text.ended = true;
        self.push("")
    }

    /// Settles what this state can, and gives the next state unless that takes more text.
    fn advance(&mut self) -> Option<State> {
        let text = &mut self.text;
        match &mut self.state {
            State::Start => match text.skip(THINK) {
                Ok(()) => Some(State::BeforeReasoning),
                Err(Miss::NotYet) => None,
                Err(Miss::Never) => Some(State::Content),
            },
            State::BeforeReasoning => text.skip_line_feeds().then_some(State::Reasoning),
            State::Reasoning => {
                text.emit_until(THINK_END, Part::Reasoning)?;
                text.skip(THINK_END).ok().map(|()| State::BeforeContent)
            }
            State::BeforeContent => text.skip_line_feeds().then_some(State::Content),
            State::Content if self.tools.is_empty() => {
                text.emit(text.unread.len(), Part::Content);
                None
            }
            State::Content => text.emit_until(CALL, Part::Content).map(|()| State::CallHead),
            State::CallHead => self.call_head(),
            State::JsonArguments(arguments) => arguments.read(text).then_some(State::CallTail),
            State::XmlArguments(arguments) => arguments.read(text).then_some(State::CallTail),
            State::CallTail => match (text.skip("}"), text.skip(CALL_END)) {
                (_, Ok(())) => Some(State::BeforeContent),
                (Ok(()), _) => Some(State::CallTail),
                (_, Err(Miss::NotYet)) => None,
                // A reply that is cut off in the closing tag has lost nothing.
                _ if after(&text.unread, CALL_END) == Err(Miss::NotYet) => None,
                _ => Some(State::BeforeContent),
            },
        }
    }

    fn call_head(&mut self) -> Option<State> {
        let text = &mut self.text;
        let call = after(&text.unread, CALL).ok()?;
        let (json, xml) = (json_call::head(call), xml_call::head(call));
        let (name, rest, next) = match (json, xml) {
            (Ok((name, rest)), _) => (name, rest, State::JsonArguments(JsonArguments::default())),
            (_, Ok((name, rest))) => {
                let arguments = XmlArguments::new(schema::parameters(&self.tools, &name).clone());
                (name, rest, State::XmlArguments(arguments))
            }
            (Err(Miss::NotYet), _) | (_, Err(Miss::NotYet)) if !text.ended => return None,
            _ => return self.unusual_call(),
        };
        text.keep_last(rest.len());
        text.parts.push(Part::Call(name));
        Some(next)
    }

    /// Reads a call that cannot be streamed, such as one whose name comes last, once it is whole.
    fn unusual_call(&mut self) -> Option<State> {
        let text = &mut self.text;
        let call = after(&text.unread, CALL).ok()?;
        match json_call::whole(call) {
            Ok((parts, rest)) => {
                text.keep_last(rest.len());
                text.parts.extend(parts);
                Some(State::CallTail)
            }
            Err(Miss::NotYet) if !text.ended => None,
            Err(_) => {
                text.emit(text.unread.len() - call.len(), Part::Content);
                Some(State::Content)
            }
        }
    }
}

impl Text {
    /// Settles the first `len` bytes.
    fn emit(&mut self, len: usize, part: fn(String) -> Part) {
        if len > 0 {
            self.parts.push(part(self.unread.drain(..len).collect()));
        }
    }

    /// Settles the text up to `tag` and the white space before it, and says whether the tag has come.
    fn emit_until(&mut self, tag: &str, part: fn(String) -> Part) -> Option<()> {
        let found = find(&self.unread, tag);
        let len = match found {
            Err(_) if self.ended => self.unread.len(),
            Ok(at) | Err(at) => self.unread[..at].trim_end().len(),
        };
        self.emit(len, part);
        found.ok().map(drop)
    }

    fn keep_last(&mut self, len: usize) {
        self.unread.drain(..self.unread.len() - len);
    }

    /// Drops `tag` and the white space before it, if they come next.
    fn skip(&mut self, tag: &str) -> Result<(), Miss> {
        match after(&self.unread, tag).map(str::len) {
            Err(Miss::NotYet) if self.ended => Err(Miss::Never),
            rest => rest.map(|rest| self.keep_last(rest)),
        }
    }

    /// Drops leading line feeds, and says whether something follows them.
    fn skip_line_feeds(&mut self) -> bool {
        self.keep_last(self.unread.trim_start_matches('\n').len());
        !self.unread.is_empty()
    }
}
