//! Reads the output of nccl-tests or `headspan bench collective`, among whatever else a pod logged.

use std::collections::BTreeSet;

use serde_json::Value;

use super::line::{self, element_size, without_nccl_message};
use crate::error::one_line;

/// What ends a run of nccl-tests, of `mpirun` or of `headspan` early.
const FAILURE_MARKS: [&str; 7] = [
    "Test NCCL failure",
    "Test CUDA failure",
    "Test failure",
    "Test timeout",
    "exited with non-zero status",
    "exited on signal",
    "MPI_ABORT was invoked",
];

/// Ten times the longest row or heading. Split into words, a line takes many times its own size.
const MAX_ROW_BYTES: usize = 4096;

/// One size of one run.
#[derive(Debug, Clone)]
pub(super) struct Row {
    pub(super) line: usize,
    pub(super) size: u64,
    /// The rank count, if this can be an all-gather.
    pub(super) all_gather_ranks: Option<u64>,
    /// Out of place, then in place.
    pub(super) busbw: [Option<f64>; 2],
    /// Whether any element was wrong; `None` if the results were not verified.
    pub(super) wrong: Option<bool>,
}

#[derive(Debug, Default)]
pub(super) struct Log {
    pub(super) rows: Vec<Row>,
    /// The names in NCCL's `Using network` lines.
    pub(super) networks: BTreeSet<String>,
    pub(super) hosts: BTreeSet<String>,
    /// Whether a JSON row says so. The table lists `hosts` instead.
    pub(super) on_one_node: bool,
    /// How many runs printed their settings, and how many their closing lines.
    pub(super) started: usize,
    pub(super) finished: usize,
    /// The first line that reports wrong results in sum.
    pub(super) out_of_bounds: Option<usize>,
    /// The first line that reports a crash, and its text.
    pub(super) crash: Option<(usize, String)>,
    /// The first line that starts like a row and cannot be read as one.
    pub(super) damaged: Option<usize>,
    /// The current run's benchmark, and its columns from `time` on.
    collective: Option<String>,
    columns: Vec<String>,
    /// The start of a row that another line interrupted, and where it began.
    partial: Option<(usize, Vec<String>)>,
    prefix: line::Prefix,
}

impl Log {
    pub(super) fn read(text: &str) -> Self {
        let mut log = Self::default();
        for (index, line) in text.lines().enumerate() {
            log.read_line(index + 1, &line::unwrapped(line));
        }
        log.abandon_partial();
        log
    }

    fn read_line(&mut self, number: usize, line: &str) {
        if let Some((_, name)) = line.split_once("Using network ") {
            self.networks.extend(name.split_whitespace().next().map(one_line));
        }
        if FAILURE_MARKS.iter().any(|mark| line.contains(mark)) {
            self.crash.get_or_insert_with(|| (number, one_line(line)));
        }
        let is_awaited = self.partial.is_some();
        let line = without_nccl_message(self.prefix.strip(line, is_awaited));
        if line.len() > MAX_ROW_BYTES {
            return;
        }
        if let Some(comment) = line.strip_prefix('#') {
            self.read_comment(number, &comment.split_whitespace().collect::<Vec<_>>());
        } else if line.starts_with('{') {
            self.read_object(number, line);
        } else if line.starts_with(|c: char| c.is_ascii_digit()) || line.starts_with("N/A") {
            self.read_cells(number, line.split_whitespace().map(String::from).collect());
        }
    }

    fn read_comment(&mut self, number: usize, words: &[&str]) {
        match words {
            ["Collective", "test", "starting:", name, ..] => {
                self.collective = Some(one_line(name.trim_end_matches("_perf")));
            }
            ["nThread", ..] => self.started += 1,
            ["Avg", "bus", "bandwidth", ..] => self.finished += 1,
            ["Rank", ..] => self
                .hosts
                .extend(words.windows(2).find(|pair| pair[0] == "on").map(|pair| pair[1].into())),
            ["Out", "of", "bounds", "values", ":", count, ..]
                if *count != "0" || words.contains(&"FAILED") =>
            {
                self.out_of_bounds.get_or_insert(number);
            }
            ["size", "count", ..] if words.contains(&"busbw") => {
                // Another process may have written on at the end of the line.
                let last =
                    words.iter().rposition(|word| ["busbw", "#wrong", "error"].contains(word));
                let measured =
                    words[..=last.unwrap_or(0)].iter().skip_while(|&&word| !word.ends_with("time"));
                self.columns = measured
                    .filter(|&&word| word != "timestamp")
                    .map(|&word| word.into())
                    .collect();
            }
            _ => {}
        }
    }

