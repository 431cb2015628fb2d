//! `--profile` and `--trace`.

use std::cell::Cell;
use std::fmt::Write as _;
use std::io::Write as _;
use std::path::PathBuf;

use anyhow::Result;
use headspan_engine::launch::LaunchOptions;
use headspan_engine::profile::{Profile, Profiler, RankProfile, Times};
use indicatif::DecimalBytes;
use serde_json::{Value, json};

use crate::output;
use crate::output_file::OutputFile;

#[derive(clap::Args)]
#[command(next_help_heading = "Profiling")]
pub(crate) struct ProfileArgs {
    /// Print the time of each phase and rank, and the bytes sent, on standard error
    #[arg(long)]
    profile: bool,
    /// Write one trace of all ranks, for ui.perfetto.dev or chrome://tracing
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[arg(skip)]
    profiler: Profiler,
    #[arg(skip)]
    trace_file: Cell<Option<OutputFile>>,
}

impl ProfileArgs {
    /// What to launch the ranks with. A trace that cannot be written fails now, before the work.
    pub(crate) fn profiler(&self, launch: &LaunchOptions) -> Result<Option<Profiler>> {
        let path = self.trace.as_deref().filter(|_| launch.holds_root());
        self.trace_file.set(path.map(OutputFile::create).transpose()?);
        let traces = self.trace.is_some();
        Ok((self.profile || traces).then(|| self.profiler.clone().with_trace(traces)))
    }

    /// Once the ranks have ended, writes the trace and prints the table, for one of `runs`. Returns
    /// the `profile` field of a JSON result.
    pub(crate) fn report(&self, runs: usize) -> Result<Option<Value>> {
        let Some(profile) = self.profiler.take() else { return Ok(None) };
        if let Some((mut file, trace)) = self.trace_file.take().zip(profile.trace.as_ref()) {
            file.write_all(trace)?;
            file.commit()?;
        }
        if !self.profile {
            return Ok(None);
        }
        let runs = runs.max(1);
        output::note(table(&profile, runs));
        let all: Times = profile.ranks.iter().map(RankProfile::total).sum();
        let mean = |seconds| seconds / (profile.ranks.len() * runs) as f64;
        Ok(Some(json!({
            "compute_seconds": mean(all.compute),
            "communication_seconds": mean(all.communication),
            "waiting_seconds": mean(all.waiting),
            "bytes_sent": all.bytes_sent / runs as u64,
        })))
    }
}

fn table(profile: &Profile, runs: usize) -> String {
    let mut table = format!(
        "milliseconds{}\nrank  {:<18}{:>12}{:>15}{:>12}{:>8}{:>12}",
        if runs > 1 { format!(", as the mean of {runs} runs") } else { String::new() },
        "phase",
        "compute",
        "communication",
        "waiting",
        "share",
        "sent"
    );
    for (index, rank) in profile.ranks.iter().enumerate() {
        let total = rank.total();
        let phases = rank.phases.iter().map(|(name, times)| (name.as_str(), *times));
        for (name, times) in phases.chain([("total", total)]) {
            let [compute, communication, waiting] =
                [times.compute, times.communication, times.waiting]
                    .map(|seconds| 1e3 * seconds / runs as f64);
            let share = 100.0 * times.seconds() / total.seconds().max(f64::MIN_POSITIVE);
            let sent = DecimalBytes(times.bytes_sent / runs as u64).to_string();
            // Writing to a string cannot fail.
            let _ = write!(
                table,
                "\n{index:>4}  {name:<18}{compute:>12.3}{communication:>15.3}{waiting:>12.3}\
                 {share:>7.1}%{sent:>12}"
            );
        }
    }
    table
}
