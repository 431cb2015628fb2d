//! The frequencies of the rotary embedding.
//!
//! They are computed in f32, step for step as `transformers` does: at position 40,000 the last bit
//! of a frequency turns its angle by 0.002, so a more exact value would agree less. Powers and
//! logarithms come from `libm`, because the platform's differ from one system to the next.

use std::f64::consts::TAU;
use std::fmt;
use std::str::FromStr;

use serde_json::{Map, Value};

use super::json::Fields;
use super::{Architecture, ConfigError, MAX_CONTEXT, invalid, unsupported};

/// The base of the first Llamas, whose files do not state it.
const DEFAULT_BASE: f64 = 10_000.0;

/// The parameters of every scaling, which may also stand at the top level.
const COMMON: [&str; 2] = ["rope_theta", "partial_rotary_factor"];
const ORIGINAL: &str = "original_max_position_embeddings";

/// A rotary embedding: a base, and perhaps a scaling that lengthens the context.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rope {
    base: f64,
    scaling: Scaling,
}

/// YaRN and Llama 3 slow by `factor` the pairs that turn few times in the `original` context, leave
/// alone those that turn many times, and blend between.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Yarn { factor: f64, original: usize, turns: Turns, truncate: bool, attention_factor: f64 },
    Llama3 { factor: f64, original: usize, turns: Turns },
}

/// Where the blend starts and ends, in turns over the original context.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Turns {
    few: f64,
    many: f64,
}

const YARN_TURNS: Turns = Turns { few: 1.0, many: 32.0 };

impl Rope {
    /// The plain embedding, whose pair `i` turns `base^(-2i / head_dim)` radians a position.
    pub const fn new(base: f64) -> Self {
        Self { base, scaling: Scaling::None }
    }

    /// Radians a position, for each of the `head_dim / 2` pairs.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        (0..head_dim / 2).map(|pair| self.frequency(pair, head_dim)).collect()
    }

    /// What the sines and cosines are multiplied by.
    pub fn attention_factor(&self) -> f32 {
        match self.scaling {
            Scaling::Yarn { attention_factor, .. } => attention_factor as f32,
            _ => 1.0,
        }
    }

    fn frequency(&self, pair: usize, head_dim: usize) -> f32 {
        let exponent = (2 * pair) as f32 / head_dim as f32;
        // Through f64, the power of the two f32 values is rounded once.
        let period = libm::pow((self.base as f32).into(), exponent.into()) as f32;
        let plain = 1.0 / period;
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor as f32,
            Scaling::Yarn { factor, original, turns, truncate, .. } => {
                let pair_with = |turns: f64| {
                    head_dim as f64 * libm::log(original as f64 / (turns * TAU))
                        / (2.0 * libm::log(self.base))
                };
                let (low, high) = (pair_with(turns.many), pair_with(turns.few));
                let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(head_dim as f64 - 1.0));
                let span = if low == high { 0.001 } else { high - low };
                let kept = 1.0 - ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0);
                1.0 / (factor as f32 * period) * (1.0 - kept) + plain * kept
            }
            Scaling::Llama3 { factor, original, turns } => {
                let wavelength = 1.0 / plain * TAU as f32;
                let turned = 1.0 / wavelength * original as f32;
                let kept = (turned - turns.few as f32) / (turns.many - turns.few) as f32;
                let kept = kept.clamp(0.0, 1.0);
                (1.0 - kept) * plain / factor as f32 + kept * plain
            }
        }
    }

    /// Numbers that are each in their range can still overflow together.
    pub(super) fn check(&self, head_dim: usize, context: usize) -> Result<(), ConfigError> {
        let last_angles = self.frequencies(head_dim).into_iter().map(|f| f * context as f32);
        match last_angles.chain([self.attention_factor()]).find(|value| !value.is_finite()) {
            Some(_) => Err(invalid("rope_parameters", "out of range", "such that RoPE is finite")),
            None => Ok(()),
        }
    }

    /// Qwen3's advice for YaRN leaves `max_position_embeddings` at its unscaled value.
    pub(super) fn context(&self, positions: usize) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, original, .. } => {
                ((factor * original as f64) as usize).clamp(positions, MAX_CONTEXT)
            }
            _ => positions,
        }
    }

    pub(super) fn rescaled(
        &self,
        scaling: RopeScaling,
        context: usize,
    ) -> Result<Self, ConfigError> {
        let RopeScaling { factor, original } = scaling;
        let original = original.unwrap_or(match self.scaling {
            Scaling::None => context,
            Scaling::Yarn { original, .. } => original,
            Scaling::Linear { .. } => return Err(not_rescalable("linear")),
            Scaling::Llama3 { .. } => return Err(not_rescalable("llama3")),
        });
        let (turns, attention_factor) = (YARN_TURNS, yarn_magnitude(factor, 1.0));
        let scaling = Scaling::Yarn { factor, original, turns, truncate: true, attention_factor };
        Ok(Self { base: self.base, scaling })
    }

    pub(super) fn parse(
        config: Fields<'_>,
        positions: usize,
        architecture: &Architecture,
    ) -> Result<Self, ConfigError> {
        let parameters = parameters(config)?;
        let fields = Fields(&parameters);
        let base = fields.positive("rope_theta")?.unwrap_or_else(|| {
            if !architecture.may_omit_theta {
                tracing::warn!("the model does not give its `rope_theta`: using {DEFAULT_BASE}");
            }
            DEFAULT_BASE
        });
        if base <= 1.0 {
            return Err(invalid("rope_theta", base, "above 1"));
        }
        if fields.positive("partial_rotary_factor")?.is_some_and(|part| part != 1.0) {
            return Err(unsupported("`partial_rotary_factor`".into(), "it must be 1"));
        }
        // A length at the top level wins over one among the parameters.
        let own = |fields: Fields<'_>| fields.optional_size(ORIGINAL, MAX_CONTEXT);
        let original = own(config)?.or(own(fields)?).unwrap_or(positions);
        let scaling = Scaling::parse(fields, positions, original)?;
        for (key, _) in
            parameters.iter().filter(|(key, value)| !value.is_null() && !scaling.reads(key, fields))
        {
            tracing::warn!("the model's RoPE parameter `{}` is not applied", key.escape_debug());
        }
        Ok(Self { base, scaling })
    }
}

