//! Builds a tree that knows its line numbers from the parser's events, within fixed bounds.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use saphyr_parser::{Event, Parser, ScalarStyle};

use super::{as_bool, is_null, is_number};
use crate::error::shown;

/// Twice the depth of the MPIJob schema, which is as deep as Kubernetes objects get.
const MAX_DEPTH: usize = 64;
/// The parser holds all of a bracketed value that might be a key, at some 170 bytes a token, before it
/// reports any of it. Kubernetes stores no object of over 1.5 MiB.
const MAX_READ_AHEAD: usize = 2 << 20;
/// A long text counts as one more value for each so many bytes.
const BYTES_PER_VALUE: usize = 64;

/// A value and the line where it starts. Clones share their contents, so aliases cost nothing.
#[derive(Debug, Clone)]
pub(crate) struct Node {
    pub(super) line: usize,
    pub(super) value: Value,
}

#[derive(Debug, Clone)]
pub(super) enum Value {
    Null,
    Text(Rc<str>),
    /// A number or a boolean, as it was written.
    Literal(Rc<str>),
    List(Rc<[Node]>),
    /// Sorted by key.
    Map(Rc<[Entry]>),
}

#[derive(Debug, Clone)]
pub(super) struct Entry {
    pub(super) key: Rc<str>,
    pub(super) line: usize,
    pub(super) node: Node,
}

#[derive(Debug)]
pub(crate) struct SyntaxError {
    pub(crate) line: usize,
    pub(crate) cause: String,
}

fn fail<T>(line: usize, cause: impl Into<String>) -> Result<T, SyntaxError> {
    Err(SyntaxError { line, cause: cause.into() })
}

/// Reads every document of a YAML or JSON text that has at most `max_values` keys, scalars, lists
/// and maps with its aliases written out.
pub(crate) fn read(text: &str, max_values: usize) -> Result<Vec<Node>, SyntaxError> {
    // Files joined with `cat` have byte-order marks in the middle too.
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.find('\0') {
        // The parser would take it for the end of the text.
        return fail(text[..at].matches('\n').count() + 1, "it holds a NUL character");
    }
    let text = if text.trim_start().starts_with('{') { json_as_yaml(&text) } else { text };
    let unreported = Cell::new(0);
    let is_cut_off = || unreported.get() > MAX_READ_AHEAD;
    let characters = text.chars().take_while(|_| {
        unreported.update(|count| count + 1);
        !is_cut_off()
    });
    let mut builder = Builder { max_weight: max_values, ..Builder::default() };
    let mut line = 1;
    for event in Parser::new_from_iter(characters) {
        if is_cut_off() {
            return fail(line, format!("one value goes on for over {MAX_READ_AHEAD} characters"));
        }
        let (event, span) = event.or_else(|error| fail(error.marker().line(), error.info()))?;
        line = span.start.line();
        unreported.set(0);
        builder.accept(event, line)?;
    }
    Ok(builder.documents)
}

/// After `---` on its line the outer object cannot be a key, so the parser does not read ahead.
fn json_as_yaml(json: &str) -> String {
    let object = json.trim_start();
    let blank_lines = json[..json.len() - object.len()].matches('\n').count();
    format!("{}--- {}", "\n".repeat(blank_lines), join_surrogates(object))
}

