//! Reading text files as people save them.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;
use std::{fmt, vec};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Decoder, Encoding, UTF_8};

/// Millions of tokens. Tokenizing takes many times a text's size in memory.
pub(crate) const MAX_PROMPT_BYTES: usize = 16 << 20;

/// A line holds bytes that are no text. [`Lines`] can go on after it.
#[derive(Debug)]
pub(crate) struct NotText {
    line: usize,
    encoding: &'static str,
}

impl fmt::Display for NotText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {} is not {} text: save the file as UTF-8", self.line, self.encoding)
    }
}

/// Reads a file of at most `max_bytes`, or standard input for `-`. It is UTF-8 unless its
/// byte-order mark says UTF-16. The result has no such mark, and its lines end in `\n`.
pub(crate) fn read_text(path: &Path, max_bytes: usize) -> Result<String> {
    let read = || {
        if path == Path::new("-") {
            return read(io::stdin().lock(), max_bytes);
        }
        let file = File::open(path)?;
        ensure_within(file.metadata()?.len(), max_bytes)?;
        read(file, max_bytes)
    };
    read().with_context(|| format!("cannot read {}", name(path)))
}

/// What messages call the input at `path`.
pub(crate) fn name(path: &Path) -> Cow<'_, str> {
    if path == Path::new("-") { "<stdin>".into() } else { path.to_string_lossy() }
}

/// The lines of a terminal or a pipe as they arrive, decoded as [`read_text`] decodes.
pub(crate) struct Lines<R> {
    source: R,
    decoded: vec::IntoIter<String>,
    count: usize,
}

impl<R: BufRead> Lines<R> {
    pub(crate) fn new(source: R) -> Self {
        Self { source, decoded: Vec::new().into_iter(), count: 0 }
    }

    fn refill(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        let mut source = (&mut self.source).take(MAX_PROMPT_BYTES as u64 + 1);
        source.read_until(b'\n', &mut bytes)?;
        // UTF-16 does not divide at a byte. Only files hold it, so its end is near.
        if Encoding::for_bom(&bytes).is_some_and(|(encoding, _)| encoding != UTF_8) {
            source.read_to_end(&mut bytes)?;
        }
        ensure_within(bytes.len() as u64, MAX_PROMPT_BYTES)?;
        let text = decode(&bytes, self.count + 1)?;
        self.decoded = text.lines().map(String::from).collect::<Vec<_>>().into_iter();
        self.count += self.decoded.len();
        Ok(())
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let refilled = if self.decoded.len() == 0 { self.refill() } else { Ok(()) };
        refilled.context("cannot read <stdin>").map(|()| self.decoded.next()).transpose()
    }
}

/// A text a piece at a time, decoded as [`read_text`] decodes.
pub(crate) struct Pieces<R> {
    source: R,
    max_bytes: usize,
    /// `None` at the end.
    decoder: Option<Decoder>,
    bytes: u64,
    line: usize,
    /// Whether the last piece ended in a carriage return, which a line feed may follow.
    is_after_return: bool,
}

impl<R: Read> Pieces<R> {
    const BYTES: usize = 16 << 10;

    pub(crate) fn new(source: R, max_bytes: usize) -> Self {
        let decoder = Some(UTF_8.new_decoder());
        Self { source, max_bytes, decoder, bytes: 0, line: 1, is_after_return: false }
    }

    /// How much of the source has been read.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn next_piece(&mut self) -> Result<Option<String>> {
        let Some(mut decoder) = self.decoder.take() else { return Ok(None) };
        let mut bytes = Vec::new();
        self.bytes += (&mut self.source).take(Self::BYTES as u64).read_to_end(&mut bytes)? as u64;
        ensure_within(self.bytes, self.max_bytes)?;
        let room = decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(4 * Self::BYTES);
        let (mut text, is_last) = (String::with_capacity(room), bytes.len() < Self::BYTES);
        let (_, _, malformed) = decoder.decode_to_string(&bytes, &mut text, is_last);
        let was_after_return = std::mem::replace(&mut self.is_after_return, text.ends_with('\r'));
        if was_after_return && text.starts_with('\n') {
            text.remove(0);
        }
        let text = clean(text, malformed, decoder.encoding(), self.line)?;
        self.line += text.matches('\n').count();
        self.decoder = (!is_last).then_some(decoder);
        Ok(Some(text))
    }
}

