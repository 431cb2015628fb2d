//! One head group's share of the weights.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_ops::{Matrix, Ops};
use headspan_parallel::Partition;
use headspan_tensor::{DType, Device, bf16, f16};

use crate::{Checkpoint, Error, Result, Tensor};

/// The parts of a model, with matrices as `M` and the gains of norms as `V`.
pub(crate) struct Parts<M, V> {
    pub(crate) embeddings: M,
    pub(crate) layers: Vec<Layer<M, V>>,
    pub(crate) norm: V,
    /// `None` if it is tied to the embeddings.
    pub(crate) output: Option<M>,
}

pub(crate) struct Layer<M, V> {
    pub(crate) attention_norm: V,
    /// The rows of Q, K and V for this rank's heads, stacked, so that they are one product.
    pub(crate) qkv: M,
    pub(crate) head_norms: Option<[V; 2]>,
    pub(crate) attention_output: M,
    pub(crate) mlp_norm: V,
    pub(crate) gate: M,
    pub(crate) up: M,
    pub(crate) down: M,
}

pub(crate) type Weights<D, O> = Parts<<O as Ops<D>>::Weight, <D as Device>::Buffer<f32>>;

/// Rows of some tensors, stacked into one matrix.
struct Stack<'a> {
    matrix: Matrix,
    pieces: Vec<(Tensor<'a>, Range<usize>)>,
}

impl Stack<'_> {
    fn read(&self, mut first: usize, mut out: &mut [u8]) -> Result<()> {
        let row_bytes = self.matrix.columns * self.matrix.dtype.size();
        for (tensor, rows) in &self.pieces {
            let wanted = rows.len().saturating_sub(first) * row_bytes;
            let (piece, rest) = out.split_at_mut(wanted.min(out.len()));
            tensor.read_rows(rows.start + first, piece)?;
            (first, out) = (first.saturating_sub(rows.len()), rest);
        }
        Ok(())
    }
}

/// Goes through everything that a rank holds, so that loading and measuring cannot disagree.
fn walk<M, V>(
    checkpoint: &Checkpoint,
    (partition, rank): (&Partition, usize),
    mut on_matrix: impl FnMut(Stack) -> Result<M>,
    mut on_vector: impl FnMut(Tensor, usize) -> Result<V>,
) -> Result<Parts<M, V>> {
    let config = checkpoint.config();
    let (hidden, dim, group) = (config.hidden, config.head_dim, config.heads / config.kv_heads);
    let mut vector =
        |name: &str, len| on_vector(checkpoint.tensor(&format!("{name}.weight"), &[len])?, len);
    let mut stack = |parts: &[(String, usize, Range<usize>)], columns| {
        let mut pieces: Vec<(Tensor, _)> = Vec::new();
        for (name, rows, held) in parts {
            let tensor = checkpoint.tensor(&format!("{name}.weight"), &[*rows, columns])?;
            if pieces.first().is_some_and(|(first, _)| first.dtype() != tensor.dtype()) {
                return Err(Error::MixedTypes { first: parts[0].0.clone(), other: name.clone() });
            }
            pieces.push((tensor, held.clone()));
        }
        let rows = pieces.iter().map(|(_, held)| held.len()).sum();
        on_matrix(Stack { matrix: Matrix { rows, columns, dtype: pieces[0].0.dtype() }, pieces })
    };
    let by_rows = |name: &str, rows| (name.to_owned(), rows, partition.held_rows(rank, rows));
    let by_heads = |name: &str, per_kv_head: usize| {
        let held = partition.kv_heads(rank, config.kv_heads);
        (
            name.to_owned(),
            config.kv_heads * per_kv_head,
            held.start * per_kv_head..held.end * per_kv_head,
        )
    };

    let embeddings = stack(&[by_rows("embed_tokens", config.vocabulary)], hidden)?;
    let layers = (0..config.layers).map(|index| {
        let name = |part: &str| format!("layers.{index}.{part}");
        let qkv = [("q", group * dim), ("k", dim), ("v", dim)]
            .map(|(part, rows)| by_heads(&name(&format!("self_attn.{part}_proj")), rows));
        Ok(Layer {
            attention_norm: vector(&name("input_layernorm"), hidden)?,
            qkv: stack(&qkv, hidden)?,
            head_norms: match config.head_norms {
                true => Some([
                    vector(&name("self_attn.q_norm"), dim)?,
                    vector(&name("self_attn.k_norm"), dim)?,
                ]),
                false => None,
            },
            attention_output: stack(
                &[by_rows(&name("self_attn.o_proj"), hidden)],
                config.heads * dim,
            )?,
            mlp_norm: vector(&name("post_attention_layernorm"), hidden)?,
            gate: stack(&[by_rows(&name("mlp.gate_proj"), config.intermediate)], hidden)?,
            up: stack(&[by_rows(&name("mlp.up_proj"), config.intermediate)], hidden)?,
            down: stack(&[by_rows(&name("mlp.down_proj"), hidden)], config.intermediate)?,
        })
    });
    let layers = layers.collect::<Result<_>>()?;
    let output =
        (!config.tied_embeddings).then(|| stack(&[by_rows("lm_head", config.vocabulary)], hidden));
    Ok(Parts { embeddings, layers, norm: vector("norm", hidden)?, output: output.transpose()? })
}

