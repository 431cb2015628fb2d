//! Reading text files as people save them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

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

fn read(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is over {} MiB", MAX_TEXT_BYTES >> 20);
    decode(&bytes)
}

fn decode(bytes: &[u8]) -> Result<String> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or(match bytes {
        // UTF-8 text holds no zero bytes.
        [1..=255, 0, ..] => (UTF_16LE, 0),
        [0, 1..=255, ..] => (UTF_16BE, 0),
        _ => (UTF_8, 0),
    });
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
