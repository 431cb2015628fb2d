//! `config.json`, as `transformers` 4 and 5 write and read it.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{
    ARCHITECTURES, Architecture, Config, ConfigError, Experts, MAX_CONTEXT, MAX_COUNT, MAX_WIDTH,
    Mixture, Multipliers, Rope, SUPPORTED, check_size, invalid, unsupported,
};

/// What `transformers` takes for Qwen's sliding window, and for the layers that go without it.
const DEFAULT_WINDOW: usize = 4096;
const DEFAULT_FULL_LAYERS: usize = 28;

/// Absent fields mean what they mean to `transformers`, but the main sizes must be given.
pub(super) fn parse(fields: Fields<'_>) -> Result<Config, ConfigError> {
    let architecture = architecture(fields)?;
    refuse_other_features(fields, architecture)?;
    let hidden = fields.size("hidden_size", MAX_WIDTH)?;
    let heads = fields.size("num_attention_heads", MAX_COUNT)?;
    let head_dim = fields.optional_size("head_dim", MAX_COUNT)?;
    let positions = fields.optional_size("max_position_embeddings", MAX_CONTEXT)?;
    let positions = positions.unwrap_or(architecture.default_positions);
    let rope = Rope::parse(fields, positions, architecture)?;
    let config = Config {
        vocabulary: fields.size("vocab_size", MAX_WIDTH)?,
        hidden,
        intermediate: fields.size("intermediate_size", MAX_WIDTH)?,
        layers: fields.size("num_hidden_layers", MAX_COUNT)?,
        heads,
        kv_heads: fields.optional_size("num_key_value_heads", MAX_COUNT)?.unwrap_or(heads),
        head_dim: head_dim.or(architecture.default_head_dim).unwrap_or(hidden / heads),
        context: rope.context(positions),
        norm_epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        tied_embeddings: fields.flag("tie_word_embeddings")?.unwrap_or(false),
        head_norms: architecture.head_norms,
        qkv_bias: architecture.qkv_bias,
        rope,
        experts: architecture.mixture.map(|mixture| experts(fields, mixture)).transpose()?,
        multipliers: multipliers(fields, architecture)?,
    };
    config.check()?;
    refuse_windows(fields, &config)?;
    if !architecture.switches_window {
        // Llama's attention ignores these, but the cache of `generate` drops older keys by them.
        for field in ["sliding_window", "attention_chunk_size"] {
            if fields.value(field).and_then(Value::as_u64).is_some_and(|n| n < positions as u64) {
                tracing::warn!("the model's `{field}` is not applied");
            }
        }
    }
    if fields.value("auto_map").is_some() {
        tracing::warn!("the model's own code, in `auto_map`, is not run");
    }
    Ok(config)
}

fn experts(fields: Fields<'_>, mixture: Mixture) -> Result<Experts, ConfigError> {
    // `transformers` 5 writes the second name, also for Qwen3.
    let count = match fields.optional_size("num_local_experts", MAX_COUNT)? {
        Some(count) => count,
        None => fields.size("num_experts", MAX_COUNT)?,
    };
    let active = fields.size("num_experts_per_tok", MAX_COUNT)?;
    if mixture == Mixture::Granite {
        return Ok(Experts::new(count, active, fields.size("intermediate_size", MAX_WIDTH)?));
    }
    let step = fields.optional_size("decoder_sparse_step", MAX_COUNT)?.unwrap_or(1);
    let listed: Vec<usize> = fields.get("mlp_only_layers", "a list of layers")?.unwrap_or_default();
    let is_dense = |layer: &usize| listed.contains(layer) || !(layer + 1).is_multiple_of(step);
    Ok(Experts {
        normalised: fields.flag("norm_topk_prob")?.unwrap_or(false),
        dense_layers: (0..fields.size("num_hidden_layers", MAX_COUNT)?).filter(is_dense).collect(),
        ..Experts::new(count, active, fields.size("moe_intermediate_size", MAX_WIDTH)?)
    })
}

fn multipliers(
    fields: Fields<'_>,
    architecture: &Architecture,
) -> Result<Multipliers, ConfigError> {
    if architecture.mixture != Some(Mixture::Granite) {
        return Ok(Multipliers::default());
    }
    let number = |field| Ok::<_, ConfigError>(fields.positive(field)?.unwrap_or(1.0) as f32);
    Ok(Multipliers {
        embedding: number("embedding_multiplier")?,
        attention: Some(number("attention_multiplier")?),
        residual: number("residual_multiplier")?,
        logits: number("logits_scaling")?.recip(),
    })
}

