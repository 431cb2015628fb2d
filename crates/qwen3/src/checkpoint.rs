//! A model's weights, read row by row from safetensors or GGUF files, or made up from a seed.
//!
//! Nothing is mapped or kept: each rank reads the rows that it needs and packs them, so the only
//! resident copy is the packed one.

mod error;
mod experts;
mod gguf;
mod names;
mod random;
mod safetensors;
mod stored;
mod tensor;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use headspan_files::InputFile;
use headspan_gguf::{Encoding, Gguf};

pub use self::error::CheckpointError;
use self::error::damaged;
use self::names::{EMBEDDINGS, OUTPUT, ROPE_DIVISORS};
use self::stored::Files;
use self::tensor::Source;
pub use self::tensor::Tensor;
use crate::config::not_rescalable;
use crate::{Config, ConfigError, RopeScaling};

/// A configuration and its weights.
#[derive(Debug)]
pub struct Checkpoint {
    config: Config,
    weights: Weights,
    /// What a GGUF file divides each rotary frequency by.
    rope_divisors: Option<Vec<f32>>,
}

#[derive(Debug)]
enum Weights {
    Files(Files),
    Random(random::Random),
}

impl Checkpoint {
    /// Opens a folder as `transformers` saves it, or a GGUF file: the first, of a split model.
    ///
    /// This reads the headers, and compares an output layer that is both tied and stored with the
    /// embeddings. If a file is written to afterwards, reading from it fails.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        let path = path.as_ref();
        let is_gguf =
            path.is_file() || path.extension().is_some_and(|extension| extension == "gguf");
        if is_gguf && !path.is_dir() { Self::open_gguf(path) } else { Self::open_folder(path) }
    }

    fn open_folder(folder: &Path) -> Result<Self, CheckpointError> {
        let mut config = Config::read(folder.join("config.json"))?;
        let mut files = safetensors::open(folder)?;
        for layer in 0..config.layers {
            let prefix = format!("layers.{layer}.");
            let experts = experts::unstack(&mut files.tensors, &prefix, layer, &config)?;
            files.tensors.extend(experts);
        }
        let shape = [config.vocabulary, config.hidden];
        match (files.tensor(EMBEDDINGS, &shape), files.tensor(OUTPUT, &shape)) {
            (Ok(embeddings), Ok(output))
                if config.tied_embeddings && !output.equals(&embeddings)? =>
            {
                tracing::warn!(
                    "`tie_word_embeddings` is true, but the checkpoint's `{OUTPUT}` differs from \
                    its embeddings: using it"
                );
                config.tied_embeddings = false;
            }
            (_, Err(error @ CheckpointError::Shape { .. })) => return Err(error),
            _ => {}
        }
        warn_of_unused(&files, &config);
        if folder.join("adapter_config.json").exists() {
            tracing::warn!("the adapter in `adapter_config.json` is not applied: merge it first");
        }
        Ok(Self { config, weights: Weights::Files(files), rope_divisors: None })
    }

    fn open_gguf(path: &Path) -> Result<Self, CheckpointError> {
        let mut files = Vec::new();
        let header = Gguf::read(path, |path| {
            let file = InputFile::open(path)?;
            files.push(file.clone());
            Ok((file.reader(), file.size()))
        })?;
        let mut checkpoint = Self::of_gguf(&header, files)?;
        if header.tensor(ROPE_DIVISORS).is_some() {
            let pairs = checkpoint.config.head_dim / 2;
            checkpoint.rope_divisors =
                Some(checkpoint.tensor(ROPE_DIVISORS, &[pairs])?.values(0, 1)?);
            let last = checkpoint.config.context as f32;
            if !checkpoint
                .frequencies()
                .iter()
                .all(|turn| *turn >= 0.0 && (turn * last).is_finite())
            {
                return Err(damaged(
                    path,
                    format!("`{ROPE_DIVISORS}` is not all positive numbers"),
                ));
            }
        }
        Ok(checkpoint)
    }

    /// What a GGUF header says, checked as [`open`](Self::open) checks it. Its tensors have their
    /// shapes and encodings, but reading one fails.
    pub fn without_weights(header: &Gguf) -> Result<Self, CheckpointError> {
        Self::of_gguf(header, Vec::new())
    }

    fn of_gguf(header: &Gguf, files: Vec<InputFile>) -> Result<Self, CheckpointError> {
        let config = Config::from_gguf(header)?;
        let tensors = gguf::tensors(header, &config)?;
        Ok(Self { config, weights: Weights::Files(Files { files, tensors }), rope_divisors: None })
    }

    /// Weights in bf16 that depend only on `seed`, their name and their place: matrices with a
    /// standard deviation of 0.02, and norms near 1. They take no memory and no time to speak of.
    ///
    /// This fails if the fields of `config` were set to a shape that no model can have.
    pub fn random(config: Config, seed: u64) -> Result<Self, ConfigError> {
        config.check()?;
        Ok(Self {
            config,
            weights: Weights::Random(random::Random::new(seed)),
            rope_divisors: None,
        })
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The rotary frequencies: those of the configuration, but for a GGUF file that holds Llama 3's
    /// scaling as a tensor.
    pub fn frequencies(&self) -> Vec<f32> {
        let mut frequencies = self.config.rope.frequencies(self.config.head_dim);
        for (frequency, divisor) in frequencies.iter_mut().zip(self.rope_divisors.iter().flatten())
        {
            *frequency /= divisor;
        }
        frequencies
    }

    /// Replaces the model's own RoPE scaling, as [`Config::try_scale_rope`] does.
    pub fn try_scale_rope(&mut self, scaling: RopeScaling) -> Result<(), ConfigError> {
        match self.rope_divisors {
            Some(_) => Err(not_rescalable("llama3")),
            None => self.config.try_scale_rope(scaling),
        }
    }

    /// Like [`try_scale_rope`](Self::try_scale_rope), with a warning and no change for an error.
    pub fn scale_rope(&mut self, scaling: RopeScaling) {
        self.try_scale_rope(scaling).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Finds a tensor by its name in `transformers` without the `model.` prefix, such as
    /// `layers.0.self_attn.q_proj.weight`, and checks its shape. A GGUF file's tensors have those
    /// names and that order of rows too. With tied embeddings, `embed_tokens.weight` and
    /// `lm_head.weight` are one tensor, whichever is stored. Every expert has tensors of its own, such
    /// as `layers.0.mlp.experts.5.up_proj.weight`, however they are stored.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, CheckpointError> {
        let tied = self.config.tied_embeddings && [EMBEDDINGS, OUTPUT].contains(&name);
        let name = if tied { EMBEDDINGS } else { name };
        match &self.weights {
            Weights::Random(random) => Ok(Tensor::new(
                name,
                shape,
                Encoding::BF16,
                Source::Random(random.tensor(name, shape)),
            )),
            Weights::Files(files) => {
                let only_output =
                    tied && !files.tensors.contains_key(name) && files.tensors.contains_key(OUTPUT);
                files.tensor(if only_output { OUTPUT } else { name }, shape)
            }
        }
    }

    /// The encoding that holds the most weights.
    pub fn main_encoding(&self) -> Encoding {
        let Weights::Files(files) = &self.weights else { return Encoding::BF16 };
        let weights_in = |&encoding: &Encoding| -> usize {
            let stored = files.tensors.values().filter(|stored| stored.encoding == Ok(encoding));
            stored.map(|stored| stored.shape.iter().product::<usize>()).sum()
        };
        Encoding::ALL.iter().copied().max_by_key(weights_in).unwrap_or(Encoding::BF16)
    }

    /// Tells checkpoints apart, within one build of this crate, by the encoding and the first row of
    /// every tensor. Training changes all rows of a tensor, so one stands for the rest.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for names::Expected { name, shape, .. } in names::expected(&self.config) {
            // Loading reports a tensor that is missing or unreadable.
            let tensor = self.tensor(&name, &shape).ok();
            tensor.map(|tensor| (tensor.encoding(), tensor.bytes(0, 1).ok())).hash(&mut hasher);
        }
        self.frequencies().iter().for_each(|frequency| frequency.to_bits().hash(&mut hasher));
        hasher.finish()
    }
}

/// Biases or layers that the configuration leaves out would otherwise be dropped in silence.
fn warn_of_unused(files: &Files, config: &Config) {
    let expected: HashSet<_> =
        names::expected(config).into_iter().map(|tensor| tensor.name).collect();
    // Older files store the rotary frequencies, which follow from the configuration.
    let is_used =
        |name: &String| expected.contains(name) || name == OUTPUT || name.ends_with("inv_freq");
    let mut unused = files.tensors.keys().filter(|name| !is_used(name));
    if let Some(first) = unused.next() {
        let (first, count) = (first.escape_debug(), 1 + unused.count());
        tracing::warn!("{count} of the checkpoint's tensors are not used, such as `{first}`");
    }
}
