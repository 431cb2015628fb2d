//! One measurement, and the CSV file of them all.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use csv::StringRecord;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

/// Far above any sweep: a row takes about 400 bytes.
const LARGEST_FILE: u64 = 16 << 20;

/// A spreadsheet takes a cell that starts with one of these for a formula, unless `'` comes first.
const FORMULA_STARTS: [char; 7] = ['=', '+', '-', '@', '\t', '\r', '\''];

/// The algorithm that the report describes where it has room for one.
pub(super) const FLASH: &str = "online_softmax";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(super) enum Study {
    /// The ladder from serial to flash, against the machine's ceilings and PyTorch
    #[default]
    Kernels,
    /// Strong and weak scaling of one head in f64, over ranks and threads
    Attention,
    /// Time and bus bandwidth by size and transport
    Collectives,
    /// A model's prefill and decode by strategy, algorithm, ranks and length
    Strategies,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    #[default]
    NotRun,
    Ok,
    Failed,
}

/// What a row has more of than the row that its speed-up is taken against.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Varies {
    Ranks,
    Threads,
}

/// `docs/benchmarking.md` describes the columns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) study: Study,
    pub(super) case: String,
    pub(super) status: Status,
    pub(super) revision: String,
    pub(super) host: String,
    pub(super) processor: String,
    pub(super) device: String,
    pub(super) isa: String,
    pub(super) program: String,
    pub(super) transport: String,
    pub(super) emulated_link: String,
    pub(super) hosts: usize,
    pub(super) ranks: usize,
    pub(super) threads: usize,
    #[serde(deserialize_with = "in_any_case")]
    pub(super) oversubscribed: bool,
    pub(super) varies: Option<Varies>,
    pub(super) model: String,
    pub(super) strategy: String,
    pub(super) chosen: String,
    pub(super) algorithm: String,
    pub(super) dtype: String,
    pub(super) size: usize,
    pub(super) batch: usize,
    pub(super) runs: usize,
    pub(super) seconds: Option<f64>,
    pub(super) spread: Option<f64>,
    pub(super) rate: Option<f64>,
    pub(super) unit: String,
    pub(super) ceiling: Option<f64>,
    pub(super) error: Option<f64>,
    pub(super) peak_memory_bytes: Option<f64>,
    pub(super) compute_seconds: Option<f64>,
    pub(super) communication_seconds: Option<f64>,
    pub(super) waiting_seconds: Option<f64>,
    pub(super) bytes_sent: Option<f64>,
    pub(super) predicted_seconds: Option<f64>,
    pub(super) message: String,
    pub(super) command: String,
}

impl Row {
    /// Whether the row was measured with a core for each of its threads.
    pub(super) fn fits(&self) -> bool {
        self.status == Status::Ok && !self.oversubscribed
    }

    pub(super) fn cores(&self) -> f64 {
        self.ranks as f64 * self.threads as f64
    }

    /// The transport, for a reader.
    pub(super) fn link(&self) -> String {
        match &*self.emulated_link {
            "" => self.transport.clone(),
            rate => format!("{}, emulated {rate}", self.transport),
        }
    }

    /// The strategy, and what `auto` made of it.
    pub(super) fn strategy_shown(&self) -> String {
        match (&*self.strategy, &*self.chosen) {
            ("auto", chosen) if !chosen.is_empty() => format!("auto ({chosen})"),
            (strategy, _) => strategy.to_owned(),
        }
    }

    /// The shares of time in computation, communication and waiting.
    pub(super) fn shares(&self) -> Option<[f64; 3]> {
        let parts = [self.compute_seconds?, self.communication_seconds?, self.waiting_seconds?];
        let total: f64 = parts.iter().sum();
        (total > 0.0).then(|| parts.map(|part| part / total))
    }

    /// The cells whose text comes from outside.
    fn foreign_text(&mut self) -> [&mut String; 7] {
        let Self { revision, host, processor, model, chosen, message, command, .. } = self;
        [revision, host, processor, model, chosen, message, command]
    }
}

fn in_any_case<'de, D: Deserializer<'de>>(cell: D) -> Result<bool, D::Error> {
    String::deserialize(cell)?.to_lowercase().parse().map_err(D::Error::custom)
}

pub(super) fn write(path: &Path, rows: &[Row]) -> Result<()> {
    super::file::write_whole(path, &to_csv(rows)?)
}

fn to_csv(rows: &[Row]) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for mut row in rows.iter().cloned() {
        for text in row.foreign_text().into_iter().filter(|text| text.starts_with(FORMULA_STARTS)) {
            text.insert(0, '\'');
        }
        writer.serialize(row)?;
    }
    Ok(writer.into_inner()?)
}

pub(super) fn read(path: &Path) -> Result<Vec<Row>> {
    let file = fs::metadata(path)?;
    ensure!(file.is_file(), "it is not a file");
    ensure!(file.len() <= LARGEST_FILE, "it is larger than {} MiB", LARGEST_FILE >> 20);
    from_csv(&fs::read(path)?)
}

fn from_csv(bytes: &[u8]) -> Result<Vec<Row>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // A spreadsheet may have saved the file, with its own delimiter and empty rows.
    let delimiter = text.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut format = csv::ReaderBuilder::new();
    format.delimiter(delimiter).flexible(true).trim(csv::Trim::All);
    let mut reader = format.from_reader(text.as_bytes());
    let names: StringRecord = reader.headers()?.iter().map(str::to_lowercase).collect();
    let mut rows: Vec<Row> = Vec::new();
    for record in reader.records() {
        let record = record?;
        if record.iter().all(str::is_empty) {
            continue;
        }
        let line = record.position().map_or(0, csv::Position::line);
        let (found, wanted) = (record.len(), names.len());
        ensure!(found == wanted, "line {line} has {found} cells, but the header has {wanted}");
        rows.push(record.deserialize(Some(&names))?);
    }
    ensure!(!rows.is_empty(), "it has no rows");
    for text in rows.iter_mut().flat_map(Row::foreign_text).filter(|text| text.starts_with('\'')) {
        text.remove(0);
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn awkward() -> Vec<Row> {
        let row = |host: &str| Row { host: host.into(), seconds: Some(0.1), ..Row::default() };
        vec![row("=1+1"), row("'a', \"b\"\nc"), row("nœud")]
    }

    #[test]
    fn text_stays_text_and_comes_back() {
        let bytes = to_csv(&awkward()).unwrap();
        assert!(String::from_utf8_lossy(&bytes).contains(",'=1+1,"));
        assert_eq!(from_csv(&bytes).unwrap(), awkward());
    }

    #[test]
    fn a_file_saved_as_utf16_reads_the_same() {
        let text =
            format!("\u{feff}{}\r\n", String::from_utf8(to_csv(&awkward()).unwrap()).unwrap());
        let bytes: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(from_csv(&bytes).unwrap(), awkward());
    }

    #[test]
    fn a_spreadsheet_may_have_saved_it() {
        let rows = [Row { oversubscribed: true, ..Row::default() }];
        let text = String::from_utf8(to_csv(&rows).unwrap()).unwrap();
        let text = text.replace(',', ";").replace("true", "TRUE") + ";;\n \n";
        assert_eq!(from_csv(text.as_bytes()).unwrap(), rows);
    }

    proptest! {
        #[test]
        fn a_damaged_file_never_panics(place: prop::sample::Index, junk: Vec<u8>) {
            let mut bytes = to_csv(&awkward()).unwrap();
            let place = place.index(bytes.len());
            bytes.splice(place..=place, junk);
            let _ = from_csv(&bytes);
        }
    }
}
