use std::path::PathBuf;

use headspan_generate::hub::HubError;
use headspan_qwen3::{CheckpointError, ConfigError};

use crate::launch::LaunchError;

/// What loading or running a model can fail at.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// The model's name is neither a folder nor a repository's.
    #[error("there is no model at `{}`: give the folder that holds its config.json, \
        or a hub repository such as Qwen/Qwen3-0.6B", .0.display())]
    NoFolder(PathBuf),
    /// An option does not suit the model.
    #[error("{0}")]
    Options(String),
    /// The weights do not fit on a node.
    #[error("the model is too large for memory: its weights need {:.1} GB on this node, and {:.1} GB \
        are available (q8 weights take about half as much as bf16)",
        *needed as f64 / 1e9, *available as f64 / 1e9)]
    Memory {
        /// The bytes that the node's ranks would hold.
        needed: u64,
        /// The bytes that they can have.
        available: u64,
    },
    /// The weights do not fit on a GPU.
    #[error("the model is too large for the GPU: its weights need {:.1} GB there, and {:.1} GB are \
        free (more ranks, with --parallel-strategy headwise, divide them)",
        *needed as f64 / 1e9, *free as f64 / 1e9)]
    GpuMemory {
        /// The bytes that the GPU's ranks would hold.
        needed: usize,
        /// The bytes that are free on it.
        free: usize,
    },
    /// A text has no token to predict.
    #[error("perplexity needs at least 2 tokens, and the text has {0}")]
    TooShort(usize),
    /// Another rank could not find or load the model.
    #[error("rank {rank}: {message}")]
    OtherRank {
        /// The lowest that failed.
        rank: usize,
        /// Its error.
        message: String,
    },
    /// The ranks ended at an earlier error.
    #[error("the engine's ranks have ended")]
    Ended,
    /// The download failed.
    #[error(transparent)]
    Hub(#[from] HubError),
    /// The configuration was refused.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The weights could not be read.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// A prompt, an option of a reply, the tokenizer or the template is wrong.
    #[error(transparent)]
    Text(#[from] headspan_generate::Error),
    /// The model failed to load or to run.
    #[error(transparent)]
    Model(#[from] headspan_qwen3::Error),
    /// The work cannot be split as asked.
    #[error(transparent)]
    Parallel(#[from] headspan_parallel::Error),
    /// The ranks could not start, or did not end well.
    #[error(transparent)]
    Launch(#[from] LaunchError),
    /// Communication failed.
    #[error(transparent)]
    Comm(#[from] headspan_comm::Error),
}
