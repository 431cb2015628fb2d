//! A model's shape, from `config.json` or from a GGUF file.

mod experts;
mod gguf;
mod json;
mod rope;

use std::io;
use std::path::{Path, PathBuf};

use headspan_files::{InputFile, MAX_JSON_BYTES};
use headspan_gguf::Gguf;

pub use experts::{Experts, Multipliers};
pub(crate) use gguf::architecture as gguf_architecture;
pub(crate) use rope::not_rescalable;
pub use rope::{Rope, RopeScaling};

/// Limits far above any real model, under which no product of sizes overflows.
const MAX_WIDTH: usize = 1 << 22;
const MAX_COUNT: usize = 1 << 11;
const MAX_CONTEXT: usize = 1 << 30;

/// Name, layers, hidden size, heads, intermediate size and whether embeddings are tied.
const PUBLISHED: [(&str, usize, usize, usize, usize, bool); 6] = [
    ("qwen3-0.6b", 28, 1024, 16, 3072, true),
    ("qwen3-1.7b", 28, 2048, 16, 6144, true),
    ("qwen3-4b", 36, 2560, 32, 9728, true),
    ("qwen3-8b", 36, 4096, 32, 12288, false),
    ("qwen3-14b", 40, 5120, 40, 17408, false),
    ("qwen3-32b", 64, 5120, 64, 25600, false),
];

/// The mixtures: name, layers, hidden size, heads, intermediate size, and that of an expert.
const PUBLISHED_MIXTURES: [(&str, usize, usize, usize, usize, usize); 2] =
    [("qwen3-30b-a3b", 48, 2048, 32, 6144, 768), ("qwen3-235b-a22b", 94, 4096, 64, 12288, 1536)];

/// Whose conventions a mixture of experts follows.
#[derive(Clone, Copy, PartialEq)]
enum Mixture {
    Qwen3,
    Granite,
}

/// What sets a family of models apart.
pub(crate) struct Architecture {
    /// Its name in `config.json`.
    model_type: &'static str,
    /// What its classes in `transformers` start with.
    class: &'static str,
    gguf_name: &'static str,
    head_norms: bool,
    qkv_bias: bool,
    /// Whether GGUF alternates the two halves of each head of Q and K.
    pub(crate) gguf_interleaves: bool,
    /// Whether `use_sliding_window` says if `sliding_window` counts.
    switches_window: bool,
    /// Whether any published model goes without `rope_theta`.
    may_omit_theta: bool,
    /// Without it, the hidden size over the heads.
    default_head_dim: Option<usize>,
    default_positions: usize,
    mixture: Option<Mixture>,
}

const QWEN3: Architecture = Architecture {
    model_type: "qwen3",
    class: "Qwen3",
    gguf_name: "qwen3",
    head_norms: true,
    qkv_bias: false,
    gguf_interleaves: false,
    switches_window: true,
    may_omit_theta: false,
    default_head_dim: Some(128),
    default_positions: 32_768,
    mixture: None,
};

const QWEN2: Architecture = Architecture {
    model_type: "qwen2",
    class: "Qwen2",
    gguf_name: "qwen2",
    head_norms: false,
    qkv_bias: true,
    default_head_dim: None,
    ..QWEN3
};

const LLAMA: Architecture = Architecture {
    model_type: "llama",
    class: "Llama",
    gguf_name: "llama",
    qkv_bias: false,
    gguf_interleaves: true,
    switches_window: false,
    may_omit_theta: true,
    default_positions: 2048,
    ..QWEN2
};

const QWEN3_MOE: Architecture = Architecture {
    model_type: "qwen3_moe",
    class: "Qwen3Moe",
    gguf_name: "qwen3moe",
    default_head_dim: None,
    mixture: Some(Mixture::Qwen3),
    ..QWEN3
};

const GRANITE_MOE: Architecture = Architecture {
    model_type: "granitemoe",
    class: "GraniteMoe",
    gguf_name: "granitemoe",
    mixture: Some(Mixture::Granite),
    ..LLAMA
};

static ARCHITECTURES: [Architecture; 5] = [QWEN3, QWEN3_MOE, QWEN2, LLAMA, GRANITE_MOE];
const SUPPORTED: &str = "only Qwen3, Qwen3-MoE, Qwen2, Llama and Granite-MoE are";

/// The shape of a Qwen3, a Qwen2, a Llama or a Granite.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The number of token ids, which may be more than have text.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside the feed-forward block.
    pub intermediate: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, which divides `heads`.
    pub kv_heads: usize,
    /// The width of each head, which is even.
    pub head_dim: usize,
    /// The number of positions that the model can tell apart, RoPE scaling included.
    pub context: usize,
    /// What RMS norms add to the mean square.
    pub norm_epsilon: f32,
    /// Whether the output layer is the embedding matrix.
    pub tied_embeddings: bool,
    /// Whether each head of Q and K has an RMS norm, as in Qwen3 and not in Llama.
    pub head_norms: bool,
    /// Whether Q, K and V have biases, as in Qwen2 and Qwen2.5.
    pub qkv_bias: bool,
    /// The rotary embedding.
    pub rope: Rope,
    /// The experts, if it is a mixture.
    pub experts: Option<Experts>,
    /// What Granite scales.
    pub multipliers: Multipliers,
}

