//! Walks a tree without failing, and remembers the way.

use super::as_bool;
use super::read::{Node, Value};
use crate::error::one_line;

/// A place in a document, which may hold nothing. An absent field has the line of its nearest ancestor.
#[derive(Debug, Clone)]
pub(crate) struct Field<'a> {
    value: Option<&'a Value>,
    pub(crate) line: usize,
    pub(crate) path: String,
}

impl<'a> Field<'a> {
    pub(crate) fn root(node: &'a Node) -> Self {
        Self { value: Some(&node.value), line: node.line, path: String::new() }
    }

    fn child(&self, key: &str, value: Option<&'a Value>, line: usize) -> Self {
        let path = match one_line(key) {
            key if key.contains(['.', '/']) => format!("{}[{key}]", self.path),
            key if self.path.is_empty() => key,
            key => format!("{}.{key}", self.path),
        };
        Self { value, line, path }
    }

    pub(crate) fn get(&self, key: &str) -> Self {
        if let Some(Value::Map(entries)) = self.value
            && let Ok(at) = entries.binary_search_by_key(&key, |entry| &entry.key)
        {
            return self.child(key, Some(&entries[at].node.value), entries[at].line);
        }
        self.child(key, None, self.line)
    }

    /// Follows keys that are separated by dots.
    pub(crate) fn at(&self, path: &str) -> Self {
        path.split('.').fold(self.clone(), |field, key| field.get(key))
    }

    /// The entries of a map; nothing for any other value.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&'a str, Self)> + use<'a> {
        let entries = if let Some(Value::Map(entries)) = self.value { &entries[..] } else { &[] };
        let parent = self.clone();
        entries.iter().map(move |e| (&*e.key, parent.child(&e.key, Some(&e.node.value), e.line)))
    }

    /// The items of a list; nothing for any other value.
    pub(crate) fn items(&self) -> impl Iterator<Item = Self> + use<'a> {
        let nodes = if let Some(Value::List(nodes)) = self.value { &nodes[..] } else { &[] };
        let path = self.path.clone();
        nodes.iter().enumerate().map(move |(index, node)| Self {
            value: Some(&node.value),
            line: node.line,
            path: format!("{path}[{index}]"),
        })
    }

    /// Whether a map at any depth has this key.
    pub(crate) fn holds_key(&self, key: &str) -> bool {
        fn search(value: &Value, key: &str) -> bool {
            match value {
                Value::List(nodes) => nodes.iter().any(|node| search(&node.value, key)),
                Value::Map(entries) => {
                    entries.iter().any(|e| &*e.key == key || search(&e.node.value, key))
                }
                _ => false,
            }
        }
        self.value.is_some_and(|value| search(value, key))
    }

    /// Any scalar as it was written.
    pub(crate) fn text(&self) -> Option<&'a str> {
        match self.value? {
            Value::Text(text) | Value::Literal(text) => Some(text),
            _ => None,
        }
    }

    pub(crate) fn is(&self, text: &str) -> bool {
        self.text() == Some(text)
    }

    pub(crate) fn number(&self) -> Option<u32> {
        self.text()?.parse().ok()
    }

    pub(crate) fn is_true(&self) -> bool {
        self.text().and_then(as_bool) == Some(true)
    }

    /// Whether the key is there, even with nothing after it.
    pub(crate) fn exists(&self) -> bool {
        self.value.is_some()
    }

    pub(crate) fn has_value(&self) -> bool {
        !matches!(self.value, None | Some(Value::Null))
    }

    pub(crate) fn is_string(&self) -> bool {
        matches!(self.value, Some(Value::Text(_)))
    }

    pub(crate) fn is_list(&self) -> bool {
        matches!(self.value, Some(Value::List(_)))
    }

    pub(crate) fn is_map(&self) -> bool {
        matches!(self.value, Some(Value::Map(_)))
    }
}
