//! What a check returns.

use std::fmt;

use serde::Serialize;

use crate::Stack;
use crate::yaml::Field;

/// Ten for each pod of a job on a thousand nodes. A file that is all faults would fill the memory.
const MAX_FINDINGS: usize = 10_000;

/// How sure and how serious a finding is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// The workload will be refused, will fail, or will not run with the prescribed settings.
    Error,
    /// It is inadvisable, or the manifest and Google's documents do not settle it.
    Warning,
}

/// One fault in a manifest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Whether it fails the check.
    pub severity: Severity,
    /// The line of the field or, where that is missing, of its nearest ancestor. The first is 1.
    pub line: usize,
    /// The object's kind and name; empty for the file as a whole.
    pub object: String,
    /// The field's path in the object; empty for the object as a whole.
    pub path: String,
    /// What is wrong.
    pub cause: String,
    /// What to change.
    pub fix: String,
}

/// Reads as a compiler's diagnostic when it follows a file name and a colon.
impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = if self.severity == Severity::Error { "error" } else { "warning" };
        write!(f, "{}: {severity}: {}", self.line, self.cause)?;
        match (&*self.object, &*self.path) {
            ("", "") => {}
            (place, "") | ("", place) => write!(f, "\n    at: {place}")?,
            (object, path) => write!(f, "\n    at: {object}, {path}")?,
        }
        write!(f, "\n   fix: {}", self.fix)
    }
}

/// A pod, or pod template, that was held against a stack.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CheckedPod {
    /// The kind and name of its object.
    pub object: String,
    /// The stack.
    pub stack: Stack,
    /// The plugin release whose sidecar and variables were expected.
    pub plugin_tag: String,
}

/// The outcome of [`Checker::check`](crate::Checker::check).
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The pods that were checked.
    pub checked: Vec<CheckedPod>,
    /// The findings, in order of line. After 10,000, one more stands for all the rest.
    pub findings: Vec<Finding>,
}

impl Report {
    /// How many findings have this severity.
    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    /// Whether there is no error.
    pub fn passed(&self) -> bool {
        self.count(Severity::Error) == 0
    }

    /// Whether no further finding could change it.
    pub(super) fn is_full(&self) -> bool {
        self.findings.get(MAX_FINDINGS).is_some_and(|rest| rest.severity == Severity::Error)
    }
}

/// Collects the findings of one object.
pub(super) struct Findings<'a> {
    pub(super) object: &'a str,
    pub(super) report: &'a mut Report,
}

impl Findings<'_> {
    pub(super) fn add(
        &mut self,
        severity: Severity,
        at: &Field<'_>,
        cause: impl Into<String>,
        fix: impl Into<String>,
    ) {
        let findings = &mut self.report.findings;
        if let Some(rest) = findings.get_mut(MAX_FINDINGS) {
            if severity == Severity::Error {
                rest.severity = severity;
            }
            return;
        }
        let (cause, fix) = if findings.len() < MAX_FINDINGS {
            (cause.into(), fix.into())
        } else {
            let cause = format!("findings past the first {MAX_FINDINGS} are not listed");
            (cause, "correct those, and check again".into())
        };
        let (line, object, path) = (at.line, self.object.to_owned(), at.path.clone());
        findings.push(Finding { severity, line, object, path, cause, fix });
    }

    pub(super) fn error(
        &mut self,
        at: &Field<'_>,
        cause: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.add(Severity::Error, at, cause, fix);
    }

    pub(super) fn warn(
        &mut self,
        at: &Field<'_>,
        cause: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.add(Severity::Warning, at, cause, fix);
    }

    /// Reports a field, called `what` in the message, that is not `wanted`.
    pub(super) fn expect(&mut self, severity: Severity, at: &Field<'_>, what: &str, wanted: &str) {
        if !at.is(wanted) {
            self.add(
                severity,
                at,
                format!("{what} is {}", described(at)),
                format!("set it to `{wanted}`"),
            );
        }
    }
}

/// A scalar field's value, for a message.
pub(super) fn described(field: &Field<'_>) -> String {
    field.text().map_or_else(|| "not set".to_owned(), crate::error::shown)
}
