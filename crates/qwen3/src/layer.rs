//! What a decoder layer is made of. The loader, the buffers and the planner all read it from here.

use std::ops::Range;

use headspan_parallel::Partition;
use headspan_parallel::cost::Product;

use crate::{Config, Result};

/// A layer with matrices as `M` and the gains of norms as `V`: first described, and then loaded.
pub(crate) struct Layer<M = Projection, V = Gains> {
    pub(crate) attention_norm: V,
    /// Q, K and V are stacked, so that they are one product.
    pub(crate) qkv: M,
    /// Of each query head, and of each key head.
    pub(crate) head_norms: Option<[V; 2]>,
    pub(crate) attention_output: M,
    pub(crate) mlp_norm: V,
    pub(crate) gate: M,
    pub(crate) up: M,
    pub(crate) down: M,
}

/// A matrix: the rows of one or more of a checkpoint's tensors, stacked.
pub(crate) struct Projection {
    /// Each one's name within its layer, and its rows.
    pub(crate) tensors: Vec<(&'static str, usize)>,
    pub(crate) inputs: usize,
    /// The KV heads, if a rank holds the rows of whole heads and keeps their outputs to itself.
    pub(crate) kv_heads: Option<usize>,
}

/// The gains of a norm.
pub(crate) struct Gains {
    pub(crate) name: &'static str,
    pub(crate) len: usize,
}

impl Layer {
    pub(crate) fn of(config: &Config) -> Self {
        let Config { hidden, intermediate, heads, kv_heads, head_dim, .. } = *config;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        Self {
            attention_norm: Gains { name: "input_layernorm", len: hidden },
            qkv: Projection {
                tensors: vec![
                    ("self_attn.q_proj", queries),
                    ("self_attn.k_proj", keys),
                    ("self_attn.v_proj", keys),
                ],
                inputs: hidden,
                kv_heads: Some(kv_heads),
            },
            head_norms: config.head_norms.then(|| {
                ["self_attn.q_norm", "self_attn.k_norm"].map(|name| Gains { name, len: head_dim })
            }),
            attention_output: Projection::new("self_attn.o_proj", hidden, queries),
            mlp_norm: Gains { name: "post_attention_layernorm", len: hidden },
            gate: Projection::new("mlp.gate_proj", intermediate, hidden),
            up: Projection::new("mlp.up_proj", intermediate, hidden),
            down: Projection::new("mlp.down_proj", hidden, intermediate),
        }
    }

    /// The same layer, with each matrix and each norm replaced.
    pub(crate) fn try_map<M, V>(
        &self,
        mut matrix: impl FnMut(&Projection) -> Result<M>,
        mut gains: impl FnMut(&Gains) -> Result<V>,
    ) -> Result<Layer<M, V>> {
        Ok(Layer {
            attention_norm: gains(&self.attention_norm)?,
            qkv: matrix(&self.qkv)?,
            head_norms: match &self.head_norms {
                Some([query, key]) => Some([gains(query)?, gains(key)?]),
                None => None,
            },
            attention_output: matrix(&self.attention_output)?,
            mlp_norm: gains(&self.mlp_norm)?,
            gate: matrix(&self.gate)?,
            up: matrix(&self.up)?,
            down: matrix(&self.down)?,
        })
    }
}

impl Projection {
    /// One tensor, of which a rank holds any run of rows.
    pub(crate) fn new(name: &'static str, outputs: usize, inputs: usize) -> Self {
        Self { tensors: vec![(name, outputs)], inputs, kv_heads: None }
    }

    /// The rows that a rank holds of one of its tensors, which has `rows`.
    pub(crate) fn held(&self, partition: &Partition, rank: usize, rows: usize) -> Range<usize> {
        let Some(kv_heads) = self.kv_heads else { return partition.held_rows(rank, rows) };
        let (held, per_head) = (partition.kv_heads(rank, kv_heads), rows / kv_heads);
        held.start * per_head..held.end * per_head
    }

    /// The outputs that a rank ends up with: those of its own heads, or else all, gathered.
    pub(crate) fn width(&self, partition: &Partition, rank: usize) -> usize {
        let width = |&(_, rows): &(_, usize)| match self.kv_heads {
            Some(_) => self.held(partition, rank, rows).len(),
            None => rows,
        };
        self.tensors.iter().map(width).sum()
    }

    fn product(&self) -> Product {
        let mut product =
            Product::new(self.tensors.iter().map(|(_, rows)| rows).sum(), self.inputs);
        product.by_heads = self.kv_heads.is_some();
        product
    }
}

impl Config {
    /// The matrix products of one layer, for the planner.
    pub fn products(&self) -> Vec<Product> {
        let Layer { qkv, attention_output, gate, down, .. } = Layer::of(self);
        // The gate and the up projection have one shape, and give one result.
        let mut gated = gate.product();
        gated.matrices = 2;
        vec![qkv.product(), attention_output.product(), gated, down.product()]
    }
}
