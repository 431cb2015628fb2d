//! The output of a batch, which is also the record of what is done.

use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use headspan_server::Answer;
use serde::Deserialize;
use serde_json::{Value, json};

use super::disk_set::{Digest, DiskSet, digest};
use super::lock;
use super::rows::Row;

const ID_PREFIX: &str = "batch_req_";

/// How every line starts.
const OPENING: &[u8] = br#"{"id":"batch_req_"#;

pub(super) struct Results {
    path: PathBuf,
    file: Mutex<Option<File>>,
    /// The digests of the rows that earlier runs did, and of the `custom_id`s that they answered.
    earlier: DiskSet,
}

/// A row's response.
pub(super) struct Outcome {
    pub(super) status: u16,
    body: String,
}

impl From<Answer> for Outcome {
    fn from(answer: Answer) -> Self {
        Self { status: answer.status, body: answer.body }
    }
}

impl Outcome {
    pub(super) fn unreadable(fault: &str) -> Self {
        let error = json!({"message": fault, "type": "invalid_request_error", "param": null,
            "code": "invalid_line"});
        Self { status: 400, body: json!({"error": error}).to_string() }
    }

    pub(super) fn is_error(&self) -> bool {
        self.status != 200
    }
}

/// What is read back of a line.
#[derive(Deserialize)]
struct Written {
    id: String,
    custom_id: String,
    error: Option<Value>,
}

impl Results {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let open = || {
            // A pipe or a terminal has no earlier results, and cannot be read for any.
            let resumes = fs::metadata(path).map_or(true, |found| found.is_file());
            let file = File::options().read(resumes).append(true).create(true).open(path)?;
            let mut earlier = DiskSet::new().context("cannot make a temporary file")?;
            if resumes {
                // Some network file systems have no locks, and a batch can do without.
                if let Err(TryLockError::WouldBlock) = file.try_lock() {
                    bail!("another batch is writing to it");
                }
                resume(&file, &mut earlier)?;
            }
            Ok(Self { path: path.into(), file: Mutex::new(Some(file)), earlier })
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Whether an earlier run did this row.
    pub(super) fn has(&self, row: &Row) -> Result<bool> {
        if self.earlier.contains(row.digest)? {
            return Ok(true);
        }
        ensure!(
            row.request.is_err() || !self.earlier.contains(digest(&[row.custom_id.as_bytes()]))?,
            "{} answers another request than line {} has under the id {:?}: \
            remove that result, or give another --output",
            self.path.display(),
            row.line,
            row.custom_id,
        );
        Ok(false)
    }

    pub(super) fn append(&self, row: &Row, outcome: &Outcome) -> Result<()> {
        let error = match outcome.is_error() {
            true => {
                let error = &serde_json::from_str::<Value>(&outcome.body)?["error"];
                json!({"code": error["code"], "message": error["message"], "line": row.line})
            }
            false => Value::Null,
        };
        let Outcome { status, body } = outcome;
        let (id, custom_id) = (format!("{:032x}", row.digest), json!(row.custom_id));
        let response =
            format!(r#"{{"status_code":{status},"request_id":"req_{id}","body":{body}}}"#);
        let head = format!(r#""id":"{ID_PREFIX}{id}","custom_id":{custom_id}"#);
        let line = format!("{{{head},\"response\":{response},\"error\":{error}}}\n");

        // After a failed write nothing more is written, so that a torn line can only be the last.
        let mut open = lock(&self.file);
        let Some(mut file) = open.take() else { return Ok(()) };
        file.write_all(line.as_bytes())
            .with_context(|| format!("cannot write {}", self.path.display()))?;
        *open = Some(file);
        Ok(())
    }
}

/// Notes what the file holds, and cuts off a last line that an interruption tore.
fn resume(file: &File, earlier: &mut DiskSet) -> Result<()> {
    let (mut reader, mut line, mut whole_bytes) = (BufReader::new(file), Vec::new(), 0);
    for number in 1.. {
        let foreign =
            || format!("its line {number} is no result of a batch, so it is left as it is");
        line.clear();
        // A file of another kind is refused before a whole line of it, however long, is read.
        (&mut reader).take(OPENING.len() as u64).read_until(b'\n', &mut line)?;
        let is_blank = line.trim_ascii().is_empty();
        ensure!(is_blank || OPENING.starts_with(&line), foreign());
        if line == OPENING {
            reader.read_until(b'\n', &mut line)?;
        }
        if !line.ends_with(b"\n") {
            ensure!(OPENING.starts_with(&line) || line.starts_with(OPENING), foreign());
            break;
        }
        whole_bytes += line.len() as u64;
        if !is_blank {
            let written: Written = serde_json::from_slice(&line).with_context(foreign)?;
            let row = Digest::from_str_radix(&written.id[ID_PREFIX.len()..], 16);
            earlier.insert(row.with_context(foreign)?)?;
            if written.error.is_none() {
                earlier.insert(digest(&[written.custom_id.as_bytes()]))?;
            }
        }
    }
    Ok(file.set_len(whole_bytes)?)
}
