//! The check that all ranks have been given the same problem.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytemuck::cast_slice;
use headspan_attention::{DenseMask, DenseValues, Heads, Problem};
use headspan_comm::{Comm, Counts};
use headspan_tensor::{DType, Device};

use crate::{Error, Result, Split};

/// Some settings that all ranks must share, each as its name and a hash of its value.
pub(super) type Settings = Vec<(&'static str, u64)>;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn hash_dense(dense: &DenseMask) -> u64 {
    let bytes: &[u8] = match dense.values() {
        DenseValues::Boolean(visible) => cast_slice(visible),
        DenseValues::F32(biases) => cast_slice(biases),
        DenseValues::F64(biases) => cast_slice(biases),
    };
    hash((dense.shape(), bytes))
}

/// All that decides what a [`SplitAttention`](super::SplitAttention) computes, and who computes it.
pub(super) fn settings(problem: &Problem, split: &Split, types: [DType; 2]) -> Settings {
    let Heads { query, kv, key_dim, value_dim } = problem.heads;
    let sequences = problem.sequences.iter().map(|each| {
        [each.id, each.total_queries, each.total_keys, each.queries.len(), each.keys.len()]
    });
    let mask = &problem.mask;
    let blocks =
        mask.blocks.as_ref().map(|blocks| (blocks.block(), blocks.shape(), blocks.flags()));
    vec![
        ("the types of the operands", hash(types)),
        ("the heads", hash([query, kv, problem.first_head])),
        ("the widths of the heads", hash([key_dim, value_dim])),
        ("the lengths of the sequences", hash(Vec::from_iter(sequences))),
        ("the scale", problem.scale.to_bits()),
        ("the soft cap", hash(problem.softcap.map(f64::to_bits))),
        ("whether the mask is causal", hash(mask.causal || mask.window.is_some())),
        ("the mask's window", hash((mask.window, mask.lookahead))),
        ("the mask's alignment", hash(mask.top_left)),
        ("the mask's sinks", hash(mask.sinks)),
        ("the key lengths", hash(&mask.key_lengths)),
        ("the ALiBi slopes", hash(mask.alibi.as_deref().map(cast_slice::<f64, u64>))),
        ("the block layout", hash(blocks)),
        ("the dense mask", hash(mask.dense.as_ref().map(hash_dense))),
        ("the strategy", hash(split.strategy.name())),
        ("the grid", hash(split.grid.map(|grid| [grid.heads, grid.spans]))),
        ("the shares", hash(format!("{:?}", split.shares))),
    ]
}

/// The words of each rank in turn. All give equally many.
pub(super) fn gather<D: Device>(device: &D, comm: &impl Comm<D>, own: &[u64]) -> Result<Vec<u64>> {
    let (own, mut all) = (device.buffer(own)?, device.zeros::<u64>(own.len() * comm.size())?);
    comm.all_gather::<u64>(Some(&own), &mut all, Counts::Equal)?;
    comm.wait()?;
    Ok(device.to_vec::<u64>(&all)?)
}

/// Fails on every rank, with the same error, unless all have rank 0's `settings`.
pub(super) fn check<D: Device>(device: &D, comm: &impl Comm<D>, settings: &Settings) -> Result<()> {
    let all = gather(device, comm, &Vec::from_iter(settings.iter().map(|&(_, hash)| hash)))?;
    let count = settings.len();
    match (count..all.len()).find(|&index| all[index] != all[index % count]) {
        Some(index) => {
            Err(Error::Disagree { rank: index / count, what: settings[index % count].0 })
        }
        None => Ok(()),
    }
}
