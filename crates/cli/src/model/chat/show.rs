//! Showing one reply as it comes.

use std::env;
use std::io::{self, IsTerminal};

use anyhow::{Result, bail};
use headspan_engine::Generation;
use headspan_engine::text::{Event, Reply};

use crate::model::reply::{Style, finish};
use crate::output;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";
const DIM: &str = "\x1b[2m";
const NORMAL: &str = "\x1b[22m";

pub(super) enum Shown {
    Whole(Box<Reply>),
    /// The reply was stopped, and had said this much after its reasoning.
    Stopped {
        answer: String,
    },
}

/// Prints the reply to `prompt` until it ends or `is_stopped`.
pub(super) fn reply(
    generation: Generation<'_>,
    style: Style,
    prompt: &str,
    is_stopped: impl Fn() -> bool,
) -> Result<Shown> {
    let is_terminal = io::stdout().is_terminal();
    let dims = is_terminal
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|name| name != "dumb");
    let mut text = Text::after(prompt);
    for event in generation {
        match event? {
            Event::Token { text: piece, .. } => {
                let Piece { reasoning, answer } = text.push(&piece);
                if style == Style::Text && is_terminal {
                    let (dim, normal) =
                        if dims && !reasoning.is_empty() { (DIM, NORMAL) } else { ("", "") };
                    let (reasoning, answer) = (harmless(reasoning), harmless(answer));
                    output::text(format_args!("{dim}{reasoning}{normal}{answer}"))?;
                } else if style == Style::Text {
                    output::text(&piece)?;
                }
            }
            Event::Done { reply, .. } => {
                finish(&reply, style, 0, 0)?;
                return Ok(Shown::Whole(Box::new(reply)));
            }
            _ => {}
        }
        if is_stopped() {
            if style == Style::Text {
                output::line("")?;
            }
            output::note("[stopped]");
            return Ok(Shown::Stopped { answer: text.answer().into() });
        }
    }
    bail!("the reply broke off")
}

/// A reply that repeats a file must not steer the terminal.
fn harmless(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && !"\n\t".contains(letter), "\u{fffd}")
}

/// A reply so far, which may start with reasoning.
struct Text {
    whole: String,
    /// Whether the prompt opened the reasoning.
    is_opened: bool,
    /// Where the reasoning ended, once it has.
    closed_at: Option<usize>,
}

struct Piece<'a> {
    reasoning: &'a str,
    answer: &'a str,
}

impl Text {
    fn after(prompt: &str) -> Self {
        Self { whole: String::new(), is_opened: prompt.trim_end().ends_with(OPEN), closed_at: None }
    }

    fn push<'a>(&mut self, piece: &'a str) -> Piece<'a> {
        let start = self.whole.len();
        self.whole += piece;
        if self.closed_at.is_none() {
            // The tag may come in several tokens.
            let from = self.whole.floor_char_boundary(start.saturating_sub(CLOSE.len()));
            self.closed_at = self.whole[from..].find(CLOSE).map(|at| from + at + CLOSE.len());
        }
        let (reasoning, answer) = piece.split_at(self.reasoning_len().saturating_sub(start));
        Piece { reasoning, answer }
    }

    fn reasoning_len(&self) -> usize {
        let reasons = self.is_opened || self.whole.trim_start().starts_with(OPEN);
        if reasons { self.closed_at.unwrap_or(self.whole.len()) } else { 0 }
    }

    fn answer(&self) -> &str {
        self.whole[self.reasoning_len()..].trim_start()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dimmed(prompt: &str, pieces: &[&str]) -> (String, String) {
        let mut text = Text::after(prompt);
        let reasoning = pieces.iter().map(|piece| text.push(piece).reasoning).collect();
        (reasoning, text.answer().into())
    }

    #[test]
    fn reasoning_is_told_from_the_answer() {
        let expect = |reasoning: &str, answer: &str| (reasoning.to_owned(), answer.to_owned());
        assert_eq!(dimmed("", &[OPEN, "é", "</th", "ink>\nb"]), expect("<think>é</think>", "b"));
        assert_eq!(
            dimmed("<think>\n", &["a", CLOSE, "b", CLOSE]),
            expect("a</think>", "b</think>")
        );
        assert_eq!(dimmed("", &[OPEN, "a"]), expect("<think>a", ""));
        assert_eq!(dimmed("<think></think>", &["a", OPEN, CLOSE]), expect("", "a<think></think>"));
    }
}
