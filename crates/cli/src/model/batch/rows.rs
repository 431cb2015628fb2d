//! The input of a batch, a line at a time.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use headspan_server::{MAX_BODY_BYTES, parse_request};
use serde_json::{Map, Value};

use super::disk_set::{Digest, DiskSet, digest};

/// A line that is not blank.
pub(super) struct Row {
    /// From 1, as an editor counts.
    pub(super) line: u64,
    pub(super) custom_id: String,
    /// The request, or what is wrong with the line.
    pub(super) request: Result<Request, String>,
    /// Tells this row from any other, and from an edited version of itself.
    pub(super) digest: Digest,
}

pub(super) struct Request {
    pub(super) url: String,
    pub(super) body: Vec<u8>,
}

pub(super) struct Rows {
    lines: Lines,
    custom_ids: DiskSet,
}

/// The number of rows, unless the input can be read only once. A file of another kind is refused.
pub(super) fn count(path: &Path) -> Result<Option<u64>> {
    if path == Path::new("-") || !fs::metadata(path)?.is_file() {
        return Ok(None);
    }
    let (mut lines, mut rows, mut objects) = (Lines::open(path)?, 0, 0);
    while let Some(line) = lines.next_filled()? {
        let line = line.trim_ascii();
        rows += 1;
        objects += u64::from(line.starts_with(b"{") && line.ends_with(b"}"));
    }
    let form = "each line must be one JSON object, in UTF-8 (`jq -c '.[]'` makes that of a list)";
    ensure!(objects > 0 || rows == 0, "it is not JSON Lines: {form}");
    Ok(Some(rows))
}

impl Rows {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Ok(Self { lines: Lines::open(path)?, custom_ids: DiskSet::new()? })
    }

    pub(super) fn next_row(&mut self) -> io::Result<Option<Row>> {
        let Some(text) = self.lines.next_filled()? else { return Ok(None) };
        let line = self.lines.number;
        let mut custom_id = line.to_string();
        let mut request = read(&text, &mut custom_id);
        if request.is_ok() && !self.custom_ids.insert(digest(&[custom_id.as_bytes()]))? {
            request = Err("has the `custom_id` of an earlier line".into());
        }
        let digest = match &request {
            Ok(Request { url, body }) => digest(&[custom_id.as_bytes(), url.as_bytes(), body]),
            Err(_) => digest(&[&line.to_le_bytes(), text.trim_ascii()]),
        };
        let request = request.map_err(|fault| format!("line {line} {fault}"));
        Ok(Some(Row { line, custom_id, request, digest }))
    }
}

/// The request on a line. If that has a `custom_id`, it is set even when the rest is wrong.
fn read(line: &[u8], custom_id: &mut String) -> Result<Request, String> {
    let mut row = parse_request(line)?;
    match take(&mut row, "custom_id") {
        None => {}
        Some(Value::String(id)) => *custom_id = id,
        Some(Value::Number(id)) => *custom_id = id.to_string(),
        Some(_) => return Err("has a `custom_id` that is not a string".into()),
    }
    if take(&mut row, "method")
        .is_some_and(|m| !m.as_str().is_some_and(|m| m.eq_ignore_ascii_case("POST")))
    {
        return Err("has a `method` that is not POST".into());
    }
    let url = take(&mut row, "url");
    let mut body = match take(&mut row, "body") {
        None => row,
        Some(Value::Object(body)) => body,
        Some(_) => return Err("has a `body` that is not an object".into()),
    };
    let url = match url {
        Some(Value::String(url)) => url,
        Some(_) => return Err("has a `url` that is not a string".into()),
        None if body.contains_key("messages") => "/v1/chat/completions".into(),
        None if body.contains_key("prompt") => "/v1/completions".into(),
        None if body.contains_key("input") => "/v1/embeddings".into(),
        None => return Err("has no `messages`, `prompt` or `input`".into()),
    };
    // A file that was written for another service names one of its models.
    take(&mut body, "model");
    Ok(Request { url, body: Value::Object(body).to_string().into_bytes() })
}

fn take(object: &mut Map<String, Value>, key: &str) -> Option<Value> {
    object.shift_remove(key).filter(|value| !value.is_null())
}

/// Lines of UTF-8, or of what a byte-order mark says, with any of the three line ends.
struct Lines {
    source: BufReader<Box<dyn Read + Send>>,
    number: u64,
    after_return: bool,
}

impl Lines {
    fn open(path: &Path) -> io::Result<Self> {
        let bytes: Box<dyn Read + Send> = match path == Path::new("-") {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(path)?),
        };
        // Bad UTF-8 passes as it is, to become the error of its own row.
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self { source: BufReader::new(Box::new(text)), number: 0, after_return: false })
    }

    /// The next line that is not blank. Of one that is too long, just enough is kept to tell so.
    fn next_filled(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let ready = self.source.fill_buf()?;
            let end = ready.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let (len, terminator) = (end.unwrap_or(ready.len()), end.map(|end| ready[end]));
            line.extend(ready[..len].iter().take(MAX_BODY_BYTES + 1 - line.len()));
            let at_end = ready.is_empty();
            self.source.consume(len + usize::from(end.is_some()));
            let completes_pair = self.after_return && len == 0 && terminator == Some(b'\n');
            self.after_return = terminator == Some(b'\r');
            if at_end || (end.is_some() && !completes_pair) {
                self.number += 1;
                if !line.trim_ascii().is_empty() {
                    return Ok(Some(line));
                }
                if at_end {
                    return Ok(None);
                }
                line.clear();
            }
        }
    }
}
