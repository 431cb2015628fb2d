//! A model's shape from the keys and tensors of a GGUF file.

use std::cell::RefCell;

use headspan_gguf::{Gguf, Metadata};
use serde_json::{Map, Value};

use super::json::Fields;
use super::{
    ARCHITECTURES, Architecture, Config, ConfigError, Experts, MAX_CONTEXT, MAX_COUNT, MAX_WIDTH,
    Mixture, Multipliers, Rope, SUPPORTED, check_size, invalid, unsupported,
};

/// Keys that change nothing, or that the tensors say too.
const HARMLESS: [&str; 4] =
    ["vocab_size", "expert_used_count", "pooling_type", "rope.scaling.finetuned"];

/// RoPE's numbers, with their names in `config.json`. A later row wins.
const ROPE_NUMBERS: [(&str, &str); 6] = [
    ("rope.freq_base", "rope_theta"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

pub(crate) fn architecture(gguf: &Gguf) -> Result<&'static Architecture, ConfigError> {
    let metadata = gguf.metadata();
    let name = metadata.string("general.architecture")?;
    let name = name.ok_or_else(|| metadata.missing("general.architecture"))?;
    let architecture = ARCHITECTURES.iter().find(|known| known.gguf_name == name);
    architecture.ok_or_else(|| {
        unsupported(format!("the architecture `{}`", name.escape_debug()), SUPPORTED)
    })
}

pub(super) fn parse(gguf: &Gguf) -> Result<Config, ConfigError> {
    let (metadata, architecture) = (gguf.metadata(), architecture(gguf)?);
    if let Some(kind) = metadata.string("general.type")?.filter(|&kind| kind != "model") {
        let what = format!("a GGUF file of the type `{}`", kind.escape_debug());
        return Err(unsupported(what, "only a whole model is"));
    }
    let keys = Keys {
        metadata,
        prefix: format!("{}.", architecture.gguf_name),
        used: RefCell::new(HARMLESS.into()),
    };
    if architecture.mixture.is_none()
        && keys.integer("expert_count")?.is_some_and(|experts| experts > 0)
    {
        let what = "a mixture of experts, `expert_count`,".into();
        return Err(unsupported(what, "this architecture is dense"));
    }

    let hidden = keys.size("embedding_length", MAX_WIDTH)?;
    let heads = keys.size("attention.head_count", MAX_COUNT)?;
    let head_dim = keys.optional_size("attention.key_length", MAX_COUNT)?.unwrap_or(hidden / heads);
    let positions = keys.size("context_length", MAX_CONTEXT)?;
    let rope = Rope::parse(Fields(&rope_fields(&keys)?), positions, architecture)?;
    let embeddings = gguf.tensor("token_embd.weight").and_then(|tensor| tensor.shape.first());
    let no_embeddings =
        || unsupported("a GGUF file without `token_embd.weight`".into(), "only a whole model is");
    let epsilon = "attention.layer_norm_rms_epsilon";
    let norm_epsilon = keys.float(epsilon)?.ok_or_else(|| keys.missing(epsilon))? as f32;
    if !(norm_epsilon.is_normal() && norm_epsilon > 0.0) {
        return Err(invalid(epsilon, norm_epsilon, "a positive number"));
    }
    let config = Config {
        vocabulary: *embeddings.ok_or_else(no_embeddings)?,
        hidden,
        intermediate: keys.size("feed_forward_length", MAX_WIDTH)?,
        layers: keys.size("block_count", MAX_COUNT)?,
        heads,
        kv_heads: keys.optional_size("attention.head_count_kv", MAX_COUNT)?.unwrap_or(heads),
        head_dim,
        context: rope.context(positions),
        norm_epsilon,
        tied_embeddings: gguf.tensor("output.weight").is_none(),
        head_norms: architecture.head_norms,
        qkv_bias: architecture.qkv_bias,
        rope,
        experts: architecture.mixture.map(|mixture| experts(&keys, mixture)).transpose()?,
        multipliers: multipliers(&keys, architecture)?,
    };
    config.check()?;
    refuse_other_features(&keys, &config)?;
    for key in keys.unused() {
        tracing::warn!("the model's `{key}` is not applied");
    }
    Ok(config)
}

fn experts(keys: &Keys<'_>, mixture: Mixture) -> Result<Experts, ConfigError> {
    let width = match mixture {
        Mixture::Qwen3 => "expert_feed_forward_length",
        Mixture::Granite => "feed_forward_length",
    };
    let (count, active) = ("expert_count", "expert_used_count");
    Ok(Experts::new(
        keys.size(count, MAX_COUNT)?,
        keys.size(active, MAX_COUNT)?,
        keys.size(width, MAX_WIDTH)?,
    ))
}

fn multipliers(keys: &Keys<'_>, architecture: &Architecture) -> Result<Multipliers, ConfigError> {
    if architecture.mixture != Some(Mixture::Granite) {
        return Ok(Multipliers::default());
    }
    // Writers store 0 for a number that is not set.
    let number = |key| keys.float(key).map(|number| number.filter(|&n| n != 0.0).map(|n| n as f32));
    Ok(Multipliers {
        embedding: number("embedding_scale")?.unwrap_or(1.0),
        attention: number("attention.scale")?,
        residual: number("residual_scale")?.unwrap_or(1.0),
        logits: number("logit_scale")?.map_or(1.0, f32::recip),
    })
}

/// Refuses what would load without complaint and then give wrong results.
fn refuse_other_features(keys: &Keys<'_>, config: &Config) -> Result<(), ConfigError> {
    for key in ["attention.value_length", "rope.dimension_count"] {
        if let Some(width) = keys.integer(key)?.filter(|&width| width != config.head_dim) {
            let what = format!("`{key}` of {width}, in heads of {},", config.head_dim);
            return Err(unsupported(what, "they must be equal"));
        }
    }
    if keys.metadata.flag(&keys.full("attention.causal"))? == Some(false) {
        let what = "attention both ways, by `attention.causal`,".into();
        return Err(unsupported(what, "it must be true"));
    }
    let scale = keys.float("attention.scale")?.filter(|&scale| scale != 0.0);
    if scale.is_some() && config.multipliers.attention.is_none() {
        return Err(unsupported("`attention.scale`".into(), "it must be absent"));
    }
    Ok(())
}

/// The RoPE keys as `config.json` would have them.
fn rope_fields(keys: &Keys<'_>) -> Result<Map<String, Value>, ConfigError> {
    let mut rope = Map::new();
    for (key, field) in ROPE_NUMBERS {
        match keys.float(key)? {
            // Writers store 0 for a number that is not set.
            None | Some(0.0) => {}
            Some(number) if number.is_finite() => _ = rope.insert(field.into(), number.into()),
            Some(number) => return Err(invalid(key, number, "a positive number")),
        }
    }
    let original = keys.integer("rope.scaling.original_context_length")?.filter(|&len| len > 0);
    rope.extend(original.map(|len| ("original_max_position_embeddings".into(), len.into())));
    let kind = match keys.metadata.string(&keys.full("rope.scaling.type"))? {
        None | Some("linear") if rope.contains_key("factor") => "linear",
        None | Some("linear" | "none") => "default",
        Some(other) => other,
    };
    rope.insert("rope_type".into(), kind.into());
    Ok(Map::from_iter([("rope_parameters".into(), rope.into())]))
}

/// The keys under the architecture's name, with a record of those that were asked for.
struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: String,
    used: RefCell<Vec<&'static str>>,
}

impl Keys<'_> {
    fn full(&self, key: &'static str) -> String {
        self.used.borrow_mut().push(key);
        format!("{}{key}", self.prefix)
    }

    fn unused(&self) -> impl Iterator<Item = &str> {
        let is_unused = |key: &str| !self.used.borrow().contains(&key);
        self.metadata
            .keys()
            .filter(move |key| key.strip_prefix(&self.prefix).is_some_and(is_unused))
    }

    fn missing(&self, key: &'static str) -> ConfigError {
        self.metadata.missing(&self.full(key)).into()
    }

    fn float(&self, key: &'static str) -> Result<Option<f64>, ConfigError> {
        Ok(self.metadata.float(&self.full(key))?)
    }

    fn integer(&self, key: &'static str) -> Result<Option<usize>, ConfigError> {
        Ok(self.metadata.integer(&self.full(key))?)
    }

    fn optional_size(&self, key: &'static str, max: usize) -> Result<Option<usize>, ConfigError> {
        self.integer(key)?.map(|size| check_size(key, size, max)).transpose()
    }

    fn size(&self, key: &'static str, max: usize) -> Result<usize, ConfigError> {
        self.optional_size(key, max)?.ok_or_else(|| self.missing(key))
    }
}
