//! What a decoder layer is made of. The loader, the buffers and the planner all read it from here.

use std::ops::Range;

use headspan_parallel::Partition;
use headspan_parallel::cost::Product;

use crate::{Checkpoint, Config, Result};

/// A layer with matrices as `M` and vectors as `V`: first described, and then loaded.
pub(crate) struct Layer<M = Projection, V = Vector> {
    pub(crate) attention_norm: V,
    /// Q, K and V are stacked, so that they are one product unless their types differ.
    pub(crate) qkv: Vec<M>,
    pub(crate) qkv_bias: Option<V>,
    /// Of each query head, and of each key head.
    pub(crate) head_norms: Option<[V; 2]>,
    pub(crate) attention_output: M,
    pub(crate) mlp_norm: V,
    pub(crate) gate: M,
    pub(crate) up: M,
    pub(crate) down: M,
}

/// A matrix: the rows of one or more of a checkpoint's tensors, stacked.
#[derive(Clone)]
pub(crate) struct Projection {
    /// Each one's name within its layer, and its rows.
    pub(crate) tensors: Vec<(&'static str, usize)>,
    pub(crate) inputs: usize,
    /// The KV heads, if a rank holds the rows of whole heads and keeps their outputs to itself.
    pub(crate) kv_heads: Option<usize>,
}

/// Weights that a device holds as plain f32.
pub(crate) enum Vector {
    /// The gains of a norm.
    Gains { name: &'static str, len: usize },
    /// One for each row of a projection.
    Bias(Projection),
}

impl Layer {
    pub(crate) fn of(config: &Config) -> Self {
        let Config { hidden, intermediate, heads, kv_heads, head_dim, .. } = *config;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let qkv = Projection {
            tensors: vec![
                ("self_attn.q_proj", queries),
                ("self_attn.k_proj", keys),
                ("self_attn.v_proj", keys),
            ],
            inputs: hidden,
            kv_heads: Some(kv_heads),
        };
        Self {
            attention_norm: Vector::Gains { name: "input_layernorm", len: hidden },
            qkv_bias: config.qkv_bias.then(|| Vector::Bias(qkv.clone())),
            qkv: vec![qkv],
            head_norms: config.head_norms.then(|| {
                ["self_attn.q_norm", "self_attn.k_norm"]
                    .map(|name| Vector::Gains { name, len: head_dim })
            }),
            attention_output: Projection::new("self_attn.o_proj", hidden, queries),
            mlp_norm: Vector::Gains { name: "post_attention_layernorm", len: hidden },
            gate: Projection::new("mlp.gate_proj", intermediate, hidden),
            up: Projection::new("mlp.up_proj", intermediate, hidden),
            down: Projection::new("mlp.down_proj", hidden, intermediate),
        }
    }

    /// The same layer, with each matrix and each vector replaced.
    pub(crate) fn try_map<M, V>(
        &self,
        mut matrix: impl FnMut(&Projection) -> Result<M>,
        mut vector: impl FnMut(&Vector) -> Result<V>,
    ) -> Result<Layer<M, V>> {
        Ok(Layer {
            attention_norm: vector(&self.attention_norm)?,
            qkv: self.qkv.iter().map(&mut matrix).collect::<Result<_>>()?,
            qkv_bias: self.qkv_bias.as_ref().map(&mut vector).transpose()?,
            head_norms: match &self.head_norms {
                Some([query, key]) => Some([vector(query)?, vector(key)?]),
                None => None,
            },
            attention_output: matrix(&self.attention_output)?,
            mlp_norm: vector(&self.mlp_norm)?,
            gate: matrix(&self.gate)?,
            up: matrix(&self.up)?,
            down: matrix(&self.down)?,
        })
    }

    /// Its tensors' names within a layer, and their shapes.
    pub(crate) fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let (mut matrices, mut vectors) = (Vec::new(), Vec::new());
        let on_matrix = |projection: &Projection| {
            for &(name, rows) in &projection.tensors {
                matrices.push((format!("{name}.weight"), vec![rows, projection.inputs]));
            }
            Ok(())
        };
        let on_vector = |vector: &Vector| {
            vectors.extend(vector.tensors().into_iter().map(|(name, len)| (name, vec![len])));
            Ok(())
        };
        self.try_map(on_matrix, on_vector).expect("listing cannot fail");
        [matrices, vectors].concat()
    }
}

impl Vector {
    /// Its tensors' names within a layer, and their lengths.
    pub(crate) fn tensors(&self) -> Vec<(String, usize)> {
        match self {
            Self::Gains { name, len } => vec![(format!("{name}.weight"), *len)],
            Self::Bias(of) => {
                of.tensors.iter().map(|(name, len)| (format!("{name}.bias"), *len)).collect()
            }
        }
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

    /// One projection for each run of its tensors that have one `kind`.
    pub(crate) fn runs<K: PartialEq>(&self, kind: impl Fn(&str, usize) -> K) -> Vec<Self> {
        let runs = self.tensors.chunk_by(|a, b| kind(a.0, a.1) == kind(b.0, b.1));
        runs.map(|tensors| Self { tensors: tensors.into(), ..*self }).collect()
    }

    /// Its stored bytes for each weight, over all layers. `None` if a tensor is wrong.
    fn weight_bytes(&self, checkpoint: &Checkpoint) -> Option<f64> {
        let (mut bytes, mut weights) = (0.0, 0.0);
        for layer in 0..checkpoint.config().layers {
            for &(name, rows) in &self.tensors {
                let name = format!("layers.{layer}.{name}.weight");
                let tensor = checkpoint.tensor(&name, &[rows, self.inputs]).ok()?;
                bytes += rows as f64 * tensor.row_bytes() as f64;
                weights += rows as f64 * self.inputs as f64;
            }
        }
        Some(bytes / weights)
    }

    fn product(&self) -> Product {
        let mut product =
            Product::new(self.tensors.iter().map(|(_, rows)| rows).sum(), self.inputs);
        product.by_heads = self.kv_heads.is_some();
        product
    }
}

impl Layer {
    fn products(&self, weight_bytes: impl Fn(&Projection) -> Option<f64>) -> Vec<Product> {
        let Self { qkv, attention_output, gate, up, down, .. } = self;
        let product = |projection: &Projection| {
            let mut product = projection.product();
            product.weight_bytes = weight_bytes(projection);
            product
        };
        // The gate and the up projection have one shape, and give one result.
        let mut gated = product(gate);
        gated.matrices = 2;
        gated.weight_bytes = gated.weight_bytes.zip(weight_bytes(up)).map(|(a, b)| a.midpoint(b));
        qkv.iter().map(product).chain([product(attention_output), gated, product(down)]).collect()
    }
}

impl Config {
    /// The matrix products of one layer, for the planner.
    pub fn products(&self) -> Vec<Product> {
        Layer::of(self).products(|_| None)
    }
}

impl Checkpoint {
    /// Like [`Config::products`], with the bytes that each one's weights are stored in.
    pub fn products(&self) -> Vec<Product> {
        Layer::of(self.config()).products(|projection| projection.weight_bytes(self))
    }
}
