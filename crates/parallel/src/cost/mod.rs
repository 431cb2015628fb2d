//! Predicts the time and memory of each way to split some work, and chooses among them.
//!
//! A kernel takes as long as its arithmetic or its reads need, whichever is longer, at the share of
//! the [`Machine`]'s ceilings that it is known to reach. A message takes a latency, and its bytes
//! over a bandwidth. The model adds these up along the path that each strategy really takes. It is
//! plain arithmetic, so the same question always has the same answer.
//!
//! ```
//! use headspan_parallel::cost::{Link, Machine, ModelWork, Placement, Request, Workload};
//! use headspan_parallel::{Split, Strategy};
//!
//! let mut machine = Machine::default();
//! machine.between_nodes = Link { latency_us: 100.0, gb_per_s: 0.12 };
//! let mut work = ModelWork::default();
//! work.request = Request::new(1, 4096, 16);
//! let (workload, two_nodes) = (Workload::model(work), Placement::new(2, 1, 1));
//!
//! let split = workload.resolve(&Split::default(), &machine, two_nodes);
//! assert_eq!(split.strategy, Strategy::Sequence);
//! ```

mod attention;
mod hardware;
mod machine;
mod memory;
mod model;
mod predict;
mod product;

use headspan_attention::{Algorithm, Heads};

pub use self::attention::AttentionWork;
pub use self::hardware::Cost;
pub use self::machine::{Ceiling, Efficiency, Link, Machine, MachineError, Node};
pub use self::model::{ModelWork, Request, Weights};
pub use self::product::Product;
use crate::{GridShape, Result, Shares, Split, Strategy, Work};

/// A gain smaller than this is below what the model can tell, and not worth more ranks.
pub const MARGIN: f64 = 0.03;

/// Where ranks run. Neighbouring ranks share a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The ranks on all nodes.
    pub ranks: usize,
    /// The ranks on each.
    pub node_ranks: usize,
    /// The threads of each rank.
    pub threads: usize,
    /// Whether each rank is a process, with its own copy of any weights that others hold too.
    pub processes: bool,
}

impl Placement {
    /// Ranks that are processes only if they are on several nodes.
    pub const fn new(ranks: usize, node_ranks: usize, threads: usize) -> Self {
        Self { ranks, node_ranks, threads, processes: ranks > node_ranks }
    }

    /// Spreads `ranks` over the machine's nodes. Without `threads` they divide each node's cores.
    pub fn spread(machine: &Machine, ranks: usize, threads: Option<usize>) -> Self {
        let node_ranks = ranks.div_ceil(machine.nodes.max(1)).max(1);
        let threads = threads.unwrap_or(machine.cores / node_ranks).max(1);
        Self { ranks, node_ranks, threads, processes: machine.rank_processes || machine.nodes > 1 }
    }
}

/// Something to compute.
#[derive(Debug, Clone)]
pub struct Workload {
    kind: Kind,
    algorithm: Algorithm,
}

#[derive(Debug, Clone)]
enum Kind {
    Attention(AttentionWork),
    Model(ModelWork, Vec<Product>),
}

/// What one way to split a [`Workload`] would take.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The strategy, which is never [`Strategy::Auto`].
    pub strategy: Strategy,
    /// Its grid.
    pub grid: GridShape,
    /// Whether decoding is faster with [`Split::slow_link`].
    pub slow_link: bool,
    /// The ranks' shares, unless they are equal.
    pub shares: Option<Shares>,
    /// Where the ranks run.
    pub placement: Placement,
    /// A model's prefill, or all of attention alone.
    pub prefill: Cost,
    /// All of a model's decoding steps.
    pub decode: Cost,
    /// The bytes of the largest process.
    pub process_bytes: f64,
    /// The bytes of all the processes on the fullest node.
    pub node_bytes: f64,
    /// Whether every node has the memory that it needs.
    pub fits: bool,
    /// Whether the CPU then gives one rank's result, bit for bit.
    pub exact: bool,
}

impl Prediction {
    /// The whole time.
    pub fn seconds(&self) -> f64 {
        self.prefill.seconds() + self.decode.seconds()
    }

