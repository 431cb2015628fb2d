//! Spans as Chrome's trace events, with a process for each rank.

use serde_json::json;

use super::recorder::{Activity, Recording, Span};

/// One rank's part of the file. The parts of all ranks, in order, are one JSON object.
pub(super) fn part(recording: &Recording, rank: usize, ranks: usize, host: &str) -> String {
    let label = json!({"name": format!("rank {rank} on {host}")});
    let name = json!({"ph": "M", "name": "process_name", "pid": rank + 1, "args": label});
    let mut text = format!("{}{name}", if rank == 0 { "{\"traceEvents\":[\n" } else { ",\n" });
    text.extend(recording.spans.iter().map(|span| event(span, rank + 1)));
    text + if rank + 1 == ranks { "\n]}\n" } else { "" }
}

/// Process 0 is the kernel's to Perfetto, so `process` counts from 1.
fn event(span: &Span, process: usize) -> String {
    let category = match span.activity {
        Activity::Compute => "compute",
        Activity::Communication => "communication",
        Activity::Waiting => "waiting",
    };
    // Rounding the ends, and not the length, keeps each span inside its parent.
    let [start, end] = [span.start, span.end].map(|seconds| (seconds * 1e9).round());
    let mut event = json!({
        "ph": "X", "name": span.name, "cat": category, "pid": process, "tid": process,
        "ts": start / 1e3, "dur": (end - start) / 1e3,
    });
    if let Some((field, value)) = span.field {
        event["args"] = json!({field: value});
    }
    format!(",\n{event}")
}
