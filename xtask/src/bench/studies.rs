//! What each study measures.

mod attention;
mod collectives;
mod kernels;
mod strategies;

use std::collections::BTreeSet;
use std::iter;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value;

use super::args::Args;
use super::binary::PROBE_LIMIT;
use super::child;
use super::grouping::groups;
use super::launch::{Launch, Testbed, Transport};
use super::row::{Row, Study};
use crate::tools::root;

const PYTORCH_SCRIPT: &str = "xtask/src/bench/pytorch.py";

/// Fills in the row with this index from the objects that a command printed.
type Reader = fn(&mut Row, usize, &[Value]) -> Result<()>;

/// One command, and the rows that it yields.
pub(super) struct Point {
    pub(super) rows: Vec<Row>,
    pub(super) launch: Launch,
    /// Roughly the seconds of a run, for the estimate of the time left.
    pub(super) guess: f64,
    /// The options that state the work to `headspan plan`, where it is to be predicted.
    pub(super) work: Vec<String>,
    is_pytorch: bool,
    arguments: Vec<String>,
    reader: Reader,
}

impl Point {
    /// Has `auto` choose by this description, and not by one that the user saved some other day.
    pub(super) fn use_machine(&mut self, file: &Path) {
        if !self.arguments.iter().any(|word| word.starts_with("--machine")) {
            self.arguments.push(format!("--machine={}", file.display()));
        }
    }

    pub(super) fn measure(&self, testbed: &Testbed, limit: Duration) -> Result<Vec<Row>> {
        let mut command = if self.is_pytorch {
            let mut python = testbed.start(self.launch, testbed.tools.program("peers", "python"));
            python.arg(root().join(PYTORCH_SCRIPT));
            python
        } else {
            testbed.headspan(self.launch)
        };
        let objects = child::objects(command.args(&self.arguments), limit)?;
        let mut rows = self.rows.clone();
        for (index, row) in rows.iter_mut().enumerate() {
            (self.reader)(row, index, &objects)?;
        }
        Ok(rows)
    }
}

pub(super) fn points(testbed: &Testbed, args: &Args) -> Vec<Point> {
    let mut help = testbed.headspan(Launch { transport: Transport::Shm, ranks: 1 });
    let help = child::output(help.args(["bench", "model", "--help"]), PROBE_LIMIT);
    let can_profile = help.is_ok_and(|help| help.contains("--profile"));
    let design = Design { testbed, args, can_profile };
    let studies = args.study.as_ref().map_or(Study::value_variants(), std::slice::from_ref);
    let points = studies.iter().flat_map(|study| match study {
        Study::Kernels => kernels::points(&design),
        Study::Attention => attention::points(&design),
        Study::Collectives => collectives::points(&design),
        Study::Strategies => strategies::points(&design),
    });
    // Curves share the point that they start from, and a list may name a value twice.
    let same = groups(points, |point| point.rows.clone());
    same.into_iter().filter_map(|(_, points)| points.into_iter().next()).collect()
}

/// What the studies choose their points from.
struct Design<'a> {
    testbed: &'a Testbed<'a>,
    args: &'a Args,
    can_profile: bool,
}

impl Design<'_> {
    /// A run of `headspan bench` with these `arguments`, and those that place it.
    fn point(
        &self,
        launch: Launch,
        rows: Vec<Row>,
        mut arguments: Vec<String>,
        guess: f64,
        reader: Reader,
    ) -> Point {
        let Row { study, threads, ref device, .. } = rows[0];
        arguments.insert(0, "bench".into());
        arguments.extend(self.testbed.options(launch));
        arguments.extend(words(&format!("--threads={threads} --device={device} --json")));
        if self.can_profile && matches!(study, Study::Attention | Study::Strategies) {
            arguments.push("--profile".into());
        }
        arguments.extend(self.args.extra.iter().cloned());
        let launcher = match self.testbed.is_launched(launch.transport) {
            true => format!("[{} ranks] ", launch.ranks),
            false => String::new(),
        };
        let rows = with_command(rows, &format!("{launcher}headspan"), &arguments);
        Point { rows, launch, guess, work: Vec::new(), is_pytorch: false, arguments, reader }
    }

    fn sizes(&self, quick: &[usize], full: &[usize]) -> BTreeSet<usize> {
        given_or(&self.args.sizes, self.args.quick_or(quick, full).iter().copied())
    }

    /// The rank counts above one: those given, or the doublings up to `most`.
    fn rank_counts(&self, most: usize) -> BTreeSet<usize> {
        given_or(&self.args.ranks, self.doublings(most)).split_off(&2)
    }

    /// 1, 2, 4 and so on, and `most` itself. A quick sweep has room for three of them, and for 1.
    fn doublings(&self, most: usize) -> impl Iterator<Item = usize> + use<> {
        let powers = iter::successors(Some(1), |count| Some(count * 2));
        let powers: Vec<usize> = powers.take_while(|&count| count < most).collect();
        let step = self.args.quick_or(powers.len().div_ceil(3).max(1), 1);
        powers.into_iter().step_by(step).chain([most])
    }
}

fn given_or(given: &[usize], default: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
    if given.is_empty() { default.into_iter().collect() } else { given.iter().copied().collect() }
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn with_command(rows: Vec<Row>, program: &str, arguments: &[String]) -> Vec<Row> {
    let quoted = |word: &String| match word.contains(char::is_whitespace) {
        true => format!("{word:?}"),
        false => word.clone(),
    };
    let command =
        format!("{program} {}", arguments.iter().map(quoted).collect::<Vec<_>>().join(" "));
    rows.into_iter().map(|row| Row { command: command.clone(), ..row }).collect()
}

fn positive(object: &Value, field: &str) -> Result<f64> {
    let number = object[field].as_f64().filter(|&number| number > 0.0);
    number.with_context(|| format!("its result has no positive `{field}`"))
}

/// Reads what `bench attention` prints.
fn read_attention(row: &mut Row, index: usize, objects: &[Value]) -> Result<()> {
    let object = objects.get(index).context("it printed too few results")?;
    row.seconds = Some(positive(object, "seconds")?);
    row.rate = Some(positive(object, "gflops")?);
    row.error = object["max_error"].as_f64();
    read_profile(row, &object["profile"]);
    Ok(())
}

fn read_profile(row: &mut Row, profile: &Value) {
    row.compute_seconds = profile["compute_seconds"].as_f64();
    row.communication_seconds = profile["communication_seconds"].as_f64();
    row.waiting_seconds = profile["waiting_seconds"].as_f64();
    row.bytes_sent = profile["bytes_sent"].as_f64();
}
