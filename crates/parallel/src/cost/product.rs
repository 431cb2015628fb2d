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
    /// The matrices of this shape that make one result together, as a gate and its partner do.
    pub matrices: usize,
    /// The bytes of one weight, if they are not what [`ModelWork::weights`](super::ModelWork) says.
    pub weight_bytes: Option<f64>,
}

impl Product {
    /// One matrix, whose outputs are gathered.
    pub const fn new(outputs: usize, inputs: usize) -> Self {
        Self { outputs, inputs, by_heads: false, matrices: 1, weight_bytes: None }
    }
}
