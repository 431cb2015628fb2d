//! What one rank pays for arithmetic, for memory and for messages.

use std::iter::Sum;
use std::ops::{Add, Mul};

use headspan_attention::{Algorithm, Heads};

use super::{Link, Machine, Placement};
use crate::GridShape;

/// What a query costs besides its keys, counted in keys: laying it out, the masked part of its last
/// tile, and writing its result.
const QUERY_KEYS: f64 = 40.0;
/// The operations that a score's maximum, exponential and sum are worth.
const SOFTMAX_OPERATIONS: f64 = 32.0;
/// The widths of a key and a value together at which [`Efficiency`](super::Efficiency) is stated.
const STATED_WIDTH: f64 = 256.0;
/// The three-pass kernel computes at least a vector of rows for each KV head.
const STANDARD_ROWS: f64 = 16.0;
/// A copy reads its source, and both reads and writes its destination.
const COPY_PASSES: f64 = 3.0;

/// Predicted seconds, by what bounds them.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// In kernels that are bound by arithmetic.
    pub arithmetic: f64,
    /// In copies, and in kernels that are bound by memory.
    pub memory: f64,
    /// In transfers that no computation hides.
    pub communication: f64,
    /// The bytes that pass between rank 0 and the others, one way, hidden or not.
    pub traffic: f64,
}

impl Cost {
    /// The whole time.
    pub fn seconds(self) -> f64 {
        self.arithmetic + self.memory + self.communication
    }

    /// A kernel that computes while it reads: the longer of the two, with the corner rounded.
    fn roofline(arithmetic: f64, memory: f64) -> Self {
        let seconds = arithmetic.hypot(memory);
        if arithmetic >= memory {
            Self { arithmetic: seconds, ..Self::default() }
        } else {
            Self { memory: seconds, ..Self::default() }
        }
    }

    /// This work, with a `transfer` going on behind it.
    pub(super) fn hiding(self, transfer: Self) -> Self {
        let communication = (transfer.seconds() - self.seconds()).max(0.0);
        self + Self { communication, traffic: transfer.traffic, ..Self::default() }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            arithmetic: self.arithmetic + other.arithmetic,
            memory: self.memory + other.memory,
            communication: self.communication + other.communication,
            traffic: self.traffic + other.traffic,
        }
    }
}

impl Mul<f64> for Cost {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self {
            arithmetic: self.arithmetic * times,
            memory: self.memory * times,
            communication: self.communication * times,
            traffic: self.traffic * times,
        }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}

/// One call of an attention kernel.
#[derive(Clone, Copy)]
pub(super) struct Attend {
    pub(super) algorithm: Algorithm,
    /// Of the whole problem.
    pub(super) heads: Heads,
    /// The KV heads that are here, times the sequences.
    pub(super) groups: f64,
    /// The queries of each sequence.
    pub(super) queries: f64,
    /// The keys that each sees, on average.
    pub(super) seen: f64,
    /// The keys that any sees.
    pub(super) read: f64,
    /// The bytes of one element of a key.
    pub(super) key_bytes: f64,
    /// The bytes of one element of a sum.
    pub(super) sum_bytes: f64,
    /// Whether it multiplies in bf16 where that is faster.
    pub(super) bf16_products: bool,
}

/// A rank's part of a machine, while all the ranks of its node are busy.
pub(super) struct Hardware<'a> {
    pub(super) machine: &'a Machine,
    pub(super) placement: Placement,
    flops_per_thread: f64,
    bytes_per_thread: f64,
}

impl<'a> Hardware<'a> {
    /// `busy_ranks` of the node have work, and its ceilings are `speed` times the machine's.
    pub(super) fn new(
        machine: &'a Machine,
        placement: Placement,
        busy_ranks: usize,
        speed: f64,
    ) -> Self {
        let threads = busy_ranks.clamp(1, placement.node_ranks).saturating_mul(placement.threads);
        let [flops_per_thread, bytes_per_thread] = [machine.fma_gflops, machine.memory_gb_per_s]
            .map(|ceiling| speed * ceiling.per_thread(threads, machine.cores));
        Self { machine, placement, flops_per_thread, bytes_per_thread }
    }

    /// A kernel on all the rank's threads. Each amount is already divided by its efficiency.
    pub(super) fn kernel(&self, operations: f64, bytes: f64) -> Cost {
        let on_one_thread =
            Cost::roofline(operations / self.flops_per_thread, bytes / self.bytes_per_thread);
        on_one_thread * (self.placement.threads as f64).recip()
    }

