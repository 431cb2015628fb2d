//! Shares for ranks that differ in speed and in memory.

use crate::{Result, Shares};

/// Speeds that are closer than this differ by noise.
const NOISE: f64 = 1.15;

/// The part of its memory that a rank fills with weights. The rest is for the KV cache.
const WEIGHT_FRACTION: f64 = 0.85;

/// What one rank has to give.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Capacity {
    /// In any unit that all ranks use.
    pub speed: f64,
    /// Its free memory.
    pub bytes: f64,
}

impl Shares {
    /// Shares of a model of `model_bytes` in proportion to the ranks' speeds, but none above a
    /// rank's memory while another has room. Fails as [`new`](Self::new) does.
    pub fn by_capacity(ranks: &[Capacity], model_bytes: f64) -> Result<Self> {
        let limits = ranks.iter().map(|rank| rank.bytes * WEIGHT_FRACTION / model_bytes);
        Self::new(divide(ranks.iter().map(|rank| rank.speed).collect(), &Vec::from_iter(limits)))
    }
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
