//! What the processes and the nodes of a launch hold.

use std::collections::HashSet;

use super::{Machine, Placement};
use crate::Partition;

/// What a process holds before it has any data: its code, stacks and scratch.
const PROCESS_BYTES: f64 = 16e6;

/// The bytes that one rank holds.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    /// Once for the threads of a process that have its stage and its head group.
    pub(super) shared: f64,
    pub(super) own: f64,
    /// Only if it is rank 0.
    pub(super) root: f64,
}

pub(super) struct Memory {
    /// Of the largest process.
    pub(super) process_bytes: f64,
    /// Of the fullest node.
    pub(super) node_bytes: f64,
    pub(super) fits: bool,
}

impl Memory {
    pub(super) fn of(
        footprint: impl Fn(usize) -> Footprint,
        partition: &Partition,
        machine: &Machine,
        Placement { ranks, node_ranks, processes, .. }: Placement,
    ) -> Self {
        let mut memory = Self { process_bytes: 0.0, node_bytes: 0.0, fits: true };
        for (node, first) in (0..ranks).step_by(node_ranks).enumerate() {
            let (mut node_bytes, mut process_bytes, mut loaded) = (0.0, 0.0, HashSet::new());
            for rank in first..ranks.min(first + node_ranks) {
                let Footprint { shared, own, root } = footprint(rank);
                let mut bytes = own + if rank == 0 { root } else { 0.0 };
                if processes || rank == first {
                    (bytes, process_bytes) = (bytes + PROCESS_BYTES, 0.0);
                }
                if loaded.insert([partition.stage(rank), partition.head_group(rank)]) || processes {
                    bytes += shared;
                }
                (node_bytes, process_bytes) = (node_bytes + bytes, process_bytes + bytes);
                memory.process_bytes = memory.process_bytes.max(process_bytes);
            }
            memory.node_bytes = memory.node_bytes.max(node_bytes);
            memory.fits &= machine.node(node).memory_gb.is_none_or(|gb| node_bytes <= gb * 1e9);
        }
        memory
    }
}
