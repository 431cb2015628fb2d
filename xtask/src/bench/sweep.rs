//! Running the points: round after round, so that a slow minute does not fall on one point alone.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::args::Args;
use super::child;
use super::launch::Testbed;
use super::row::{self, Row, Status};
use super::studies::Point;

pub(super) struct Sweep<'a> {
    testbed: &'a Testbed<'a>,
    args: &'a Args,
    entries: Vec<Entry>,
    start: Instant,
}

/// A point, and what has become of it.
struct Entry {
    point: Point,
    /// The point's rows, as each run found them.
    runs: Vec<Vec<Row>>,
    last_took: Option<f64>,
    failure: Option<String>,
}

impl<'a> Sweep<'a> {
    pub(super) fn new(
        testbed: &'a Testbed<'a>,
        args: &'a Args,
        points: Vec<Point>,
        start: Instant,
    ) -> Self {
        let entry = |point| Entry { point, runs: Vec::new(), last_took: None, failure: None };
        Self { testbed, args, entries: points.into_iter().map(entry).collect(), start }
    }

    /// Keeps `file` up to date after every run, so that even a killed sweep leaves its rows.
    pub(super) fn run(mut self, file: &Path) -> Result<Vec<Row>> {
        row::write(file, &self.rows())?;
        let total = self.entries.len() * self.args.repeats;
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {wide_msg}")?;
        let bar = ProgressBar::new(total as u64).with_style(style);
        for turn in 0..total {
            if child::interrupted() || self.time_allowed().is_zero() {
                break;
            }
            let index = turn % self.entries.len();
            let Entry { point, failure: None, .. } = &self.entries[index] else { continue };
            let command = point.rows[0].command.clone();
            let message = format!("about {} left: {command}", HumanDuration(self.time_left()));
            if bar.is_hidden() {
                eprintln!("{}/{total} {message}", turn + 1);
            }
            bar.set_position(turn as u64);
            bar.set_message(message);

            self.run_once(index);
            if let Some(failure) = &self.entries[index].failure {
                bar.suspend(|| eprintln!("failed: {command}\n  {failure}"));
            }
            row::write(file, &self.rows())?;
        }
        bar.finish_and_clear();
        Ok(self.rows())
    }

    fn run_once(&mut self, index: usize) {
        let (start, limit) = (Instant::now(), self.args.timeout().min(self.time_allowed()));
        let measured = self.entries[index].point.measure(self.testbed, limit);
        let cut_short = child::interrupted() || self.time_allowed().is_zero();
        let entry = &mut self.entries[index];
        entry.last_took = Some(start.elapsed().as_secs_f64());
        match measured {
            Ok(rows) => entry.runs.push(rows),
            Err(_) if cut_short => {}
            Err(error) => entry.failure = Some(format!("{error:#}")),
        }
    }

    fn time_allowed(&self) -> Duration {
        self.args.time_limit().saturating_sub(self.start.elapsed())
    }

    /// A point will take as long as it last did, or else its guess, off by as much as the others'.
    fn time_left(&self) -> Duration {
        let alive = || self.entries.iter().filter(|entry| entry.failure.is_none());
        let known = alive().filter_map(|entry| Some((entry.last_took?, entry.point.guess)));
        // Starting from ten seconds each keeps the first few points from swaying the ratio.
        let (took, guessed) = known.fold((10.0, 10.0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        let left = alive().map(|entry| {
            let each = entry.last_took.unwrap_or(entry.point.guess * took / guessed);
            each * (self.args.repeats - entry.runs.len()) as f64
        });
        Duration::try_from_secs_f64(left.sum()).unwrap_or(Duration::MAX).min(self.time_allowed())
    }

    fn rows(&self) -> Vec<Row> {
        self.entries.iter().flat_map(Entry::rows).collect()
    }
}

impl Entry {
    fn rows(&self) -> impl Iterator<Item = Row> {
        self.point.rows.iter().enumerate().map(|(index, blank)| match &self.failure {
            Some(message) => {
                Row { status: Status::Failed, message: message.clone(), ..blank.clone() }
            }
            None if self.runs.is_empty() => blank.clone(),
            None => summary(self.runs.iter().map(|rows| &rows[index]).collect()),
        })
    }
}

/// The median run, or the faster of the middle two, with the spread and the worst error of all.
fn summary(mut runs: Vec<&Row>) -> Row {
    let seconds = |row: &Row| row.seconds.unwrap_or(f64::NAN);
    runs.sort_by(|a, b| seconds(a).total_cmp(&seconds(b)));
    let last = runs.len() - 1;
    let median = runs[last / 2];
    Row {
        status: Status::Ok,
        runs: runs.len(),
        spread: (last > 0).then(|| (seconds(runs[last]) - seconds(runs[0])) / seconds(median)),
        error: runs.iter().filter_map(|row| row.error).reduce(f64::max),
        ..median.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_is_the_median_run_with_the_worst_error() {
        let run = |seconds, error| Row { seconds: Some(seconds), error, ..Row::default() };
        let runs = [run(5.0, Some(0.3)), run(2.0, Some(0.1)), run(4.0, Some(0.2))];
        let row = summary(runs.iter().collect());
        assert_eq!((row.seconds, row.spread, row.error), (Some(4.0), Some(0.75), Some(0.3)));
        assert_eq!(summary(vec![&runs[0]]).spread, None);
    }
}
