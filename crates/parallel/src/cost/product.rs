//! What a model tells the planner of its layers.

/// One matrix product of a layer. The ranks divide its outputs, and then gather them.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Product {
    /// The rows of the matrix.
    pub outputs: usize,
    /// Its columns.
    pub inputs: usize,
    /// Whether the outputs belong to attention's heads, and so stay in their head group.
    pub by_heads: bool,
    /// Whether only another product takes the outputs, so that they travel as it rounds them.
    pub feeds_product: bool,
    /// The matrices of this shape that make one result together, as a gate and its partner do.
    pub matrices: usize,
    /// In a mixture, the experts that each have those matrices. Otherwise 1.
    pub experts: usize,
    /// The experts that one token goes to.
    pub active: usize,
    /// The results that a token has when they are gathered: one for each of its experts, or their sum.
    pub results: usize,
    /// The bytes of one weight, if they are not what [`ModelWork::weights`](super::ModelWork) says.
    pub weight_bytes: Option<f64>,
}

impl Product {
    /// One matrix, whose outputs are gathered.
    pub const fn new(outputs: usize, inputs: usize) -> Self {
        Self {
            outputs,
            inputs,
            by_heads: false,
            feeds_product: false,
            matrices: 1,
            experts: 1,
            active: 1,
            results: 1,
            weight_bytes: None,
        }
    }

    /// The values that are gathered for each token.
    pub const fn width(&self) -> usize {
        self.outputs.saturating_mul(self.results)
    }

    /// The experts that so many tokens go to between them, if the router is even.
    pub(super) fn experts_read(&self, tokens: f64) -> f64 {
        let experts = self.experts as f64;
        experts * (1.0 - (1.0 - self.active as f64 / experts).powf(tokens))
    }
}
