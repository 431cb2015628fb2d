//! Shares that follow each rank's measured speed and free memory.
//!
//! They may differ from run to run. That is safe, since no result depends on them.

use std::time::{Duration, Instant};

use headspan_comm::Comm;
use headspan_launch::{Rank, all_gather_values, node_memory, processor_name};
use headspan_ops::{CpuOps, Matrix, Ops, WeightFormat};
use headspan_parallel::{Capacity, Shares};
use headspan_tensor::DType;

use crate::Result;

/// The product that is timed: larger than a core's caches, and with so few tokens that both reading
/// and multiplying count.
const PROBE: Matrix = Matrix { rows: 16 << 10, columns: 2 << 10, dtype: DType::Bf16 };
const PROBE_TOKENS: usize = 8;

/// Several of the periods over which Linux holds a container to its CPU quota.
const PROBE_TIME: Duration = Duration::from_millis(400);

/// Whether the ranks are on unlike nodes, or some cannot hold an equal part of `model_bytes`.
/// All ranks call this together.
pub(crate) fn nodes_differ(rank: &Rank, model_bytes: f64) -> Result<bool> {
    let Rank { comm, cpu, .. } = rank;
    let kinds = all_gather_values(comm, &(processor_name(), cpu.threads()))?;
    let any_short = !shares_at(1.0, rank, model_bytes)?.are_equal();
    Ok(comm.local_size() < comm.size() && (any_short || kinds.iter().any(|kind| *kind != kinds[0])))
}

/// All ranks call this together, and get the same shares.
pub(crate) fn measure(rank: &Rank, model_bytes: f64) -> Result<Shares> {
    shares_at(speed(rank)?, rank, model_bytes)
}

/// The shares, if this rank has this speed.
fn shares_at(speed: f64, Rank { comm, .. }: &Rank, model_bytes: f64) -> Result<Shares> {
    let free = node_memory(comm).unwrap_or(u64::MAX) as f64 / comm.local_size() as f64;
    let all = all_gather_values(comm, &(speed, free))?;
    let all = Vec::from_iter(all.into_iter().map(|(speed, bytes)| Capacity { speed, bytes }));
    Ok(Shares::by_capacity(&all, model_bytes)?)
}

/// Products a second, while the other ranks are as busy.
fn speed(Rank { comm, cpu, isa, .. }: &Rank) -> Result<f64> {
    let ops =
        CpuOps::new(cpu.clone()).with_isa(*isa).map_err(headspan_launch::LaunchError::from)?;
    let mut ops = ops.with_weights(WeightFormat::Q8);
    let weight = ops.weight(PROBE, |_, rows| {
        // Any ordinary number will do: this makes each about 0.01.
        rows.fill(0x3c);
        Ok::<_, headspan_qwen3::Error>(())
    })?;
    let input = vec![1.0; PROBE_TOKENS * PROBE.columns];
    let mut out = vec![0.0; PROBE_TOKENS * PROBE.rows];
    comm.barrier()?;
    let (start, mut products) = (Instant::now(), 0.0);
    while products == 0.0 || start.elapsed() < PROBE_TIME {
        ops.linear(&weight, 0..PROBE.rows, &input, &mut out)
            .map_err(headspan_qwen3::Error::from)?;
        products += 1.0;
    }
    // Whole numbers read better in the log.
    Ok((products / start.elapsed().as_secs_f64()).ceil())
}
