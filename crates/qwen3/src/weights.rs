//! One head group's share of the weights.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_ops::{Matrix, Ops};
use headspan_parallel::Partition;
use headspan_tensor::{DType, Device, bf16, f16};

use crate::layer::{Gains, Layer, Projection};
use crate::{Checkpoint, CheckpointError, Config, Error, Result, Tensor};

/// The parts of a model, with matrices as `M` and the gains of norms as `V`.
pub(crate) struct Parts<M, V> {
    pub(crate) embeddings: Linear<M>,
    pub(crate) layers: Vec<Layer<Linear<M>, V>>,
    pub(crate) norm: V,
    head: Head<M>,
}

/// A rank's rows of a [`Projection`].
pub(crate) struct Linear<M> {
    pub(crate) weight: M,
    /// See [`Projection::width`].
    pub(crate) width: usize,
}

/// The output layer.
enum Head<M> {
    Own(M),
    Tied,
    /// A model for embeddings needs none.
    Absent,
}

impl<M, V> Parts<M, V> {
    pub(crate) const fn head(&self) -> Option<&M> {
        match &self.head {
            Head::Own(weight) => Some(weight),
            Head::Tied => Some(&self.embeddings.weight),
            Head::Absent => None,
        }
    }
}

pub(crate) type Weights<D, O> = Parts<<O as Ops<D>>::Weight, <D as Device>::Buffer<f32>>;

/// Rows of some tensors, stacked into one matrix.
struct Stack<'a> {
    matrix: Matrix,
    pieces: Vec<(Tensor<'a>, Range<usize>)>,
}

impl<'a> Stack<'a> {
    /// Finds the tensors of `projection`, and takes the `held` rows of each.
    fn find(
        checkpoint: &'a Checkpoint,
        prefix: &str,
        projection: &Projection,
        held: impl Fn(usize) -> Range<usize>,
    ) -> Result<Self> {
        let (columns, mut pieces) = (projection.inputs, Vec::<(Tensor, _)>::new());
        for &(name, rows) in &projection.tensors {
            let tensor = checkpoint.tensor(&format!("{prefix}{name}.weight"), &[rows, columns])?;
            if pieces.first().is_some_and(|(first, _)| first.dtype() != tensor.dtype()) {
                let [first, other] =
                    [projection.tensors[0].0, name].map(|name| format!("{prefix}{name}"));
                return Err(Error::MixedTypes { first, other });
            }
            pieces.push((tensor, held(rows)));
        }
        let rows = pieces.iter().map(|(_, held)| held.len()).sum();
        Ok(Self { matrix: Matrix { rows, columns, dtype: pieces[0].0.dtype() }, pieces })
    }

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
    partition: &Partition,
    rank: usize,
    mut on_matrix: impl FnMut(Stack) -> Result<M>,
    mut on_gains: impl FnMut(Tensor, usize) -> Result<V>,
) -> Result<Parts<M, V>> {
    let config @ &Config { vocabulary, hidden, .. } = checkpoint.config();
    let mut gains = |prefix: &str, &Gains { name, len }: &Gains| {
        on_gains(checkpoint.tensor(&format!("{prefix}{name}.weight"), &[len])?, len)
    };
    let mut linear = |prefix: &str, projection: &Projection| {
        let held = |rows| projection.held(partition, rank, rows);
        let weight = on_matrix(Stack::find(checkpoint, prefix, projection, held)?)?;
        Ok(Linear { weight, width: projection.width(partition, rank) })
    };

    let embeddings = linear("", &Projection::new("embed_tokens", vocabulary, hidden))?;
    let layer = Layer::of(config);
    let layers = (0..config.layers).map(|index| {
        let prefix = format!("layers.{index}.");
        layer.try_map(|projection| linear(&prefix, projection), |norm| gains(&prefix, norm))
    });
    let layers = layers.collect::<Result<_>>()?;
    let own_head = || linear("", &Projection::new("lm_head", vocabulary, hidden));
    let head = match (!config.tied_embeddings).then(own_head) {
        None => Head::Tied,
        Some(Err(Error::Checkpoint(CheckpointError::Missing(_)))) => Head::Absent,
        Some(head) => Head::Own(head?.weight),
    };
    Ok(Parts { embeddings, layers, norm: gains("", &Gains { name: "norm", len: hidden })?, head })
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
    walk(checkpoint, partition, rank, on_matrix, |_, len| {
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
            partition,
            rank,
            |stack| ops.weight(stack.matrix, |first, out| stack.read(first, out)),
            |tensor, len| Ok(device.buffer(&read_gains(&tensor, len)?)?),
        )?;
        Ok(slot.insert(Arc::new(weights)).clone())
    }
}
