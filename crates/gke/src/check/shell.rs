//! Splits an inline shell script into simple commands.
//!
//! It knows quotes, escapes, comments, separators and `$NAME`, which decide what value a variable
//! gets. It knows no control flow: every command counts as run, in order.

use std::iter::Peekable;
use std::mem::take;
use std::str::Chars;

use crate::names;

/// What a `$` that cannot be resolved leaves in a word.
pub(super) const UNKNOWN: char = '\u{fffd}';

pub(super) struct Script<'s>(Peekable<Chars<'s>>);

#[derive(Default)]
struct Words {
    finished: Vec<String>,
    current: Option<String>,
}

impl Words {
    fn current(&mut self) -> &mut String {
        self.current.get_or_insert_default()
    }

    fn finish(&mut self) {
        self.finished.extend(self.current.take());
    }

    /// Adds an unquoted expansion, which white space splits unless it is being assigned.
    fn add_split(&mut self, text: &str) {
        let is_assigned = self.current.as_deref().and_then(assignment).is_some();
        for c in text.chars() {
            if c.is_whitespace() && !is_assigned { self.finish() } else { self.current().push(c) }
        }
    }
}

/// The two sides of `NAME=value`.
pub(super) fn assignment(word: &str) -> Option<(&str, &str)> {
    /// Longer than any real name. It bounds the search, which is repeated as a word grows.
    const LONGEST_NAME: usize = 256;
    let at = word.bytes().take(LONGEST_NAME).position(|byte| byte == b'=')?;
    names::is_variable(&word[..at]).then(|| (&word[..at], &word[at + 1..]))
}

impl<'s> Script<'s> {
    pub(super) fn new(text: &'s str) -> Self {
        Self(text.chars().peekable())
    }

    /// The words of the next command, with variables replaced through `value_of`.
    pub(super) fn next_command(
        &mut self,
        value_of: &mut dyn FnMut(&str) -> Option<String>,
    ) -> Option<Vec<String>> {
        let mut words = Words::default();
        self.0.peek()?;
        while let Some(c) = self.0.next() {
            match c {
                '\n' | ';' | '&' | '|' | '(' | ')' => break,
                ' ' | '\t' => words.finish(),
                '#' if words.current.is_none() => while self.0.next_if(|&c| c != '\n').is_some() {},
                '\\' => {
                    if let Some(escaped) = self.0.next().filter(|&c| c != '\n') {
                        words.current().push(escaped);
                    }
                }
                '\'' => words.current().extend(self.0.by_ref().take_while(|&c| c != '\'')),
                '"' => self.double_quoted(words.current(), value_of),
                '$' | '`' => words.add_split(&self.expansion(c, value_of)),
                _ => words.current().push(c),
            }
        }
        words.finish();
        Some(take(&mut words.finished))
    }

    fn double_quoted(
        &mut self,
        word: &mut String,
        value_of: &mut dyn FnMut(&str) -> Option<String>,
    ) {
        while let Some(c) = self.0.next().filter(|&c| c != '"') {
            match c {
                '\\' => match self.0.next_if(|&c| "\"\\$`\n".contains(c)) {
                    Some('\n') => {}
                    escaped => word.push(escaped.unwrap_or('\\')),
                },
                '$' | '`' => word.push_str(&self.expansion(c, value_of)),
                _ => word.push(c),
            }
        }
    }

    /// What follows a `$` or a backquote.
    fn expansion(
        &mut self,
        opener: char,
        value_of: &mut dyn FnMut(&str) -> Option<String>,
    ) -> String {
        let value = if opener == '`' {
            self.0.find(|&c| c == '`');
            None
        } else if self.0.next_if_eq(&'(').is_some() {
            self.enclosed('(', ')');
            None
        } else if self.0.next_if_eq(&'{').is_some() {
            let inner = self.enclosed('{', '}');
            match inner.split_once(":-") {
                Some((name, default)) => {
                    value_of(name).or((!default.contains('$')).then(|| default.into()))
                }
                None => value_of(&inner),
            }
        } else {
            let name =
                std::iter::from_fn(|| self.0.next_if(|&c| c.is_ascii_alphanumeric() || c == '_'));
            value_of(&name.collect::<String>())
        };
        value.unwrap_or_else(|| UNKNOWN.into())
    }

    fn enclosed(&mut self, open: char, close: char) -> String {
        let mut depth = 1_usize;
        let inside = |&c: &char| {
            depth = depth + usize::from(c == open) - usize::from(c == close);
            depth > 0
        };
        self.0.by_ref().take_while(inside).collect()
    }
}
