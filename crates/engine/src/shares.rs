//! Shares that follow each rank's measured speed and free memory.
//!
//! They may differ from run to run. That is safe, since no result depends on them.

use std::time::{Duration, Instant};

use headspan_comm::Comm;
use headspan_launch::{Rank, all_gather_values, node_memory, processor_name};
use headspan_ops::{CpuOps, Matrix, Ops, WeightFormat};
use headspan_parallel::Shares;
use headspan_tensor::DType;

use crate::Result;

/// The product that is timed: larger than a core's caches, and with so few tokens that both reading
/// and multiplying count.
const PROBE: Matrix = Matrix { rows: 16 << 10, columns: 2 << 10, dtype: DType::Bf16 };
const PROBE_TOKENS: usize = 8;

/// Several of the periods over which Linux holds a container to its CPU quota.
const PROBE_TIME: Duration = Duration::from_millis(400);

/// Speeds that are closer than this differ by noise.
const NOISE: f64 = 1.15;

/// The part of its free memory that a rank fills with weights. The rest is for the KV cache.
const WEIGHT_FRACTION: f64 = 0.85;

/// Whether the ranks are on unlike nodes, or some cannot hold an equal part of `model_bytes`.
/// All ranks call this together.
pub(crate) fn nodes_differ(rank: &Rank, model_bytes: f64) -> Result<bool> {
    let Rank { comm, cpu, .. } = rank;
    let kinds = all_gather_values(comm, &(processor_name(), cpu.threads()))?;
    let is_short = |limit: &f64| limit * (comm.size() as f64) < 1.0;
    let any_short = memory_limits(rank, model_bytes)?.iter().any(is_short);
    Ok(comm.local_size() < comm.size() && (any_short || kinds.iter().any(|kind| *kind != kinds[0])))
}

/// All ranks call this together, and get the same shares.
pub(crate) fn measure(rank: &Rank, model_bytes: f64) -> Result<Shares> {
    let limits = memory_limits(rank, model_bytes)?;
    let speeds = all_gather_values(&rank.comm, &speed(rank)?)?;
    Ok(Shares::new(divide(speeds, &limits))?)
}

/// The largest part of the model that each rank can hold.
fn memory_limits(Rank { comm, .. }: &Rank, model_bytes: f64) -> Result<Vec<f64>> {
    let free = node_memory(comm).unwrap_or(u64::MAX) / comm.local_size() as u64;
    let limit = |free: u64| free as f64 * WEIGHT_FRACTION / model_bytes;
    Ok(all_gather_values(comm, &free)?.into_iter().map(limit).collect())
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
    Ok(products / start.elapsed().as_secs_f64())
}

/// Parts of a whole in proportion to `speeds`, but none above its limit while another has room.
fn divide(mut speeds: Vec<f64>, limits: &[f64]) -> Vec<f64> {
    let fastest = speeds.iter().copied().fold(0.0, f64::max);
    if speeds.iter().all(|speed| speed * NOISE >= fastest) {
        speeds.fill(1.0);
    }
    // The ranks that are shortest of memory for their speed are served first.
    let mut order: Vec<_> = (0..speeds.len()).collect();
    order.sort_by(|&a, &b| (limits[a] / speeds[a]).total_cmp(&(limits[b] / speeds[b])));
    let (mut work_left, mut speed_left) = (1.0, speeds.iter().sum::<f64>());
    let (mut shares, mut is_limited) = (speeds.clone(), false);
    for rank in order {
        let fair = work_left * speeds[rank] / speed_left;
        is_limited |= limits[rank] < fair;
        shares[rank] = fair.min(limits[rank]);
        work_left -= shares[rank];
        speed_left -= speeds[rank];
    }
    // With no memory anywhere, it is for loading to say so.
    if is_limited && work_left < 1.0 { shares } else { speeds }
}

#[cfg(test)]
mod tests {
    use super::divide;

    #[test]
    fn shares_follow_speed_as_far_as_memory_allows() {
        assert_eq!(divide(vec![100.0, 93.0, 97.0], &[9.0; 3]), [1.0; 3]);
        assert_eq!(divide(vec![100.0, 50.0], &[9.0; 2]), [100.0, 50.0]);
        assert_eq!(divide(vec![4.0, 2.0, 1.0], &[0.25, 1.0, 1.0]), [0.25, 0.5, 0.25]);
        assert_eq!(divide(vec![1.0, 1.0], &[0.125, 0.25]), [0.125, 0.25]);
    }
}