    pub(super) fn copy(&self, bytes: f64) -> Cost {
        Cost::roofline(0.0, COPY_PASSES * bytes / self.bytes_per_thread)
    }

    pub(super) fn attend(&self, call: Attend) -> Cost {
        let efficiency = &self.machine.efficiency;
        let width = call.heads.key_dim as f64 + call.heads.value_dim as f64;
        let rows = call.queries * call.heads.group() as f64;
        let (rows, reached) = match call.algorithm {
            Algorithm::Standard => (rows.max(STANDARD_ROWS), efficiency.standard),
            Algorithm::Serial => {
                let operations = 2.0 * width * call.groups * rows * call.seen;
                return Cost::roofline(operations / efficiency.serial / self.flops_per_thread, 0.0);
            }
            _ => (rows, efficiency.online_softmax),
        };
        let per_score =
            (2.0 * width + SOFTMAX_OPERATIONS) / (1.0 + SOFTMAX_OPERATIONS / (2.0 * STATED_WIDTH));
        // A vector holds half as many f64.
        let lane_cost = call.sum_bytes / size_of::<f32>() as f64;
        let operations = call.groups * rows * (call.seen + QUERY_KEYS) * per_score * lane_cost;
        let bytes = call.groups * call.read * width * call.key_bytes;
        let gain = if call.bf16_products { efficiency.bf16_attention_gain } else { 1.0 };
        self.kernel(operations / (reached * gain), bytes / efficiency.read_cache)
    }

    /// All the ranks.
    pub(super) fn world(&self) -> Group {
        self.group(self.placement.ranks, self.crosses_nodes(), 1)
    }

    /// The head groups of one span, which are neighbours.
    pub(super) fn heads(&self, grid: GridShape) -> Group {
        let inside = self.placement.node_ranks.is_multiple_of(grid.heads);
        self.group(grid.heads, self.crosses_nodes() && !inside, 1)
    }

    /// The spans of one head group. Each head group of a node sends over the same link.
    pub(super) fn spans(&self, grid: GridShape) -> Group {
        self.group(grid.spans, self.crosses_nodes(), grid.heads.min(self.placement.node_ranks))
    }

    /// Rank 0 sends `bytes` to each of `peers`, or takes as many from each. Only those on other
    /// nodes queue for a link.
    pub(super) fn fan(&self, bytes: f64, peers: usize) -> Cost {
        let Placement { ranks, node_ranks, .. } = self.placement;
        let remote = (peers * (ranks - node_ranks)).div_ceil((ranks - 1).max(1));
        let cost = match (peers, remote) {
            (0, _) => Cost::default(),
            (_, 0) => transfer(self.machine.within_node, 1.0, bytes),
            _ => transfer(self.machine.between_nodes, 1.0, bytes * remote as f64),
        };
        Cost { traffic: bytes * peers as f64, ..cost }
    }

    fn crosses_nodes(&self) -> bool {
        self.placement.ranks > self.placement.node_ranks
    }

    fn group(&self, ranks: usize, crosses_nodes: bool, sharing: usize) -> Group {
        let Machine { within_node, between_nodes: far, .. } = *self.machine;
        let shared = Link { gb_per_s: far.gb_per_s / sharing as f64, ..far };
        Group { ranks: ranks as f64, link: if crosses_nodes { shared } else { within_node } }
    }
}

/// Ranks that communicate, and the slowest link between them.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub(super) ranks: f64,
    link: Link,
}

impl Group {
    /// `bytes` is the whole, of which each rank has an equal part.
    pub(super) fn all_gather(self, bytes: f64) -> Cost {
        transfer(self.link, self.rounds(), bytes * (self.ranks - 1.0) / self.ranks)
    }

    /// A long message is pipelined, so it passes each link at most twice.
    pub(super) fn broadcast(self, bytes: f64) -> Cost {
        transfer(self.link, self.rounds(), bytes * self.rounds().min(2.0))
    }

    /// One turn of `work` for each rank. In all but the last, `bytes` pass to a neighbour meanwhile.
    pub(super) fn ring(self, hardware: &Hardware, work: Cost, bytes: f64) -> Cost {
        let turn = (work + hardware.copy(bytes)).hiding(transfer(self.link, 1.0, bytes));
        turn * (self.ranks - 1.0) + work
    }

    fn rounds(self) -> f64 {
        self.ranks.log2().ceil()
    }
}

fn transfer(link: Link, messages: f64, bytes: f64) -> Cost {
    let communication = messages * link.latency_us * 1e-6 + bytes / (link.gb_per_s * 1e9);
    Cost { communication, traffic: bytes, ..Cost::default() }
}
