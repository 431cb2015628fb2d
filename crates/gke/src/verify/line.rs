//! Finds a benchmark's own text in a line, whatever launchers and log collectors put around it.

/// The fields in which Docker, Cloud Logging, Fluent Bit and journald keep a line.
const JSON_FIELDS: [&str; 4] = ["\"log\":", "\"textPayload\":", "\"message\":", "\"MESSAGE\":"];
/// The words that follow the `#` in the comments that count.
const HEADINGS: [&str; 6] = ["Collective", "nThread", "Avg", "Rank", "Out", "size"];
/// No prefix is longer.
const MAX_PREFIX_WORDS: usize = 64;

/// A line without colour, and out of its JSON record if it is in one.
pub(super) fn unwrapped(line: &str) -> String {
    let record = JSON_FIELDS.iter().find_map(|field| {
        let value = serde_json::Deserializer::from_str(line.split_once(field)?.1);
        value.into_iter::<String>().next()?.ok()
    });
    without_colour(record.as_deref().unwrap_or(line))
}

/// What stands before a benchmark's text. It may have any form, so the text is recognised instead.
#[derive(Debug, Default)]
pub(super) struct Prefix {
    /// The words before the last row.
    words: usize,
}

impl Prefix {
    /// The rest of an interrupted row has no mark of its own, so where one `is_awaited`, a line is
    /// taken to have as long a prefix as that row had.
    pub(super) fn strip<'a>(&mut self, line: &'a str, is_awaited: bool) -> &'a str {
        // YAML and CSV quote a line.
        let line = without_known_prefixes(line).trim_end_matches(['\'', '"']);
        let words: Vec<_> = line.split_whitespace().take(MAX_PREFIX_WORDS).collect();
        let from = |part: &str| &line[part.as_ptr().addr() - line.as_ptr().addr()..];
        for (index, word) in words.iter().enumerate() {
            let digits = &word[word.trim_end_matches(|c: char| c.is_ascii_digit()).len()..];
            match &words[index + 1..] {
                [heading, ..] if word.ends_with('#') && HEADINGS.contains(heading) => {
                    return from(&word[word.len() - 1..]);
                }
                [count, element, ..]
                    if !digits.is_empty()
                        && count.parse::<u64>().is_ok()
                        && element_size(element).is_some() =>
                {
                    self.words = index;
                    return from(digits);
                }
                _ => {}
            }
            if let Some(brace) = word.find("{\"") {
                return from(&word[brace..]);
            }
        }
        words.get(self.words).filter(|_| is_awaited).map_or(line, |word| from(word))
    }
}

pub(super) fn element_size(name: &str) -> Option<u64> {
    match name {
        "int8" | "uint8" | "f8e4m3" | "f8e5m2" => Some(1),
        "half" | "bfloat16" => Some(2),
        "int32" | "uint32" | "float" => Some(4),
        "int64" | "uint64" | "double" => Some(8),
        _ => None,
    }
}

fn without_colour(line: &str) -> String {
    let mut pieces = line.split('\u{1b}');
    let first = pieces.next();
    let after_code =
        pieces.map(|piece| piece.split_once(char::is_alphabetic).map_or("", |(_, text)| text));
    first.into_iter().chain(after_code).collect()
}

/// Drops what `kubectl logs --prefix --timestamps` and `mpirun --tag-output` put in front.
fn without_known_prefixes(line: &str) -> &str {
    let mut line = line.trim_start_matches('\u{feff}').trim();
    loop {
        let is_timestamp =
            matches!(line.as_bytes(), [b'0'..=b'9', _, _, _, b'-', _, _, b'-', _, _, b'T', ..]);
        let rest = match line {
            _ if is_timestamp => line.split_once(char::is_whitespace).map(|(_, rest)| rest),
            _ if line.starts_with('[') => {
                line.split_once(']').map(|(_, rest)| rest.trim_start_matches(':'))
            }
            _ => line.strip_prefix("<stdout>:").or(line.strip_prefix("<stderr>:")),
        };
        let Some(rest) = rest else { return line };
        line = rest.trim_start();
    }
}

/// Drops `host:pid:thread [device] NCCL INFO ...`, and keeps the piece of a row that it was appended to.
pub(super) fn without_nccl_message(line: &str) -> &str {
    let Some(end) = ["NCCL INFO", "NCCL WARN"].iter().filter_map(|mark| line.find(mark)).min()
    else {
        return line;
    };
    let before_pid = line[..end].split(':').next().unwrap_or_default();
    let Some((cells, last)) = before_pid.rsplit_once(char::is_whitespace) else { return "" };
    let host = last
        .strip_prefix("N/A")
        .unwrap_or(last.trim_start_matches(|c: char| c.is_ascii_digit() || "-.".contains(c)));
    if cells.is_empty() { "" } else { &before_pid[..before_pid.len() - host.len()] }
}
