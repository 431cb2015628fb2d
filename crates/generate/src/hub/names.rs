//! Names become paths and addresses, so they may hold nothing that leads elsewhere.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::HubError;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Checks the name of a repository or a revision.
pub(super) fn check(name: &str) -> Result<(), HubError> {
    check_parts(name, |letter| letter.is_ascii_alphanumeric() || "-_.+".contains(letter))
}

/// Checks the path of a file in a repository.
pub(super) fn check_file(path: &str) -> Result<(), HubError> {
    check_parts(path, |letter| !letter.is_control() && !"\\:".contains(letter))
}

fn check_parts(name: &str, is_allowed: fn(char) -> bool) -> Result<(), HubError> {
    let is_plain = |part: &str| !["", ".", ".."].contains(&part) && part.chars().all(is_allowed);
    name.split('/').all(is_plain).then_some(()).ok_or_else(|| HubError::Name(name.into()))
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A name as one segment of an address.
pub(super) fn encode(name: &str) -> String {
    utf8_percent_encode(name, RESERVED).to_string()
}
