//! What a line of the chat asks for.

use std::env;
use std::path::{Path, PathBuf};

pub(super) const HELP: &str = "\
Commands:
  /file PATH       Put a text file before your next message
  /think [on|off]  Switch a reasoning model's thinking
  /undo            Forget the last turn
  /reset           Start afresh
  /help            Show this
  /exit            End, as Ctrl-D does

End a line with \\ to add another. When the context is full, the oldest turns are forgotten.";

pub(super) const KEYS: &str =
    "Pasted lines stay one message. Up and Ctrl-R find earlier messages. Ctrl-C stops a reply.";

pub(super) const KEYS_WITHOUT_EDITOR: &str = "\
There is no line editor here: each pasted line is a message, so use /file for a longer text.
Under mpirun and srun, Ctrl-C ends the job.";

#[derive(Debug, PartialEq)]
pub(super) enum Command<'a> {
    Nothing,
    Message,
    File(PathBuf),
    /// On, off, or the other way.
    Think(Option<bool>),
    Undo,
    Reset,
    Help,
    Exit,
    /// One word that looks like a command.
    Unknown(&'a str),
}

impl<'a> Command<'a> {
    /// Whatever only starts like a command is a message, such as `/usr/bin is what?`.
    pub(super) fn parse(line: &'a str) -> Self {
        let line = line.trim();
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        let is_word =
            |name: &str| name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
        match (word, rest.trim()) {
            _ if line.contains('\n') => Self::Message,
            ("", _) => Self::Nothing,
            ("/file", path) => Self::File(as_path(path)),
            ("/think", "") => Self::Think(None),
            ("/think", "on") => Self::Think(Some(true)),
            ("/think", "off") | ("/no_think", "") => Self::Think(Some(false)),
            ("/undo", "") => Self::Undo,
            ("/reset" | "/clear", "") => Self::Reset,
            ("/help" | "/?", "") => Self::Help,
            ("/exit" | "/quit", "") => Self::Exit,
            (_, "") if word.strip_prefix('/').is_some_and(is_word) => Self::Unknown(word),
            _ => Self::Message,
        }
    }
}

/// A path as it is typed, or with the quotes of completion or of a file dropped on the terminal.
fn as_path(text: &str) -> PathBuf {
    let words = shell_words::split(text).unwrap_or_default();
    let path = match &words[..] {
        [word] if !Path::new(text).exists() => Path::new(word),
        _ => Path::new(text),
    };
    let in_home = path.strip_prefix("~").ok().zip(env::home_dir());
    in_home.map_or(path.into(), |(rest, home)| home.join(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_command_is_one() {
        for line in ["/usr/bin", "/reset my password?", "/think of it", "/file a\nb", "exit"] {
            assert_eq!(Command::parse(line), Command::Message, "{line}");
        }
        assert_eq!(Command::parse(" /think  off "), Command::Think(Some(false)));
        assert_eq!(Command::parse("/hlep"), Command::Unknown("/hlep"));
        for line in ["/file a b.txt", "/file 'a b.txt' ", "/file a\\ b.txt"] {
            assert_eq!(Command::parse(line), Command::File("a b.txt".into()));
        }
    }
}