/// JSON may escape a character as two halves, `\ud83c\udf0d`, which is the one thing in it that is not YAML.
fn join_surrogates(mut json: &str) -> String {
    const PAIR: usize = r"\ud83c\udf0d".len();
    let mut joined = String::with_capacity(json.len());
    while let Some(at) = json.find('\\') {
        let (before, escape) = json.split_at(at);
        joined.push_str(before);
        let decode = |pair| serde_json::from_str::<char>(&format!("\"{pair}\"")).ok();
        let (text, length) = match escape.get(..PAIR).and_then(decode) {
            Some(character) => (character.to_string(), PAIR),
            None if escape.starts_with(r"\\") => (r"\\".into(), 2),
            None => (r"\".into(), 1),
        };
        joined.push_str(&text);
        json = &escape[length..];
    }
    joined + json
}

#[derive(Default)]
struct Builder {
    documents: Vec<Node>,
    open: Vec<Collection>,
    anchors: HashMap<usize, Subtree>,
    /// The values so far, with aliases written out.
    weight: usize,
    max_weight: usize,
}

/// A list or map whose end has not been seen. A map's children alternate between keys and values.
struct Collection {
    line: usize,
    anchor: usize,
    children: Vec<Node>,
    weight_before: usize,
    height: usize,
}

#[derive(Clone)]
struct Subtree {
    node: Node,
    weight: usize,
    height: usize,
}

impl Builder {
    fn accept(&mut self, event: Event<'_>, line: usize) -> Result<(), SyntaxError> {
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                let is_text =
                    style != ScalarStyle::Plain || tag.is_some_and(|tag| tag.suffix == "str");
                let weight = 1 + text.len() / BYTES_PER_VALUE;
                self.charge(weight, 0, line)?;
                let node = Node { line, value: scalar(&text, is_text) };
                self.attach(Subtree { node, weight, height: 0 }, anchor);
            }
            Event::Alias(anchor) => {
                let Some(subtree) = self.anchors.get(&anchor).cloned() else {
                    return fail(line, "an alias refers to itself or to another document");
                };
                self.charge(subtree.weight, subtree.height, line)?;
                self.attach(subtree, 0);
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                let weight_before = self.weight;
                self.charge(1, 1, line)?;
                self.open.push(Collection {
                    line,
                    anchor,
                    children: vec![],
                    weight_before,
                    height: 1,
                });
            }
            Event::SequenceEnd => self.close(|children| Ok(Value::List(children.into())))?,
            Event::MappingEnd => self.close(|children| map(&children))?,
            // Clearing would take as long as the map has ever been large.
            Event::DocumentEnd => self.anchors = HashMap::new(),
            _ => {}
        }
        Ok(())
    }

    fn charge(&mut self, weight: usize, height: usize, line: usize) -> Result<(), SyntaxError> {
        self.weight += weight;
        if self.weight > self.max_weight {
            let most = self.max_weight;
            return fail(line, format!("it has over {most} values, with any aliases expanded"));
        }
        if self.open.len() + height > MAX_DEPTH {
            return fail(line, format!("it nests deeper than {MAX_DEPTH} levels"));
        }
        Ok(())
    }

    fn close(
        &mut self,
        finish: impl FnOnce(Vec<Node>) -> Result<Value, SyntaxError>,
    ) -> Result<(), SyntaxError> {
        if let Some(Collection { line, anchor, children, weight_before, height }) = self.open.pop()
        {
            let node = Node { line, value: finish(children)? };
            self.attach(Subtree { node, weight: self.weight - weight_before, height }, anchor);
        }
        Ok(())
    }

    /// Adds a finished node to its parent. The parser numbers anchors from 1.
    fn attach(&mut self, subtree: Subtree, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, subtree.clone());
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.height = parent.height.max(subtree.height + 1);
                parent.children.push(subtree.node);
            }
            None => self.documents.push(subtree.node),
        }
    }
}

fn scalar(text: &str, is_text: bool) -> Value {
    match text {
        _ if is_text => Value::Text(text.into()),
        _ if is_null(text) => Value::Null,
        _ if as_bool(text).is_some() || is_number(text) => Value::Literal(text.into()),
        _ => Value::Text(text.into()),
    }
}

/// Pairs keys with values, and brings in what `<<` merges.
fn map(children: &[Node]) -> Result<Value, SyntaxError> {
    let (mut entries, mut merged, mut keys) = (Vec::new(), Vec::new(), HashSet::new());
    for [key, node] in children.as_chunks().0 {
        let (Value::Text(name) | Value::Literal(name)) = &key.value else {
            return fail(key.line, "a key is not text (a template must be rendered first)");
        };
        match &node.value {
            Value::List(sources) if &**name == "<<" => merged.extend(sources.iter()),
            _ if &**name == "<<" => merged.push(node),
            _ if !keys.insert(name) => {
                return fail(key.line, format!("the key {} appears twice in one map", shown(name)));
            }
            _ => entries.push(Entry { key: name.clone(), line: key.line, node: node.clone() }),
        }
    }
    for source in merged {
        let Value::Map(inherited) = &source.value else {
            return fail(source.line, "`<<` merges something that is not a map");
        };
        entries.extend(inherited.iter().filter(|entry| keys.insert(&entry.key)).cloned());
    }
    entries.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(Value::Map(entries.into()))
}
