//! How fast each node does some work, on one thread and on all.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cpu_time::ThreadTime;
use headspan_comm::Comm;
use headspan_launch::{HostComm, all_gather_values};
use headspan_parallel::cost::Ceiling;
use headspan_tensor::Cpu;

use super::Result;
use super::rounds::{ROUND, ROUNDS, median};

/// For each node, the best rate of any round, in billions a second.
pub(super) struct Rates {
    pub(super) one_thread: Vec<f64>,
    pub(super) all_threads: Vec<f64>,
    /// The part of a CPU's time that each of this rank's threads got, when all of them worked.
    pub(super) cpu_share: f64,
}

/// What one thread did in a round.
#[derive(Clone, Default)]
struct Done {
    amount: f64,
    cpu_time: Duration,
}

impl Rates {
    /// `work` takes the round, and returns how much it did. All ranks call this together.
    pub(super) fn of(
        comm: &HostComm,
        cpu: &Cpu,
        work: impl Fn(usize) -> f64 + Sync,
    ) -> Result<Self> {
        let best_on = |threads: usize| -> Result<_> {
            let (mut best, mut cpu_shares) = (by_node(comm, 0.0)?, Vec::new());
            for round in 0..ROUNDS {
                comm.barrier()?;
                let (start, mut done) = (Instant::now(), vec![Done::default(); threads]);
                cpu.for_each_chunk(&mut done, 1, |_, done| {
                    let before = ThreadTime::now();
                    while done[0].amount == 0.0 || start.elapsed() < ROUND {
                        done[0].amount += work(round);
                    }
                    done[0].cpu_time = before.elapsed();
                });
                let seconds = start.elapsed().as_secs_f64().max(ROUND.as_secs_f64());
                let cpu_time: Duration = done.iter().map(|done| done.cpu_time).sum();
                cpu_shares.push(cpu_time.as_secs_f64() / seconds / threads.max(1) as f64);
                let amount: f64 = done.iter().map(|done| done.amount).sum();
                for (best, rate) in best.iter_mut().zip(by_node(comm, amount / seconds / 1e9)?) {
                    *best = best.max(rate);
                }
            }
            Ok((best, median(cpu_shares)))
        };
        let (one_thread, _) = best_on((comm.local_rank() == 0).into())?;
        let (all_threads, cpu_share) = best_on(cpu.threads())?;
        Ok(Self { one_thread, all_threads, cpu_share })
    }

    /// That of the slowest node.
    pub(super) fn ceiling(&self) -> Ceiling {
        Ceiling { one_thread: least(&self.one_thread), all_threads: Some(least(&self.all_threads)) }
    }
}

pub(super) fn least(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::INFINITY, f64::min)
}

/// For each node, the sum of its ranks' values.
pub(super) fn by_node(comm: &HostComm, value: f64) -> Result<Vec<f64>> {
    let mut sums = BTreeMap::new();
    for (rank, value) in all_gather_values(comm, &value)?.into_iter().enumerate() {
        *sums.entry(comm.node_of(rank)).or_default() += value;
    }
    Ok(sums.into_values().collect())
}