fn architecture(fields: Fields<'_>) -> Result<&'static Architecture, ConfigError> {
    let model_type: Option<String> = fields.get("model_type", "a name")?;
    let classes: Option<Vec<String>> = fields.get("architectures", "a list of names")?;
    let class = classes.and_then(|names| names.into_iter().next());
    let what = match (&model_type, &class) {
        (None, None) => return Err(ConfigError::Missing("model_type")),
        (Some(name), None) | (None, Some(name)) => format!("the architecture `{name}`"),
        (Some(kind), Some(name)) => format!("the architecture `{name}` (model type `{kind}`)"),
    };
    let matches = |known: &&Architecture| {
        let head = class.as_ref().map(|class| class.strip_prefix(known.class));
        model_type.as_ref().is_none_or(|name| name == known.model_type)
            && matches!(head, None | Some(Some("ForCausalLM" | "Model")))
    };
    ARCHITECTURES.iter().find(matches).ok_or_else(|| unsupported(what, SUPPORTED))
}

/// Refuses what would load without complaint and then give wrong results.
fn refuse_other_features(
    fields: Fields<'_>,
    architecture: &Architecture,
) -> Result<(), ConfigError> {
    if let Some(quantisation) = fields.value("quantization_config").or(fields.value("quantization"))
    {
        let method = quantisation["quant_method"].as_str().unwrap_or("quantization_config");
        let supported = "use a GGUF file, or the ordinary checkpoint";
        return Err(unsupported(format!("the quantisation `{method}`"), supported));
    }
    // Qwen2 has its three biases whatever these say.
    for field in ["attention_bias", "mlp_bias"].into_iter().filter(|_| !architecture.qkv_bias) {
        if fields.flag(field)? == Some(true) {
            return Err(unsupported(format!("`{field}`"), "it must be false"));
        }
    }
    if fields.flag("is_causal")? == Some(false) {
        return Err(unsupported("attention both ways, by `is_causal`,".into(), "it must be true"));
    }
    let is_dense = architecture.mixture.is_none();
    for field in ["num_experts", "num_local_experts"].into_iter().filter(|_| is_dense) {
        if fields.value(field).is_some_and(|experts| experts != 0) {
            let what = format!("a mixture of experts, `{field}`,");
            return Err(unsupported(what, "this architecture is dense"));
        }
    }
    if fields.value("per_layer_config").is_some_and(|layers| *layers != Value::Object(Map::new())) {
        return Err(unsupported("`per_layer_config`".into(), "all layers must be alike"));
    }
    if fields.value("transformers_weights").is_some() {
        let supported = "name the weights model.safetensors, and remove the field";
        return Err(unsupported("`transformers_weights`".into(), supported));
    }
    match fields.get::<String>("hidden_act", "a name")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(unsupported(format!("the activation `{other}`"), "only `silu` is")),
    }
}

/// Many files turn a window on that no layer has, or that is as long as the context.
fn refuse_windows(fields: Fields<'_>, config: &Config) -> Result<(), ConfigError> {
    let layer_types: Option<Vec<String>> = fields.get("layer_types", "a list of names")?;
    if let Some(kind) = layer_types.iter().flatten().find(|&kind| kind != "full_attention") {
        return Err(unsupported(format!("the layer type `{kind}`"), "only `full_attention` is"));
    }
    if layer_types.is_some() || fields.flag("use_sliding_window")? != Some(true) {
        return Ok(());
    }
    let window = match fields.0.contains_key("sliding_window") {
        true => fields.get("sliding_window", "a whole number")?,
        false => Some(DEFAULT_WINDOW),
    };
    let full_layers = fields.get("max_window_layers", "a whole number")?;
    // A mixture has its window in every layer.
    if window.is_some_and(|window| window < config.context)
        && (config.experts.is_some() || full_layers.unwrap_or(DEFAULT_FULL_LAYERS) < config.layers)
    {
        return Err(unsupported("`use_sliding_window`".into(), "it must be false"));
    }
    Ok(())
}

/// A JSON object whose errors name the field. `null` counts as absent.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub(super) &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub(super) fn value(self, field: &str) -> Option<&'a Value> {
        self.0.get(field).filter(|value| !value.is_null())
    }

    pub(super) fn get<T: DeserializeOwned>(
        self,
        field: &'static str,
        expected: &str,
    ) -> Result<Option<T>, ConfigError> {
        let parse = |value| T::deserialize(value).map_err(|_| invalid(field, value, expected));
        self.value(field).map(parse).transpose()
    }

    pub(super) fn flag(self, field: &'static str) -> Result<Option<bool>, ConfigError> {
        self.get(field, "true or false")
    }

    pub(super) fn positive(self, field: &'static str) -> Result<Option<f64>, ConfigError> {
        let expected = "a positive number";
        match self.get::<f64>(field, expected)? {
            Some(value) if value <= 0.0 || !(value as f32).is_normal() => {
                Err(invalid(field, value, expected))
            }
            value => Ok(value),
        }
    }

    pub(super) fn optional_size(
        self,
        field: &'static str,
        max: usize,
    ) -> Result<Option<usize>, ConfigError> {
        self.get(field, "a whole number")?.map(|size| check_size(field, size, max)).transpose()
    }

    pub(super) fn size(self, field: &'static str, max: usize) -> Result<usize, ConfigError> {
        self.optional_size(field, max)?.ok_or(ConfigError::Missing(field))
    }
}
