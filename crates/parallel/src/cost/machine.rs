//! What the cost model knows of the hardware.

use serde::{Deserialize, Serialize};

/// Far more nodes, or cores on one, than any cluster has.
const MOST_COUNT: usize = 1 << 16;
/// Inside these bounds no product of figures overflows or vanishes.
const FIGURES: std::ops::RangeInclusive<f64> = 1e-9..=1e12;

/// A cluster, measured or typed. Whatever a description leaves out is that of
/// [`Machine::default`], a plain server.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Machine {
    /// For people to read.
    pub name: String,
    /// The number of nodes.
    pub nodes: usize,
    /// The cores of each.
    pub cores: usize,
    /// The memory of each, in 10⁹ bytes; without limit if unknown.
    pub memory_gb: Option<f64>,
    /// Whether each rank is a process even on one node, as under MPI. Threads share their weights.
    pub rank_processes: bool,
    /// The ceiling of fused multiply-adds in f32.
    pub fma_gflops: Ceiling,
    /// The ceiling of reads from main memory.
    pub memory_gb_per_s: Ceiling,
    /// The link between two ranks of one node.
    pub within_node: Link,
    /// The link between two nodes, which their ranks share.
    pub between_nodes: Link,
    /// How near the kernels come to the ceilings.
    pub efficiency: Efficiency,
    /// How the first nodes, in the order of their ranks, differ from the figures above.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub each_node: Vec<Node>,
}

/// One node of a cluster whose nodes differ.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Node {
    /// What its ceilings are multiplied by.
    pub speed: f64,
    /// Its memory, in place of [`Machine::memory_gb`].
    pub memory_gb: Option<f64>,
}

impl Default for Node {
    fn default() -> Self {
        Self { speed: 1.0, memory_gb: None }
    }
}

/// The most that a node can do of something in a second.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ceiling {
    /// On one thread, with the other cores idle.
    pub one_thread: f64,
    /// On all cores together; in proportion to the cores if unknown.
    pub all_threads: Option<f64>,
}

/// A link on which a message takes `latency + bytes / bandwidth`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    /// The time for two ranks to swap a few bytes, in microseconds.
    pub latency_us: f64,
    /// The bandwidth each way, in 10⁹ bytes a second.
    pub gb_per_s: f64,
}

/// Each kernel's speed on a large problem, as a share of the ceiling that bounds it. Dot products
/// of narrow types can pass 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Efficiency {
    /// A linear layer with bf16 weights on many tokens, against the FMA ceiling.
    pub linear_bf16: f64,
    /// The same with f32 activations.
    pub linear_f32: f64,
    /// The same with 8-bit weights.
    pub linear_q8: f64,
    /// The flash kernel, against the FMA ceiling.
    pub online_softmax: f64,
    /// The three-pass kernel.
    pub standard: f64,
    /// The serial reference.
    pub serial: f64,
    /// No share: how many times faster a prefill's attention is with bf16 activations, where those
    /// are the automatic choice, and otherwise 1.
    pub bf16_attention_gain: f64,
    /// A linear layer with bf16 weights on one token, against the memory ceiling.
    pub read_weights: f64,
    /// The same with 8-bit weights.
    pub read_q8_weights: f64,
    /// One query on a long cache, against the memory ceiling.
    pub read_cache: f64,
}

/// A figure of a [`Machine`] that no hardware has.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("`{field}` is {value}, but must be from {least:e} to {most:e}")]
pub struct MachineError {
    field: &'static str,
    value: f64,
    least: f64,
    most: f64,
}

impl Default for Machine {
    /// One node of 16 cores, which 10 Gbit/s Ethernet would join to others.
    fn default() -> Self {
        Self {
            name: String::new(),
            nodes: 1,
            cores: 16,
            memory_gb: None,
            rank_processes: false,
            fma_gflops: Ceiling { one_thread: 120.0, all_threads: None },
            memory_gb_per_s: Ceiling { one_thread: 15.0, all_threads: Some(100.0) },
            within_node: Link { latency_us: 1.0, gb_per_s: 10.0 },
            between_nodes: Link { latency_us: 40.0, gb_per_s: 1.1 },
            efficiency: Efficiency::default(),
            each_node: Vec::new(),
        }
    }
}

