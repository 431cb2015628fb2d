use headspan_launch::LaunchError;
use headspan_simd::IsaError;

/// Why a machine could not be measured.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MeasureError {
    /// The device is a GPU.
    #[error("only CPUs can be measured: describe GPUs in a file, each as one core")]
    Gpu,
    /// The ranks could not start, or did not end well.
    #[error(transparent)]
    Launch(#[from] LaunchError),
    /// The CPU lacks the instruction set asked for.
    #[error(transparent)]
    Isa(#[from] IsaError),
    /// Communication failed.
    #[error(transparent)]
    Comm(#[from] headspan_comm::Error),
    /// A linear layer failed.
    #[error(transparent)]
    Ops(#[from] headspan_ops::Error),
    /// An attention kernel failed.
    #[error(transparent)]
    Attention(#[from] headspan_attention::Error),
}

pub(super) type Result<T> = std::result::Result<T, MeasureError>;
