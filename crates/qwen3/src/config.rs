//! A model's shape, from `config.json` as `transformers` 4 and 5 write it.

mod rope;

use std::io;
use std::path::{Path, PathBuf};

use headspan_files::{InputFile, MAX_JSON_BYTES};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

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

/// The shape of a dense Qwen3 or Llama.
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
    /// The rotary embedding.
    pub rope: Rope,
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
        let fields = Fields(&object);
        let is_qwen3 = is_qwen3(fields)?;
        refuse_other_features(fields)?;

        let hidden = fields.size("hidden_size", MAX_WIDTH)?;
        let heads = fields.size("num_attention_heads", MAX_COUNT)?;
        // Absent sizes mean what they mean to `transformers`.
        let kv_heads = fields.optional_size("num_key_value_heads", MAX_COUNT)?.unwrap_or(heads);
        let head_dim = fields.optional_size("head_dim", MAX_COUNT)?;
        let head_dim = head_dim.unwrap_or(if is_qwen3 { 128 } else { hidden / heads });
        let positions = fields.size("max_position_embeddings", MAX_CONTEXT)?;
        let rope = Rope::parse(fields, positions)?;
        let config = Self {
            vocabulary: fields.size("vocab_size", MAX_WIDTH)?,
            hidden,
            intermediate: fields.size("intermediate_size", MAX_WIDTH)?,
            layers: fields.size("num_hidden_layers", MAX_COUNT)?,
            heads,
            kv_heads,
            head_dim,
            context: rope.context(positions),
            norm_epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            tied_embeddings: fields.flag("tie_word_embeddings")?.unwrap_or(false),
            head_norms: is_qwen3,
            rope,
        };
        config.check().map(|()| config)
    }

    /// The shape of a published model, by one of [`names`](Self::names) in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        let &(_, layers, hidden, heads, intermediate, tied_embeddings) =
            PUBLISHED.iter().find(|model| model.0.eq_ignore_ascii_case(name))?;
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
            rope: Rope::new(1e6),
        })
    }

    /// The names of the published shapes, from `qwen3-0.6b` to `qwen3-32b`.
    pub fn names() -> impl Iterator<Item = &'static str> {
        PUBLISHED.iter().map(|model| model.0)
    }

    /// Replaces the model's own RoPE scaling, and sets `context` to match.
    pub fn scale_rope(&mut self, scaling: RopeScaling) {
        self.rope = self.rope.rescaled(scaling, self.context);
        self.context = self.rope.context(1);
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
        self.rope.check(head_dim, self.context)
    }
}

fn is_qwen3(fields: Fields<'_>) -> Result<bool, ConfigError> {
    let supported = "only dense Qwen3 and Llama are";
    let model_type: Option<String> = fields.get("model_type", "a name")?;
    let architectures: Option<Vec<String>> = fields.get("architectures", "a list of names")?;
    let architecture = architectures.and_then(|names| names.into_iter().next());
    match (model_type.as_deref(), architecture.as_deref()) {
        (Some("qwen3"), None) | (Some("qwen3") | None, Some("Qwen3ForCausalLM" | "Qwen3Model")) => {
            Ok(true)
        }
        (Some("llama"), None) | (Some("llama") | None, Some("LlamaForCausalLM" | "LlamaModel")) => {
            Ok(false)
        }
        (Some("qwen3" | "llama") | None, Some(name)) | (Some(name), None) => {
            Err(unsupported(format!("the architecture `{name}`"), supported))
        }
        (Some(kind), Some(name)) => {
            Err(unsupported(format!("the architecture `{name}` (model type `{kind}`)"), supported))
        }
        (None, None) => Err(ConfigError::Missing("model_type")),
    }
}

/// Refuses what would load without complaint and then give wrong results.
fn refuse_other_features(fields: Fields<'_>) -> Result<(), ConfigError> {
    if let Some(quantisation) = fields.value("quantization_config").or(fields.value("quantization"))
    {
        let method = quantisation["quant_method"].as_str().unwrap_or("quantization_config");
        let supported = "use the ordinary checkpoint, which can be quantised while it loads";
        return Err(unsupported(format!("the quantisation `{method}`"), supported));
    }
    for field in ["attention_bias", "mlp_bias", "use_sliding_window"] {
        if fields.flag(field)? == Some(true) {
            return Err(unsupported(format!("`{field}`"), "it must be false"));
        }
    }
    for field in ["num_experts", "num_local_experts"] {
        if fields.value(field).is_some_and(|experts| experts != 0) {
            let what = format!("a mixture of experts, `{field}`,");
            return Err(unsupported(what, "only dense models are"));
        }
    }
    let layer_types: Option<Vec<String>> = fields.get("layer_types", "a list of names")?;
    if let Some(kind) = layer_types.iter().flatten().find(|&kind| kind != "full_attention") {
        return Err(unsupported(format!("the layer type `{kind}`"), "only `full_attention` is"));
    }
    match fields.get::<String>("hidden_act", "a name")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(unsupported(format!("the activation `{other}`"), "only `silu` is")),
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

/// A JSON object whose errors name the field. `null` counts as absent.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Map<String, Value>);

impl<'a> Fields<'a> {
    fn value(self, field: &str) -> Option<&'a Value> {
        self.0.get(field).filter(|value| !value.is_null())
    }

    fn get<T: DeserializeOwned>(
        self,
        field: &'static str,
        expected: &str,
    ) -> Result<Option<T>, ConfigError> {
        let parse = |value| T::deserialize(value).map_err(|_| invalid(field, value, expected));
        self.value(field).map(parse).transpose()
    }

    fn flag(self, field: &'static str) -> Result<Option<bool>, ConfigError> {
        self.get(field, "true or false")
    }

    fn positive(self, field: &'static str) -> Result<Option<f64>, ConfigError> {
        let expected = "a positive number";
        match self.get::<f64>(field, expected)? {
            Some(value) if value <= 0.0 || !(value as f32).is_normal() => {
                Err(invalid(field, value, expected))
            }
            value => Ok(value),
        }
    }

    fn optional_size(self, field: &'static str, max: usize) -> Result<Option<usize>, ConfigError> {
        self.get(field, "a whole number")?.map(|size| check_size(field, size, max)).transpose()
    }

    fn size(self, field: &'static str, max: usize) -> Result<usize, ConfigError> {
        self.optional_size(field, max)?.ok_or(ConfigError::Missing(field))
    }
}
