//! A model's weights, read row by row from safetensors files or made up from a seed.
//!
//! Nothing is mapped or kept: each rank reads the rows that it needs and packs them, so the only
//! resident copy is the packed one.

mod files;
mod random;

use std::io;
use std::path::{Path, PathBuf};

use headspan_tensor::DType;

use crate::{Config, ConfigError, RopeScaling};

const EMBEDDINGS: &str = "embed_tokens.weight";
const OUTPUT: &str = "lm_head.weight";

/// A configuration and its weights.
#[derive(Debug)]
pub struct Checkpoint {
    config: Config,
    weights: Weights,
}

#[derive(Debug)]
enum Weights {
    Files(files::Files),
    Random(random::Random),
}

/// Why a checkpoint could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// The configuration was refused.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The folder has no weights in the safetensors format.
    #[error("{} has neither model.safetensors nor model.safetensors.index.json \
        (PyTorch .bin and GGUF files are not supported)", .0.display())]
    NoWeights(PathBuf),
    /// The repository was cloned without its large files.
    #[error("{} is a Git LFS pointer, not the weights: fetch them with `git lfs pull`", .0.display())]
    LfsPointer(PathBuf),
    /// A file ends before its header says that it does.
    #[error("{} is cut off at {actual} of {expected} bytes: download it again", path.display())]
    CutOff {
        /// The file.
        path: PathBuf,
        /// The least length that it should have.
        expected: u64,
        /// Its length.
        actual: u64,
    },
    /// A file is not in its format.
    #[error("{} is damaged: {reason}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        reason: String,
    },
    /// A tensor is absent.
    #[error("the checkpoint has no tensor `{0}`")]
    Missing(String),
    /// The output layer is absent, and not tied to the embeddings either.
    #[error("the checkpoint has no tensor `{OUTPUT}`, and `tie_word_embeddings` is false")]
    NoOutputLayer,
    /// A tensor does not fit the configuration.
    #[error("the tensor `{name}` has the shape {actual:?}, but config.json implies {expected:?}")]
    Shape {
        /// The tensor.
        name: String,
        /// The shape asked for.
        expected: Vec<usize>,
        /// The shape stored.
        actual: Vec<usize>,
    },
    /// A tensor is not bf16, f16 or f32.
    #[error("the tensor `{name}` is {dtype}, which is not supported (only bf16, f16 and f32 are)")]
    DType {
        /// The tensor.
        name: String,
        /// Its type, as the file names it.
        dtype: String,
    },
    /// A read is not of whole rows inside the tensor.
    #[error("{bytes} bytes from row {first_row} are not whole rows of the tensor `{name}`")]
    Rows {
        /// The tensor.
        name: String,
        /// Where the read starts.
        first_row: usize,
        /// Its length.
        bytes: usize,
    },
}

impl Checkpoint {
    /// Opens a folder as `transformers` saves it. This reads and checks only the headers.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        let folder = folder.as_ref();
        let config = Config::read(folder.join("config.json"))?;
        let files = files::Files::open(folder)?;
        Ok(Self { config, weights: Weights::Files(files) })
    }

    /// Weights in bf16 that depend only on `seed`, their name and their place: matrices with a
    /// standard deviation of 0.02, and norms near 1. They take no memory and no time to speak of.
    ///
    /// This fails if the fields of `config` were set to a shape that no model can have.
    pub fn random(config: Config, seed: u64) -> Result<Self, ConfigError> {
        config.check()?;
        Ok(Self { config, weights: Weights::Random(random::Random::new(seed)) })
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Replaces the model's own RoPE scaling, as [`Config::scale_rope`] does.
    pub fn scale_rope(&mut self, scaling: RopeScaling) {
        self.config.scale_rope(scaling);
    }

    /// Finds a tensor by its name without the `model.` prefix, such as
    /// `layers.0.self_attn.q_proj.weight`, and checks its shape. With tied embeddings,
    /// `embed_tokens.weight` and `lm_head.weight` are one tensor, whichever is stored.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, CheckpointError> {
        let tied = self.config.tied_embeddings && [EMBEDDINGS, OUTPUT].contains(&name);
        let name = if tied { EMBEDDINGS } else { name };
        let (dtype, source) = match &self.weights {
            Weights::Random(random) => (DType::Bf16, Source::Random(random.tensor(name, shape))),
            Weights::Files(files) => {
                let stored = files.get(name).or_else(|| files.get(OUTPUT).filter(|_| tied));
                let stored = stored.ok_or_else(|| CheckpointError::Missing(name.into()))?;
                (stored.check(name, shape)?, Source::File(stored))
            }
        };
        let (&width, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().copied().fold(1, usize::saturating_mul);
        let row_bytes = width.saturating_mul(dtype.size());
        Ok(Tensor { name: name.into(), dtype, rows, row_bytes, source })
    }
}

/// One tensor of a [`Checkpoint`]. Threads may read from it at once.
#[derive(Debug)]
pub struct Tensor<'a> {
    name: String,
    dtype: DType,
    rows: usize,
    row_bytes: usize,
    source: Source<'a>,
}

#[derive(Debug)]
enum Source<'a> {
    File(&'a files::Stored),
    Random(random::Rows<'a>),
}

impl Tensor<'_> {
    /// The type of the elements: bf16, f16 or f32.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Fills `out` with whole little-endian rows, from `first_row` on. A vector is one row.
    pub fn read_rows(&self, first_row: usize, out: &mut [u8]) -> Result<(), CheckpointError> {
        let bytes = out.len();
        if bytes == 0 {
            return Ok(());
        }
        if !bytes.is_multiple_of(self.row_bytes)
            || bytes / self.row_bytes > self.rows.saturating_sub(first_row)
        {
            return Err(CheckpointError::Rows { name: self.name.clone(), first_row, bytes });
        }
        match &self.source {
            Source::File(stored) => stored.read(first_row * self.row_bytes, out),
            Source::Random(rows) => {
                for (out, row) in out.chunks_mut(self.row_bytes).zip(first_row..) {
                    rows.fill(row, out);
                }
                Ok(())
            }
        }
    }
}
