use std::fmt;
use std::str::FromStr;

use crate::{Error, Result, Shares};

/// What is split among the ranks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Chosen from the shape of the work and of the machine, never from a timing.
    #[default]
    Auto,
    /// Query rows, with all keys and values on every rank. For attention alone.
    Rows,
    /// KV heads, and each weight matrix by output row.
    Headwise,
    /// Tokens and the KV cache, in interleaved blocks.
    Sequence,
    /// Both heads and tokens, on a grid.
    Hybrid,
    /// Whole prompts. For models.
    Data,
    /// Whole layers with their KV cache, in stages that work on different chunks. For models.
    Pipeline,
}

impl Strategy {
    /// Every strategy.
    pub const ALL: &[Self] = &[
        Self::Auto,
        Self::Rows,
        Self::Headwise,
        Self::Sequence,
        Self::Hybrid,
        Self::Data,
        Self::Pipeline,
    ];

    /// Its name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Rows => "rows",
            Self::Headwise => "headwise",
            Self::Sequence => "sequence",
            Self::Hybrid => "hybrid",
            Self::Data => "data",
            Self::Pipeline => "pipeline",
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Strategy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let expected = "one of auto, rows, headwise, sequence, hybrid, data and pipeline";
        let known = Self::ALL.iter().copied().find(|strategy| strategy.name() == text);
        known.ok_or_else(|| Error::Parse { text: text.to_owned(), expected })
    }
}

/// The kind of work to split.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// One attention problem.
    Attention {
        /// Its KV heads.
        kv_heads: usize,
        /// Its query tokens, over all sequences.
        queries: usize,
    },
    /// A model's prefill and decode.
    Model,
}

impl Work {
    /// Fails if `strategy` is for the other kind of work, naming those that are for this one.
    pub fn check(self, strategy: Strategy) -> Result<()> {
        use Strategy::*;
        let (work, applicable): (_, &[_]) = match self {
            Self::Attention { .. } => {
                ("attention alone", &[Auto, Rows, Headwise, Sequence, Hybrid])
            }
            Self::Model => ("a model", &[Auto, Headwise, Sequence, Hybrid, Data, Pipeline]),
        };
        applicable.contains(&strategy).then_some(()).ok_or(Error::Inapplicable {
            strategy,
            work,
            applicable,
        })
    }
}

/// A grid of head groups by spans of the sequence, written `HxS`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GridShape {
    /// Head groups.
    pub heads: usize,
    /// Spans.
    pub spans: usize,
}

impl fmt::Display for GridShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.heads, self.spans)
    }
}

impl FromStr for GridShape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let side = |side: &str| side.trim().parse().ok().filter(|&side| side > 0);
        text.split_once(['x', 'X', '×'])
            .and_then(|(heads, spans)| Some(Self { heads: side(heads)?, spans: side(spans)? }))
            .ok_or_else(|| Error::Parse { text: text.to_owned(), expected: "a grid such as 4x2" })
    }
}

/// How the user wants work split.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Split {
    /// The strategy.
    pub strategy: Strategy,
    /// The shape of [`Strategy::Hybrid`]. With [`Strategy::Auto`] it chooses that strategy.
    pub grid: Option<GridShape>,
    /// Each rank's part of the work; equal by default.
    pub shares: Option<Shares>,
    /// Asks whoever starts a model's ranks, such as `headspan-engine`, to fill in missing shares
    /// from their speed and their free memory.
    pub measures_shares: bool,
    /// Whether the link between spans is too slow to share the linear layers of a decode step.
    /// Each span then computes them all, and only partial attention results travel.
    pub slow_link: bool,
}

impl Split {
    /// A strategy with its defaults.
    pub fn new(strategy: Strategy) -> Self {
        Self { strategy, ..Self::default() }
    }

    /// Sets [`grid`](Self::grid).
    pub fn with_grid(self, grid: GridShape) -> Self {
        Self { grid: Some(grid), ..self }
    }

    /// Sets [`shares`](Self::shares).
    pub fn with_shares(self, shares: Shares) -> Self {
        Self { shares: Some(shares), ..self }
    }

    /// Sets [`slow_link`](Self::slow_link).
    pub fn with_slow_link(self, slow_link: bool) -> Self {
        Self { slow_link, ..self }
    }
}
