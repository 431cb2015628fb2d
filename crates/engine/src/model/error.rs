use std::path::PathBuf;

use headspan_generate::hub::HubError;
use headspan_qwen3::{Checkpoint, CheckpointError, ConfigError};

use crate::launch::{DeviceKind, LaunchError};

/// What loading or running a model can fail at.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's name is neither a folder nor a repository's.
    #[error("there is no model at `{}`: give the folder that holds its config.json, a GGUF file, \
        or a hub repository such as Qwen/Qwen3-0.6B", .0.display())]
    NoFolder(PathBuf),
    /// A repository or a folder has not just one GGUF model that fits what was asked for.
    #[error("{}", no_choice(place, tag.as_deref(), models))]
    GgufChoice {
        /// The repository or the folder.
        place: String,
        /// The quantisation or the file that was asked for.
        tag: Option<String>,
        /// The models that it has, each by its first file.
        models: Vec<String>,
    },
    /// An option was given for a GPU, and only the CPU has it.
    #[error("{option} is only for the CPU: on CUDA, use {instead}")]
    CpuOnly {
        /// The option, with its value.
        option: &'static str,
        /// The values that would do.
        instead: &'static str,
    },
    /// The context that was asked for is longer than the model's.
    #[error(
        "a context of {actual} is more than the model's {most} positions: \
        lengthen it with --rope-scaling yarn:FACTOR"
    )]
    Context {
        /// The one asked for.
        actual: usize,
        /// The model's.
        most: usize,
    },
    /// A count is zero or too large.
    #[error("{what} is {actual}, but must be from 1 to {most}")]
    Range {
        /// What it counts.
        what: &'static str,
        /// Its value.
        actual: usize,
        /// Its limit.
        most: usize,
    },
    /// A text does not name a value.
    #[error("`{text}` is not {expected}")]
    Parse {
        /// The text.
        text: String,
        /// What it may be.
        expected: &'static str,
    },
    /// The weights do not fit on a node or a GPU.
    #[error("the model is too large for memory: its weights need {} ({})",
        shortfall(*device, *needed, *available),
        if *device == DeviceKind::Cpu { "--weights q8 takes about half as much as bf16" }
        else { "more ranks, with --parallel-strategy headwise, divide them" })]
    WeightMemory {
        /// Whose memory it is.
        device: DeviceKind,
        /// The bytes that the ranks there would hold.
        needed: u64,
        /// The bytes that they can have.
        available: u64,
    },
    /// Like [`WeightMemory`](Self::WeightMemory), for weights that come in blocks.
    #[error("the model is too large for memory: its weights need {} ({})",
        shortfall(*device, *needed, *available),
        if *device == DeviceKind::Cpu { "use a smaller quantisation, or more nodes" }
        else { "on CUDA, block weights are decoded to 16 bits; \
            more ranks, with --parallel-strategy headwise, divide them" })]
    BlockWeightMemory {
        /// Whose memory it is.
        device: DeviceKind,
        /// The bytes that the ranks there would hold.
        needed: u64,
        /// The bytes that they can have.
        available: u64,
    },
    /// The KV cache would outgrow what the weights left of a node's or a GPU's memory, as it was
    /// when the model loaded. The engine is still usable.
    #[error("{tokens} tokens are too many for memory: their KV cache needs {} (use fewer or \
        shorter sequences, or {})",
        shortfall(*device, *needed, *available),
        if *device == DeviceKind::Cpu { "--kv-cache q8, or more --cache-memory if that is set" } else { "more GPUs" })]
    CacheMemory {
        /// Whose memory it is.
        device: DeviceKind,
        /// The tokens of all sequences together.
        tokens: usize,
        /// The bytes that the ranks there would hold.
        needed: u64,
        /// The bytes that they can have.
        available: u64,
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
    /// The engine failed while it served this request, and has ended.
    #[error("the engine failed: {reason}")]
    Failed {
        /// The message of the error that ended it.
        reason: String,
    },
    /// Too many replies are waiting already. The engine is still usable.
    #[error("the queue is full: its limit is {limit} waiting replies")]
    QueueFull {
        /// The most that may wait.
        limit: usize,
    },
    /// The memory that was allowed for the KV cache holds none of it.
    #[error("--cache-memory must be at least {page} bytes, for one page of the KV cache")]
    NoCachePage {
        /// The bytes of a page on one rank.
        page: u64,
    },
    /// The draft model's tokens are not the model's.
    #[error("the draft model has another tokenizer: its token {0} is not the model's")]
    DraftTokenizer(u32),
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

impl Error {
    /// Gives a lack of memory the advice that suits this checkpoint.
    pub(super) fn advised(self, checkpoint: &Checkpoint) -> Self {
        match self {
            Self::WeightMemory { device, needed, available }
                if checkpoint.main_encoding().is_quantised() =>
            {
                Self::BlockWeightMemory { device, needed, available }
            }
            other => other,
        }
    }

    pub(super) fn check_range(what: &'static str, actual: usize, most: usize) -> Result<()> {
        (1..=most).contains(&actual).then_some(()).ok_or(Self::Range { what, actual, most })
    }
}

/// The result of loading or running a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

fn no_choice(place: &str, tag: Option<&str>, models: &[String]) -> String {
    let listed = models.join(", ");
    match tag {
        _ if models.is_empty() => format!("{place} has no GGUF model"),
        Some(tag) => format!("{place} has no GGUF model for `{tag}`, only {listed}"),
        None => format!("{place} has several GGUF models, so name one of {listed}"),
    }
}

fn shortfall(device: DeviceKind, needed: u64, available: u64) -> String {
    let place = if device == DeviceKind::Cpu { "node" } else { "GPU" };
    let (unit, size) = if needed < 1_000_000_000 { ("MB", 1e6) } else { ("GB", 1e9) };
    let [needed, available] = [needed, available].map(|bytes| bytes as f64 / size);
    format!("{needed:.2} {unit} on one {place}, and {available:.2} {unit} are available")
}
