//! What sets a mixture of experts apart from a dense model.

use super::{ConfigError, MAX_COUNT, MAX_WIDTH, check_size, invalid};

/// The most experts in all layers together: five times those of Qwen3-235B-A22B. Each has three
/// tensors to keep track of.
const MAX_EXPERTS: usize = 1 << 16;

/// A mixture of experts: in a sparse layer, a router sends each token to a few of many small
/// feed-forward blocks.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Experts {
    /// The experts of a layer.
    pub count: usize,
    /// Those that each token goes to.
    pub active: usize,
    /// The width inside an expert.
    pub intermediate: usize,
    /// Whether the weights of a token's experts add up to 1.
    pub normalised: bool,
    /// The layers that have one ordinary feed-forward block instead.
    pub dense_layers: Vec<usize>,
}

impl Experts {
    /// Normalised experts in every layer.
    pub const fn new(count: usize, active: usize, intermediate: usize) -> Self {
        Self { count, active, intermediate, normalised: true, dense_layers: Vec::new() }
    }

    pub(super) fn check(&self, layers: usize) -> Result<(), ConfigError> {
        check_size("num_experts", self.count, MAX_COUNT.min(MAX_EXPERTS / layers))?;
        check_size("num_experts_per_tok", self.active, self.count)?;
        check_size("moe_intermediate_size", self.intermediate, MAX_WIDTH).map(drop)
    }
}

/// Granite's four constants. By default they change nothing.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Multipliers {
    /// Of the embeddings.
    pub embedding: f32,
    /// Of attention's scores, in place of `1/√head_dim`.
    pub attention: Option<f32>,
    /// Of what each block adds to the residual stream.
    pub residual: f32,
    /// Of the logits.
    pub logits: f32,
}

impl Default for Multipliers {
    fn default() -> Self {
        Self { embedding: 1.0, attention: None, residual: 1.0, logits: 1.0 }
    }
}

impl Multipliers {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let all = [
            ("embedding_multiplier", self.embedding),
            ("attention_multiplier", self.attention.unwrap_or(1.0)),
            ("residual_multiplier", self.residual),
            ("logits_scaling", self.logits.recip()),
        ];
        match all.into_iter().find(|(_, value)| !(value.is_normal() && *value > 0.0)) {
            Some((field, value)) => Err(invalid(field, value, "a positive number")),
            None => Ok(()),
        }
    }
}