/// RoPE's parameters from every place that may have them.
fn parameters(config: Fields<'_>) -> Result<Map<String, Value>, ConfigError> {
    let mut parameters = Map::new();
    for field in COMMON {
        parameters.extend(config.value(field).map(|value| (field.into(), value.clone())));
    }
    for field in ["rope_parameters", "rope_scaling"] {
        let mut more: Map<_, _> = config.get(field, "an object")?.unwrap_or_default();
        if more.contains_key("full_attention") {
            return Err(unsupported(format!("`{field}` by layer type"), "give one set for all"));
        }
        if let Some(kind) = more.remove("type") {
            more.entry("rope_type").or_insert(kind);
        }
        // Version 4's `rope_scaling` wins, since people add it by hand to version 5's files.
        if !more.is_empty() {
            parameters.retain(|key, _| COMMON.contains(&key.as_str()));
        }
        parameters.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
    }
    Ok(parameters)
}

pub(crate) fn not_rescalable(kind: &str) -> ConfigError {
    let what = format!("YaRN in place of the model's own `{kind}` RoPE scaling");
    unsupported(what, "the model was trained with that")
}

impl Scaling {
    fn reads(&self, key: &str, fields: Fields<'_>) -> bool {
        let own: &[&str] = match self {
            Self::None if fields.value("rope_type").is_some_and(|kind| kind == "dynamic") => {
                &["factor"]
            }
            Self::None => &[],
            Self::Linear { .. } => &["factor"],
            Self::Yarn { .. } => &[
                "factor",
                "attention_factor",
                "beta_fast",
                "beta_slow",
                "mscale",
                "mscale_all_dim",
                "truncate",
            ],
            Self::Llama3 { .. } => &["factor", "low_freq_factor", "high_freq_factor"],
        };
        [own, &COMMON, &["rope_type", ORIGINAL]].iter().any(|keys| keys.contains(&key))
    }

    fn parse(fields: Fields<'_>, positions: usize, original: usize) -> Result<Self, ConfigError> {
        let required = |field| fields.positive(field)?.ok_or(ConfigError::Missing(field));
        match fields.get::<String>("rope_type", "a name")?.as_deref() {
            None if fields.value("factor").is_some() => Err(ConfigError::Missing("rope_type")),
            // The dynamic scaling starts only past `positions`, where our context ends.
            None | Some("default" | "dynamic") => Ok(Self::None),
            Some("linear") => Ok(Self::Linear { factor: required("factor")? }),
            Some("yarn") => {
                let factor = fields.positive("factor")?;
                let factor = factor.unwrap_or(positions as f64 / original as f64);
                let weight = |field| fields.get::<f64>(field, "a number");
                let magnitude = match (weight("mscale")?, weight("mscale_all_dim")?) {
                    (Some(own), Some(all)) if own > 0.0 && all > 0.0 => {
                        yarn_magnitude(factor, own) / yarn_magnitude(factor, all)
                    }
                    _ => yarn_magnitude(factor, 1.0),
                };
                Ok(Self::Yarn {
                    factor,
                    original,
                    turns: Turns {
                        few: fields.positive("beta_slow")?.unwrap_or(YARN_TURNS.few),
                        many: fields.positive("beta_fast")?.unwrap_or(YARN_TURNS.many),
                    },
                    truncate: fields.flag("truncate")?.unwrap_or(true),
                    attention_factor: fields.positive("attention_factor")?.unwrap_or(magnitude),
                })
            }
            Some("llama3") => {
                let (few, many) = (required("low_freq_factor")?, required("high_freq_factor")?);
                if many <= few {
                    return Err(invalid("high_freq_factor", many, "above `low_freq_factor`"));
                }
                let turns = Turns { few, many };
                Ok(Self::Llama3 { factor: required("factor")?, original, turns })
            }
            Some(other) => Err(unsupported(
                format!("the RoPE type `{}`", other.escape_debug()),
                "only `default`, `linear`, `dynamic`, `yarn` and `llama3` are",
            )),
        }
    }
}

fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
    0.1 * weight * libm::log(factor.max(1.0)) + 1.0
}

/// A scaling to use in place of a model's own, parsed from `yarn:FACTOR`, or from
/// `yarn:FACTOR:ORIGINAL` to give the length that the model was trained on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RopeScaling {
    factor: f64,
    original: Option<usize>,
}

impl FromStr for RopeScaling {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let parse = || {
            let mut numbers = text.strip_prefix("yarn:")?.splitn(2, ':');
            let factor = numbers.next()?.parse().ok().filter(|f| (1.0..=1e6).contains(f))?;
            let original = numbers.next().map(str::parse).transpose().ok()?;
            original
                .is_none_or(|len| (1..=MAX_CONTEXT).contains(&len))
                .then_some(Self { factor, original })
        };
        let expected = "yarn:FACTOR or yarn:FACTOR:ORIGINAL, with a factor of at least 1";
        parse().ok_or_else(|| invalid("rope_scaling", text, expected))
    }
}

impl fmt::Display for RopeScaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "yarn:{}", self.factor)?;
        self.original.map_or(Ok(()), |original| write!(f, ":{original}"))
    }
}
