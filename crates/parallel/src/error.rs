use crate::{GridShape, Strategy};

/// Why work could not be split, or failed once it was.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Text that is not a strategy, a grid or a list of shares.
    #[error("`{text}` is not {expected}")]
    Parse {
        /// What was given.
        text: String,
        /// What it should have been.
        expected: &'static str,
    },
    /// The strategy is for another kind of work.
    #[error("the strategy {strategy} does not apply to {work}: those that do are {}",
        Vec::from_iter(applicable.iter().map(|each| each.name())).join(", "))]
    Inapplicable {
        /// The strategy asked for.
        strategy: Strategy,
        /// The kind of work.
        work: &'static str,
        /// The strategies that apply to it.
        applicable: &'static [Strategy],
    },
    /// A grid was given for a strategy that has none to shape.
    #[error("a grid shapes the hybrid strategy, not {0}")]
    GridUnused(Strategy),
    /// The grid does not have one place for each rank.
    #[error("a grid of {grid} does not have one place for each of {ranks} ranks")]
    GridSize {
        /// The grid asked for.
        grid: GridShape,
        /// The ranks that there are.
        ranks: usize,
    },
    /// There is not one share for each rank.
    #[error("{shares} shares were given for {ranks} ranks")]
    ShareCount {
        /// The number of shares.
        shares: usize,
        /// The number of ranks.
        ranks: usize,
    },
    /// The data of a rooted call was missing on rank 0, or given elsewhere.
    #[error("rank 0 alone holds the data of this call, but rank {rank} was told otherwise")]
    NotOnRoot {
        /// The rank that was called wrongly.
        rank: usize,
    },
    /// The ranks were given different problems.
    #[error("ranks 0 and {rank} disagree on {what}")]
    Disagree {
        /// The first rank that differs from rank 0.
        rank: usize,
        /// The first thing that differs there.
        what: &'static str,
    },
    /// The kernel refused or failed.
    #[error(transparent)]
    Attention(#[from] headspan_attention::Error),
    /// A transfer failed.
    #[error(transparent)]
    Comm(#[from] headspan_comm::Error),
    /// The device failed.
    #[error(transparent)]
    Device(#[from] headspan_tensor::Error),
}

/// The result of split work.
pub type Result<T, E = Error> = std::result::Result<T, E>;
