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
    pub(crate) mlp: FeedForward<M>,
}

/// With a router, each of the other matrices stacks those of all the experts.
pub(crate) struct FeedForward<M = Projection> {
    pub(crate) router: Option<M>,
    pub(crate) gate: M,
    pub(crate) up: M,
    pub(crate) down: M,
}

pub(crate) const ROUTER: &str = "mlp.gate";

/// The name within a layer of one `part` of an expert, such as its `up_proj`.
pub(crate) fn expert_name(expert: usize, part: &str) -> String {
    format!("mlp.experts.{expert}.{part}")
}

/// A matrix: the rows of one or more of a checkpoint's tensors, stacked.
#[derive(Clone)]
pub(crate) struct Projection {
    /// Each one's name within its layer, and its rows.
    pub(crate) tensors: Vec<(String, usize)>,
    pub(crate) inputs: usize,
    pub(crate) division: Division,
}

/// Which rows of each of a projection's tensors a rank holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Division {
    /// Its share. The outputs are then gathered.
    Rows,
    /// The same, where each tensor is an expert and a token goes to only some.
    Experts,
    /// Those of its own among so many KV heads, whose outputs it keeps to itself.
    Heads(usize),
    /// All of them.
    Whole,
    /// None, since another stage of a pipeline uses them.
    Elsewhere,
}

/// Weights that a device holds as plain f32.
pub(crate) enum Vector {
    /// The gains of a norm.
    Gains { name: &'static str, len: usize },
    /// One for each row of a projection.
    Bias(Projection),
}

impl Layer {
    pub(crate) fn of(config: &Config, index: usize) -> Self {
        let Config { hidden, heads, kv_heads, head_dim, .. } = *config;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let qkv = Projection {
            tensors: vec![
                ("self_attn.q_proj".into(), queries),
                ("self_attn.k_proj".into(), keys),
                ("self_attn.v_proj".into(), keys),
            ],
            inputs: hidden,
            division: Division::Heads(kv_heads),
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
            mlp: FeedForward::of(config, index),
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
            mlp: FeedForward {
                router: self.mlp.router.as_ref().map(&mut matrix).transpose()?,
                gate: matrix(&self.mlp.gate)?,
                up: matrix(&self.mlp.up)?,
                down: matrix(&self.mlp.down)?,
            },
        })
    }

