//! Reading text files as people save them.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;
use std::vec;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// Far above any prompt or log, and low enough to refuse a device or a checkpoint quickly.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Reads a UTF-8 or UTF-16 file, or standard input for `-`. The result has no byte-order mark,
/// and its lines end in `\n`.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    if path == Path::new("-") {
        return read(io::stdin().lock()).context("cannot read standard input");
    }
    File::open(path)
        .map_err(Into::into)
        .and_then(read)
        .with_context(|| format!("cannot read {}", path.display()))
}

/// The lines of a terminal or a pipe as they arrive, decoded as [`read_text`] decodes.
pub(crate) struct Lines<R> {
    source: R,
    decoded: vec::IntoIter<String>,
}

impl<R: BufRead> Lines<R> {
    pub(crate) fn new(source: R) -> Self {
        Self { source, decoded: Vec::new().into_iter() }
    }

    fn refill(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        (&mut self.source).take(MAX_TEXT_BYTES).read_until(b'\n', &mut bytes)?;
        // UTF-16 does not divide at a byte. Only files hold it, so its end is near.
        let is_wide = encoding_of(&bytes).0 != UTF_8;
        let text = if is_wide { read(bytes.chain(&mut self.source)) } else { decode(&bytes) }?;
        self.decoded = text.lines().map(String::from).collect::<Vec<_>>().into_iter();
        Ok(())
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let refilled = if self.decoded.len() == 0 { self.refill() } else { Ok(()) };
        refilled.context("cannot read standard input").map(|()| self.decoded.next()).transpose()
    }
}

fn read(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is over {} MiB", MAX_TEXT_BYTES >> 20);
    decode(&bytes)
}

/// The encoding, and the length of its byte-order mark.
fn encoding_of(bytes: &[u8]) -> (&'static Encoding, usize) {
    Encoding::for_bom(bytes).unwrap_or(match bytes {
        // UTF-8 text holds no zero bytes.
        [1..=255, 0, ..] => (UTF_16LE, 0),
        [0, 1..=255, ..] => (UTF_16BE, 0),
        _ => (UTF_8, 0),
    })
}

fn decode(bytes: &[u8]) -> Result<String> {
    let (encoding, mark) = encoding_of(bytes);
    let (text, malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.find(|c| c == '\0' || malformed && c == char::REPLACEMENT_CHARACTER) {
        let line = text[..at].matches('\n').count() + 1;
        bail!("line {line} is not {} text: save the file as UTF-8", encoding.name());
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
            for text in [format!("\u{feff}{saved}"), saved] {
                let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
                let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
                for bytes in [text.into_bytes(), little, big] {
                    assert_eq!(decode(&bytes).unwrap(), clean);
                    assert!(Lines::new(&bytes[..]).map(Result::unwrap).eq(clean.lines()));
                }
            }
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        let error = decode(b"one\ncaf\xe9\n").unwrap_err().to_string();
        assert!(error.starts_with("line 2 is not UTF-8"), "{error}");
    }

    proptest! {
        #[test]
        fn any_bytes_give_clean_text_or_an_error(bytes: Vec<u8>) {
            prop_assert!(!decode(&bytes).is_ok_and(|text| text.contains(['\r', '\0'])));
        }
    }
}