fn read(source: impl Read, max_bytes: usize) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    ensure_within(bytes.len() as u64, max_bytes)?;
    decode(&bytes, 1)
}

pub(crate) fn ensure_within(len: u64, max_bytes: usize) -> Result<()> {
    ensure!(len <= max_bytes as u64, "it is larger than {} MiB", max_bytes >> 20);
    Ok(())
}

fn decode(bytes: &[u8], first_line: usize) -> Result<String> {
    let (text, encoding, malformed) = UTF_8.decode(bytes);
    clean(text.into_owned(), malformed, encoding, first_line)
}

/// Gives decoded text its line ends, unless it was `malformed`.
fn clean(
    mut text: String,
    malformed: bool,
    encoding: &'static Encoding,
    first_line: usize,
) -> Result<String> {
    if text.contains('\r') {
        text = text.replace("\r\n", "\n");
        text = text.replace('\r', "\n");
    }
    // UTF-16 without its mark can be well-formed UTF-8, but then it has zero bytes.
    let replaced = malformed.then(|| text.find(char::REPLACEMENT_CHARACTER)).flatten();
    if let Some(at) = replaced.or_else(|| text.find('\0')) {
        let line = first_line + text[..at].matches('\n').count();
        bail!(NotText { line, encoding: encoding.name() });
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_way_to_save_a_text_reads_the_same() {
        let clean = "Why is the sky blue?\n空 🌍\n";
        for saved in [clean.to_owned(), clean.replace('\n', "\r\n"), clean.replace('\n', "\r")] {
            let marked = format!("\u{feff}{saved}");
            let little = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.into_bytes(), marked.into_bytes(), little, big] {
                assert_eq!(decode(&bytes, 1).unwrap(), clean);
                assert!(Lines::new(&bytes[..]).map(Result::unwrap).eq(clean.lines()));
            }
        }
    }

    #[test]
    fn pieces_join_to_the_whole_wherever_they_are_cut() {
        for shift in 0..6 {
            let saved = format!("\u{feff}{}{}", "a".repeat(shift), "🌍\r\n".repeat(6000));
            let wide: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for bytes in [saved.as_bytes(), &wide] {
                let mut pieces = Pieces::new(bytes, MAX_PROMPT_BYTES);
                let joined: String = std::iter::from_fn(|| pieces.next_piece().unwrap()).collect();
                assert!(joined == decode(bytes, 1).unwrap());
            }
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        for bytes in [&b"one\ncaf\xe9\n"[..], b"one\nt\0w\0o\0"] {
            let by_line = Lines::new(bytes).find_map(Result::err).unwrap();
            for error in [decode(bytes, 1).unwrap_err(), by_line] {
                assert!(format!("{error:#}").contains("line 2 is not UTF-8"), "{error:#}");
            }
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let error = Lines::new(io::BufReader::new(io::repeat(b'a'))).next().unwrap().unwrap_err();
        assert_eq!(format!("{error:#}"), "cannot read <stdin>: it is larger than 16 MiB");
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn any_bytes_give_clean_text_or_an_error(
            mark in prop::sample::select(vec![&b""[..], b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"]),
            bytes in prop::collection::vec(prop::sample::select(&b"a\r\n\0\xd8\xc3\xa9"[..]), 0..6),
        ) {
            let text = decode(&[mark, &bytes].concat(), 1);
            let unclean = ['\r', '\0', '\u{feff}', char::REPLACEMENT_CHARACTER];
            prop_assert!(!text.is_ok_and(|text| text.contains(unclean)));
        }
    }
}