/// Why a configuration was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A key of a GGUF file is absent or has the wrong type.
    #[error(transparent)]
    Gguf(#[from] headspan_gguf::Error),
    /// The text is not a JSON object.
    #[error("config.json is not a JSON object: {reason}")]
    Syntax {
        /// What is wrong, and where.
        reason: String,
    },
    /// A field that has no safe default is absent.
    #[error("config.json has no `{0}`")]
    Missing(&'static str),
    /// A field has a value that no model can have.
    #[error("`{field}` is {value}, but must be {expected}")]
    Invalid {
        /// The field's name in `config.json`.
        field: &'static str,
        /// Its value.
        value: String,
        /// What it may be.
        expected: String,
    },
    /// The model needs something that is not implemented.
    #[error("{what} is not supported ({supported})")]
    Unsupported {
        /// The feature, with its name in `config.json`.
        what: String,
        /// What is supported in its place.
        supported: &'static str,
    },
}

impl Config {
    /// Reads a `config.json`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let text = InputFile::open(path)
            .and_then(|file| file.text(MAX_JSON_BYTES))
            .map_err(|cause| ConfigError::Read { path: path.into(), cause: cause.into() })?;
        Self::from_json(&text)
    }

    /// Parses the text of a `config.json`.
    pub fn from_json(text: &str) -> Result<Self, ConfigError> {
        let object = serde_json::from_str(text)
            .map_err(|error| ConfigError::Syntax { reason: error.to_string() })?;
        json::parse(json::Fields(&object))
    }

    pub(crate) fn from_gguf(header: &Gguf) -> Result<Self, ConfigError> {
        gguf::parse(header)
    }

    /// The shape of a published model, by one of [`names`](Self::names) in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        let is_named = |published: &str| published.eq_ignore_ascii_case(name);
        if let Some(&(_, layers, hidden, heads, intermediate, width)) =
            PUBLISHED_MIXTURES.iter().find(|model| is_named(model.0))
        {
            let (experts, dense) = (Some(Experts::new(128, 8, width)), Self::named("qwen3-8b")?);
            return Some(Self {
                layers,
                hidden,
                heads,
                kv_heads: 4,
                intermediate,
                experts,
                ..dense
            });
        }
        let &(_, layers, hidden, heads, intermediate, tied_embeddings) =
            PUBLISHED.iter().find(|model| is_named(model.0))?;
        Some(Self {
            vocabulary: 151_936,
            hidden,
            intermediate,
            layers,
            heads,
            kv_heads: 8,
            head_dim: 128,
            context: 40_960,
            norm_epsilon: 1e-6,
            tied_embeddings,
            head_norms: true,
            qkv_bias: false,
            rope: Rope::new(1e6),
            experts: None,
            multipliers: Multipliers::default(),
        })
    }

    /// The names of the published shapes, from `qwen3-0.6b` to `qwen3-235b-a22b`.
    pub fn names() -> impl Iterator<Item = &'static str> {
        PUBLISHED.iter().map(|model| model.0).chain(PUBLISHED_MIXTURES.iter().map(|model| model.0))
    }

    /// The experts of one layer, unless it is dense.
    pub fn experts_of(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| !experts.dense_layers.contains(&layer))
    }

    /// Replaces the model's own RoPE scaling, and sets `context` to match.
    ///
    /// # Errors
    ///
    /// If the model was trained with a scaling other than YaRN, without which it would not work.
    pub fn try_scale_rope(&mut self, scaling: RopeScaling) -> Result<(), ConfigError> {
        self.rope = self.rope.rescaled(scaling, self.context)?;
        self.context = self.rope.context(1);
        Ok(())
    }

    /// Like [`try_scale_rope`](Self::try_scale_rope), with a warning and no change for an error.
    pub fn scale_rope(&mut self, scaling: RopeScaling) {
        self.try_scale_rope(scaling).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Fails unless a model can have this shape. The fields are anyone's to set.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        for (field, size, max) in [
            ("vocab_size", self.vocabulary, MAX_WIDTH),
            ("hidden_size", self.hidden, MAX_WIDTH),
            ("intermediate_size", self.intermediate, MAX_WIDTH),
            ("num_hidden_layers", self.layers, MAX_COUNT),
            ("num_attention_heads", heads, MAX_COUNT),
            ("num_key_value_heads", kv_heads, MAX_COUNT),
            ("head_dim", head_dim, MAX_COUNT),
            ("max_position_embeddings", self.context, MAX_CONTEXT),
        ] {
            check_size(field, size, max)?;
        }
        if heads % kv_heads != 0 {
            let expected = format!("a divisor of the {heads} attention heads");
            return Err(invalid("num_key_value_heads", kv_heads, expected));
        }
        if head_dim % 2 != 0 {
            return Err(invalid("head_dim", head_dim, "even"));
        }
        self.experts.iter().try_for_each(|experts| experts.check(self.layers))?;
        self.multipliers.check()?;
        self.rope.check(head_dim, self.context)
    }
}

fn check_size(field: &'static str, size: usize, max: usize) -> Result<usize, ConfigError> {
    let wrong = || invalid(field, size, format!("from 1 to {max}"));
    Some(size).filter(|size| (1..=max).contains(size)).ok_or_else(wrong)
}

fn unsupported(what: String, supported: &'static str) -> ConfigError {
    ConfigError::Unsupported { what, supported }
}

fn invalid(field: &'static str, value: impl ToString, expected: impl Into<String>) -> ConfigError {
    ConfigError::Invalid { field, value: value.to_string(), expected: expected.into() }
}
