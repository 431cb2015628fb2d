//! Running a task's steps, so that one failure does not hide the next.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

/// Runs the steps in `only`, or all if that is empty, and prints how each went.
pub(crate) fn run<S: ValueEnum + Copy + PartialEq>(
    only: &[S],
    mut run: impl FnMut(S) -> Result<()>,
) -> Result<()> {
    let chosen = S::value_variants().iter().filter(|step| only.is_empty() || only.contains(step));
    let outcomes: Vec<_> = chosen
        .filter_map(|&step| {
            let (value, start) = (step.to_possible_value()?, Instant::now());
            Some((value, run(step), start.elapsed().as_secs()))
        })
        .collect();

    println!("\nSummary");
    for (step, outcome, seconds) in &outcomes {
        let step = step.get_name();
        match outcome {
            Ok(()) => println!("  {step:<10}{seconds:>5} s  ok"),
            Err(error) => println!("  {step:<10}{seconds:>5} s  FAILED: {error:#}"),
        }
    }
    ensure!(outcomes.iter().all(|(_, outcome, _)| outcome.is_ok()), "a step failed");
    Ok(())
}