/// The bytes of weights that a rank would hold. This reads no weights, and fails as loading would
/// if a tensor is missing or has the wrong shape.
pub fn weight_bytes<D: Device>(
    checkpoint: &Checkpoint,
    partition: &Partition,
    rank: usize,
    ops: &impl Ops<D>,
) -> Result<usize> {
    let (mut matrices, mut vectors) = (0_usize, 0);
    let on_matrix = |stack: Stack| {
        matrices = matrices.saturating_add(ops.weight_bytes(stack.matrix));
        Ok(())
    };
    walk(checkpoint, (partition, rank), on_matrix, |_, len| {
        vectors += len * size_of::<f32>();
        Ok(())
    })?;
    Ok(matrices.saturating_add(vectors))
}

fn read_gains(tensor: &Tensor, len: usize) -> Result<Vec<f32>> {
    let mut stored = vec![0.0_f32; len];
    let bytes = &mut cast_slice_mut(&mut stored)[..len * tensor.dtype().size()];
    tensor.read_rows(0, bytes)?;
    Ok(match tensor.dtype() {
        DType::Bf16 => cast_slice::<_, bf16>(bytes).iter().map(|gain| gain.to_f32()).collect(),
        DType::F16 => cast_slice::<_, f16>(bytes).iter().map(|gain| gain.to_f32()).collect(),
        _ => stored,
    })
}

type Slot<D, O> = Arc<Mutex<Option<Arc<Weights<D, O>>>>>;

/// Lets the ranks of one process that hold the same weights load and keep one copy.
///
/// Give the same one to ranks that load one checkpoint, with one partition, on one device.
pub struct SharedWeights<D: Device, O: Ops<D>> {
    by_head_group: Mutex<HashMap<usize, Slot<D, O>>>,
}

impl<D: Device, O: Ops<D>> Default for SharedWeights<D, O> {
    fn default() -> Self {
        Self { by_head_group: Mutex::default() }
    }
}

impl<D: Device, O: Ops<D>> fmt::Debug for SharedWeights<D, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedWeights").finish_non_exhaustive()
    }
}

impl<D: Device, O: Ops<D>> SharedWeights<D, O> {
    pub(crate) fn load(
        &self,
        checkpoint: &Checkpoint,
        partition: &Partition,
        rank: usize,
        ops: &mut O,
    ) -> Result<Arc<Weights<D, O>>> {
        let mut slots = self.by_head_group.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = slots.entry(partition.head_group(rank)).or_default().clone();
        drop(slots);
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(weights) = &*slot {
            return Ok(weights.clone());
        }
        let device = ops.device().clone();
        let weights = walk(
            checkpoint,
            (partition, rank),
            |stack| ops.weight(stack.matrix, |first, out| stack.read(first, out)),
            |tensor, len| Ok(device.buffer(&read_gains(&tensor, len)?)?),
        )?;
        Ok(slot.insert(Arc::new(weights)).clone())
    }
}