    /// A line of `bench collective --json`, or of another program.
    fn read_object(&mut self, number: usize, text: &str) {
        match serde_json::from_str(text) {
            Ok(object) => {
                let Some(row) = json_row(number, &object) else { return };
                self.rows.push(row);
                self.on_one_node |= object["nodes"] == 1;
            }
            Err(_) if ["\"algbw", "\"collective"].iter().any(|key| text.contains(key)) => {
                self.damaged.get_or_insert(number);
            }
            Err(_) => {}
        }
    }

    /// nccl-tests prints a row in three writes, between which other processes' lines can land.
    fn read_cells(&mut self, number: usize, cells: Vec<String>) {
        let is_cell = |cell: &String| cell == "N/A" || cell.parse::<f64>().is_ok();
        if cells.get(2).is_some_and(|name| element_size(name).is_some()) {
            self.abandon_partial();
            self.partial = Some((number, cells));
        } else if let Some((_, start)) = self.partial.as_mut().filter(|(_, start)| start.len() < 64)
            && cells.iter().all(is_cell)
        {
            start.extend(cells);
        } else {
            return;
        }
        if let Some(row) = self.partial.as_ref().and_then(|(line, cells)| self.row(*line, cells)) {
            self.rows.push(row);
            self.partial = None;
        }
    }

    fn abandon_partial(&mut self) {
        self.damaged = self.damaged.or(self.partial.take().map(|(line, _)| line));
    }

    fn row(&self, line: usize, cells: &[String]) -> Option<Row> {
        const USUAL_COLUMNS: [&str; 8] =
            ["time", "algbw", "busbw", "#wrong", "time", "algbw", "busbw", "#wrong"];
        let [size, count, element, rest @ ..] = cells else { return None };
        let (size, count) = (size.parse::<u64>().ok()?, count.parse::<u64>().ok()?);
        // Old releases print no `redop` and no `root` for an all-gather.
        let (is_rootless, measured) = match rest {
            [op, root, measured @ ..] if op.starts_with(char::is_alphabetic) => {
                (op == "none" && root == "-1", measured)
            }
            [root, measured @ ..] if root == "-1" => (false, measured),
            measured => (true, measured),
        };
        let columns: Vec<&str> = if self.columns.is_empty() {
            USUAL_COLUMNS.into()
        } else {
            self.columns.iter().take(64).map(|c| &**c).collect()
        };
        let measured = measured.get(..columns.len())?;
        let under = |names: &'static [&str]| {
            columns
                .iter()
                .zip(measured)
                .filter(|(name, _)| names.contains(name))
                .map(|(_, cell)| cell)
        };
        let busbw: Vec<_> =
            under(&["busbw"]).map(|cell| cell.parse().ok()).collect::<Option<_>>()?;
        let verified: Vec<_> = under(&["#wrong", "error"])
            .map(|cell| (cell != "N/A").then(|| cell.parse() != Ok(0.0)))
            .collect();

        // An all-to-all has the same row, but is never verified in place.
        let looks_like_it = is_rootless && !matches!(verified[..], [Some(_), None]);
        let is_all_gather =
            self.collective.as_ref().map_or(looks_like_it, |name| name == "all_gather");
        let share = count.checked_mul(element_size(element)?)?;
        Some(Row {
            line,
            size,
            all_gather_ranks: size
                .checked_div(share)
                .filter(|_| is_all_gather && size % share == 0),
            busbw: [busbw.first().copied(), busbw.get(1).copied()],
            wrong: verified.into_iter().flatten().max(),
        })
    }
}

fn json_row(line: usize, object: &Value) -> Option<Row> {
    let halves = [object, &object["in_place"]];
    Some(Row {
        line,
        size: object["size"].as_u64()?,
        all_gather_ranks: object["ranks"].as_u64().filter(|_| object["collective"] == "all_gather"),
        busbw: [Some(object["busbw"].as_f64()?), halves[1]["busbw"].as_f64()],
        wrong: halves
            .iter()
            .filter_map(|half| half["wrong"].as_f64())
            .map(|count| count != 0.0)
            .max(),
    })
}
