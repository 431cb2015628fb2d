//! The frequencies of the rotary embedding.
//!
//! They are computed in f32, step for step as `transformers` does: at position 40,000 the last bit
//! of a frequency turns its angle by 0.002, so a more exact value would agree less. Powers and
//! logarithms come from `libm`, because the platform's differ from one system to the next.

use std::f64::consts::TAU;
use std::fmt;
use std::str::FromStr;

use serde_json::Map;

use super::{ConfigError, Fields, MAX_CONTEXT, invalid, unsupported};

/// A rotary embedding: a base, and perhaps a scaling that lengthens the context.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rope {
    base: f64,
    scaling: Scaling,
}

/// Both scalings slow by `factor` the pairs that turn few times in the `original` context, leave
/// alone those that turn many times, and blend between.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Scaling {
    None,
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

    pub(super) fn rescaled(&self, scaling: RopeScaling, context: usize) -> Self {
        let RopeScaling { factor, original } = scaling;
        let original = original.unwrap_or(match self.scaling {
            Scaling::None => context,
            Scaling::Yarn { original, .. } | Scaling::Llama3 { original, .. } => original,
        });
        let (turns, attention_factor) = (YARN_TURNS, yarn_magnitude(factor, 1.0));
        let scaling = Scaling::Yarn { factor, original, turns, truncate: true, attention_factor };
        Self { base: self.base, scaling }
    }

    pub(super) fn parse(config: Fields<'_>, positions: usize) -> Result<Self, ConfigError> {
        // Version 4's `rope_scaling` wins, since people add it by hand to version 5's files.
        let mut parameters = Map::new();
        for field in ["rope_theta", "partial_rotary_factor"] {
            parameters.extend(config.value(field).map(|value| (field.into(), value.clone())));
        }
        for field in ["rope_parameters", "rope_scaling"] {
            let mut more: Map<_, _> = config.get(field, "an object")?.unwrap_or_default();
            if let Some(kind) = more.remove("type") {
                more.entry("rope_type").or_insert(kind);
            }
            parameters.extend(more);
        }
        let fields = Fields(&parameters);
        let base = fields.positive("rope_theta")?.ok_or(ConfigError::Missing("rope_theta"))?;
        if base <= 1.0 {
            return Err(invalid("rope_theta", base, "above 1"));
        }
        if fields.positive("partial_rotary_factor")?.is_some_and(|part| part != 1.0) {
            return Err(unsupported("`partial_rotary_factor`".into(), "it must be 1"));
        }
        Ok(Self { base, scaling: Scaling::parse(fields, positions)? })
    }
}

impl Scaling {
    fn parse(fields: Fields<'_>, positions: usize) -> Result<Self, ConfigError> {
        let required = |field| fields.positive(field)?.ok_or(ConfigError::Missing(field));
        let original = fields.optional_size("original_max_position_embeddings", MAX_CONTEXT)?;
        let original = original.unwrap_or(positions);
        match fields.get::<String>("rope_type", "a name")?.as_deref() {
            None if fields.value("factor").is_some() => Err(ConfigError::Missing("rope_type")),
            None | Some("default") => Ok(Self::None),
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
                format!("the RoPE type `{other}`"),
                "only `default`, `yarn` and `llama3` are",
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
