//! Repeating a measurement.

use std::time::{Duration, Instant};

/// A figure is the best or the median of this many rounds, each at least this long.
pub(super) const ROUNDS: usize = 5;
pub(super) const ROUND: Duration = Duration::from_millis(40);

/// How often `call` runs in a second, after once to warm up.
pub(super) fn median_rate<E>(mut call: impl FnMut() -> Result<(), E>) -> Result<f64, E> {
    call()?;
    let round = |_| {
        let (start, mut calls) = (Instant::now(), 0.0);
        while calls == 0.0 || start.elapsed() < ROUND {
            call()?;
            calls += 1.0;
        }
        Ok(calls / start.elapsed().as_secs_f64())
    };
    (0..ROUNDS).map(round).collect::<Result<_, E>>().map(median)
}

pub(super) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