    /// The index of the one to take, of `predictions` in order of preference: the first that fits
    /// and is within the [`MARGIN`] of the fastest that does. If none fits, the smallest. One that
    /// is not [exact](Self::exact) counts only if none is.
    pub fn best<'a>(predictions: impl Iterator<Item = &'a Self> + Clone) -> Option<usize> {
        let any_exact = predictions.clone().any(|each| each.exact);
        let allowed = predictions.enumerate().filter(|(_, each)| each.exact == any_exact);
        let fitting = allowed.clone().filter(|(_, each)| each.fits);
        let fastest = fitting.clone().map(|(_, each)| each.seconds()).fold(f64::INFINITY, f64::min);
        let near = fitting.clone().find(|(_, each)| each.seconds() <= fastest * (1.0 + MARGIN));
        let smallest = || allowed.min_by(|a, b| a.1.node_bytes.total_cmp(&b.1.node_bytes));
        near.or_else(smallest).map(|(index, _)| index)
    }

    /// The index of the one that `auto` takes, of those of [`Workload::compare`]: the
    /// [best](Self::best) that it may. Unequal shares follow the nodes' memory too, so with those
    /// the weights must follow the shares.
    pub fn auto(predictions: &[Self]) -> Option<usize> {
        let divides =
            |each: &Self| matches!(each.strategy, Strategy::Headwise | Strategy::Pipeline);
        let mut allowed = predictions
            .iter()
            .enumerate()
            .filter(|(_, each)| each.shares.is_none() || divides(each));
        let best = Self::best(allowed.clone().map(|(_, each)| each))?;
        allowed.nth(best).map(|(index, _)| index)
    }
}

impl Workload {
    /// Attention alone, with the flash kernel.
    pub fn attention(work: AttentionWork) -> Self {
        Self { kind: Kind::Attention(work), algorithm: Algorithm::default() }
    }

    /// A dense model's prefill and decode, with the flash kernel.
    pub fn model(work: ModelWork) -> Self {
        Self::layers(work, work.dense_products())
    }

    /// The same for a model that lists the `products` of its layers itself.
    pub fn layers(work: ModelWork, products: Vec<Product>) -> Self {
        Self { kind: Kind::Model(work, products), algorithm: Algorithm::default() }
    }

    /// Replaces the kernel.
    pub fn with_algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// A stand-in for `work`, whose sizes are not all known.
    pub(crate) fn typical(work: Work) -> Self {
        /// Few queries usually follow a long context.
        const FEWEST_KEYS: usize = 4096;
        match work {
            Work::Model => Self::model(ModelWork::default()),
            Work::Attention { kv_heads, queries } => Self::attention(AttentionWork::new(
                Heads::new(kv_heads, kv_heads, 128),
                queries,
                queries.max(FEWEST_KEYS),
            )),
        }
    }

    /// One prediction for each strategy that applies. The simplest come first.
    pub fn compare(&self, machine: &Machine, placement: Placement) -> Result<Vec<Prediction>> {
        self.compare_with_shares(None, machine, placement)
    }

    /// The same with given shares, which [`predict`](Self::predict) explains.
    pub fn compare_with_shares(
        &self,
        shares: Option<&Shares>,
        machine: &Machine,
        placement: Placement,
    ) -> Result<Vec<Prediction>> {
        use Strategy::*;
        let strategies: &[_] = match self.kind {
            Kind::Attention(_) => &[Headwise, Rows, Sequence, Hybrid],
            Kind::Model(..) => &[Headwise, Data, Sequence, Hybrid, Pipeline],
        };
        let predict = |strategy| {
            let split = Split { shares: shares.cloned(), ..Split::new(strategy) };
            self.predict(&split, machine, placement)
        };
        strategies.iter().copied().map(predict).collect()
    }

    /// `split` with its strategy chosen if that was [`Strategy::Auto`], and with
    /// [`slow_link`](Split::slow_link) set if that is faster. A split that does not suit the work or
    /// the ranks comes back as it is, for [`Partition::new`](crate::Partition::new) to refuse.
    pub fn resolve(&self, split: &Split, machine: &Machine, placement: Placement) -> Split {
        let shares = split.shares.as_ref();
        let chosen = if split.strategy == Strategy::Auto && split.grid.is_none() {
            let mut all = self.compare_with_shares(shares, machine, placement).unwrap_or_default();
            if machine.each_node.is_empty() {
                // Its one figure for memory says nothing of the nodes that have larger shares.
                all.iter_mut().for_each(|each| each.fits |= each.shares.is_some());
            }
            Prediction::auto(&all).map(|best| all.swap_remove(best))
        } else {
            self.predict(split, machine, placement).ok()
        };
        chosen.map_or(split.clone(), |Prediction { strategy, slow_link, .. }| Split {
            strategy,
            slow_link: slow_link || split.slow_link,
            ..split.clone()
        })
    }
}