    /// Its tensors' names within a layer, and their shapes.
    pub(crate) fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let (mut matrices, mut vectors) = (Vec::new(), Vec::new());
        let on_matrix = |projection: &Projection| {
            for (name, rows) in &projection.tensors {
                matrices.push((format!("{name}.weight"), vec![*rows, projection.inputs]));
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

impl FeedForward {
    fn of(config: &Config, layer: usize) -> Self {
        let (hidden, experts) = (config.hidden, config.experts_of(layer));
        let width = experts.map_or(config.intermediate, |experts| experts.intermediate);
        let projection = |part, outputs, inputs| match experts {
            None => Projection::new(&format!("mlp.{part}"), outputs, inputs),
            Some(experts) => Projection {
                tensors: (0..experts.count)
                    .map(|each| (expert_name(each, part), outputs))
                    .collect(),
                inputs,
                division: Division::Experts,
            },
        };
        let router = experts.map(|experts| Projection::new(ROUTER, experts.count, hidden));
        Self {
            router: router.map(|router| Projection { division: Division::Whole, ..router }),
            gate: projection("gate_proj", width, hidden),
            up: projection("up_proj", width, hidden),
            down: projection("down_proj", hidden, width),
        }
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
    pub(crate) fn new(name: &str, outputs: usize, inputs: usize) -> Self {
        Self { tensors: vec![(name.into(), outputs)], inputs, division: Division::Rows }
    }

    /// The rows that a rank holds of one of its tensors, which has `rows`.
    pub(crate) fn held(&self, partition: &Partition, rank: usize, rows: usize) -> Range<usize> {
        match self.division {
            Division::Rows | Division::Experts => partition.held_rows(rank, rows),
            Division::Heads(kv_heads) => {
                let (held, per_head) = (partition.kv_heads(rank, kv_heads), rows / kv_heads);
                held.start * per_head..held.end * per_head
            }
            Division::Whole => 0..rows,
            Division::Elsewhere => 0..0,
        }
    }

    /// The outputs that a rank ends up with: those of its own heads, or else all, gathered.
    pub(crate) fn width(&self, partition: &Partition, rank: usize) -> usize {
        let held = |(_, rows): &(_, usize)| self.held(partition, rank, *rows).len();
        match self.division {
            Division::Heads(_) | Division::Elsewhere => self.tensors.iter().map(held).sum(),
            Division::Rows | Division::Experts | Division::Whole => self.outputs(),
        }
    }

    /// The rows of all its tensors, or of one expert.
    fn outputs(&self) -> usize {
        self.tensors.iter().map(|(_, rows)| rows).sum::<usize>() / self.experts()
    }

    fn experts(&self) -> usize {
        if self.division == Division::Experts { self.tensors.len() } else { 1 }
    }

    /// One projection for each run of its tensors that have one `kind`.
    pub(crate) fn runs<K: PartialEq>(&self, kind: impl Fn(&str, usize) -> K) -> Vec<Self> {
        let runs = self.tensors.chunk_by(|a, b| kind(&a.0, a.1) == kind(&b.0, b.1));
        runs.map(|tensors| Self { tensors: tensors.into(), ..*self }).collect()
    }

    /// Its stored bytes for each weight, over the layers that have it.
    fn weight_bytes(&self, checkpoint: &Checkpoint) -> Option<f64> {
        let (mut bytes, mut weights) = (0.0, 0.0);
        for layer in 0..checkpoint.config().layers {
            for (name, rows) in &self.tensors {
                let name = format!("layers.{layer}.{name}.weight");
                let Ok(tensor) = checkpoint.tensor(&name, &[*rows, self.inputs]) else { continue };
                bytes += *rows as f64 * tensor.row_bytes() as f64;
                weights += *rows as f64 * self.inputs as f64;
            }
        }
        (weights > 0.0).then(|| bytes / weights)
    }
}

/// A sparse layer stands for all, if there is one. Its router is too small to count.
fn products(config: &Config, weight_bytes: impl Fn(&Projection) -> Option<f64>) -> Vec<Product> {
    let index = (0..config.layers).find(|&layer| config.experts_of(layer).is_some()).unwrap_or(0);
    let Layer { qkv, attention_output, mlp, .. } = Layer::of(config, index);
    let active = config.experts_of(index).map_or(1, |experts| experts.active);
    let product = |projection: &Projection| {
        let mut product = Product::new(projection.outputs(), projection.inputs);
        product.by_heads = matches!(projection.division, Division::Heads(_));
        (product.experts, product.active) =
            (projection.experts(), active.min(projection.experts()));
        product.weight_bytes = weight_bytes(projection);
        product
    };
    // The gate and the up projection have one shape, and give one result for each expert.
    let mut gated = product(&mlp.gate);
    (gated.matrices, gated.results, gated.feeds_product) = (2, active, true);
    gated.weight_bytes = gated.weight_bytes.zip(weight_bytes(&mlp.up)).map(|(a, b)| a.midpoint(b));
    qkv.iter().map(product).chain([product(&attention_output), gated, product(&mlp.down)]).collect()
}

impl Config {
    /// The matrix products of one layer, for the planner.
    pub fn products(&self) -> Vec<Product> {
        products(self, |_| None)
    }
}

impl Checkpoint {
    /// Like [`Config::products`], with the bytes that each one's weights are stored in.
    pub fn products(&self) -> Vec<Product> {
        products(self.config(), |projection| projection.weight_bytes(self))
    }
}