impl Default for Efficiency {
    fn default() -> Self {
        Self {
            linear_bf16: 0.8,
            linear_f32: 0.8,
            linear_q8: 1.2,
            online_softmax: 0.7,
            standard: 0.6,
            serial: 0.02,
            bf16_attention_gain: 1.0,
            read_weights: 0.9,
            read_q8_weights: 0.8,
            read_cache: 0.7,
        }
    }
}

impl Machine {
    /// A guess at a node of data-centre GPUs, each of which counts as one core.
    pub fn gpus() -> Self {
        Self {
            name: "built-in figures for GPUs".into(),
            cores: 8,
            rank_processes: true,
            fma_gflops: Ceiling { one_thread: 500e3, all_threads: None },
            memory_gb_per_s: Ceiling { one_thread: 3000.0, all_threads: None },
            within_node: Link { latency_us: 10.0, gb_per_s: 200.0 },
            between_nodes: Link { latency_us: 50.0, gb_per_s: 50.0 },
            ..Self::default()
        }
    }

    /// The node with this index.
    pub fn node(&self, index: usize) -> Node {
        let node = self.each_node.get(index).copied().unwrap_or_default();
        Node { memory_gb: node.memory_gb.or(self.memory_gb), ..node }
    }

    /// Fails if a figure is out of range, naming it.
    pub fn check(&self) -> Result<(), MachineError> {
        let Self { fma_gflops: fma, memory_gb_per_s: memory, efficiency, .. } = self;
        let counts = [("nodes", self.nodes), ("cores", self.cores)]
            .map(|(field, count)| (field, Some(count as f64), 1.0..=MOST_COUNT as f64));
        let figures = [
            ("memory_gb", self.memory_gb),
            ("fma_gflops.one_thread", Some(fma.one_thread)),
            ("fma_gflops.all_threads", fma.all_threads),
            ("memory_gb_per_s.one_thread", Some(memory.one_thread)),
            ("memory_gb_per_s.all_threads", memory.all_threads),
            ("within_node.latency_us", Some(self.within_node.latency_us)),
            ("within_node.gb_per_s", Some(self.within_node.gb_per_s)),
            ("between_nodes.latency_us", Some(self.between_nodes.latency_us)),
            ("between_nodes.gb_per_s", Some(self.between_nodes.gb_per_s)),
            ("efficiency.linear_bf16", Some(efficiency.linear_bf16)),
            ("efficiency.linear_f32", Some(efficiency.linear_f32)),
            ("efficiency.linear_q8", Some(efficiency.linear_q8)),
            ("efficiency.online_softmax", Some(efficiency.online_softmax)),
            ("efficiency.standard", Some(efficiency.standard)),
            ("efficiency.serial", Some(efficiency.serial)),
            ("efficiency.bf16_attention_gain", Some(efficiency.bf16_attention_gain)),
            ("efficiency.read_weights", Some(efficiency.read_weights)),
            ("efficiency.read_q8_weights", Some(efficiency.read_q8_weights)),
            ("efficiency.read_cache", Some(efficiency.read_cache)),
        ];
        let of_nodes = self.each_node.iter().flat_map(|node| {
            [("each_node.speed", Some(node.speed)), ("each_node.memory_gb", node.memory_gb)]
        });
        let figures =
            figures.into_iter().chain(of_nodes).map(|(field, value)| (field, value, FIGURES));
        for (field, value, range) in counts.into_iter().chain(figures) {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                let (least, most) = range.into_inner();
                return Err(MachineError { field, value, least, most });
            }
        }
        Ok(())
    }
}

impl Ceiling {
    /// What each of `threads` gets on a node of `cores`, in units rather than billions.
    pub(super) fn per_thread(self, threads: usize, cores: usize) -> f64 {
        let unhindered = self.one_thread * threads.min(cores) as f64;
        1e9 * unhindered.min(self.all_threads.unwrap_or(unhindered)) / threads as f64
    }
}
