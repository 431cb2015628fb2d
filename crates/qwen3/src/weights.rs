//! One head group's or one stage's share of the weights.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use headspan_ops::{EncodedMatrix, Ops};
use headspan_parallel::Partition;
use headspan_tensor::Device;

use crate::layer::{Division, Layer, Projection, Vector};
use crate::{Checkpoint, CheckpointError, Config, Error, Result, Tensor};

/// The parts of a model, with matrices as `M` and vectors as `V`.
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

/// A tensor, with the rows that a rank holds of it, or of a vector the elements.
type Piece<'a> = (Tensor<'a>, Range<usize>);

/// Rows of some tensors of one encoding, stacked into one matrix.
struct Stack<'a> {
    matrix: EncodedMatrix,
    pieces: Vec<Piece<'a>>,
}

impl<'a> Stack<'a> {
    /// Finds the tensors of `projection`, and takes the `held` rows of each.
    fn find(
        checkpoint: &'a Checkpoint,
        prefix: &str,
        projection: &Projection,
        held: impl Fn(usize) -> Range<usize>,
    ) -> Result<Self> {
        let (columns, mut pieces) = (projection.inputs, Vec::<Piece>::new());
        for (name, rows) in &projection.tensors {
            let tensor = checkpoint.tensor(&format!("{prefix}{name}.weight"), &[*rows, columns])?;
            if pieces.first().is_some_and(|(first, _)| first.encoding() != tensor.encoding()) {
                let [first, other] =
                    [&projection.tensors[0].0, name].map(|name| format!("{prefix}{name}"));
                return Err(Error::MixedTypes { first, other });
            }
            pieces.push((tensor, held(*rows)));
        }
        let rows = pieces.iter().map(|(_, held)| held.len()).sum();
        Ok(Self { matrix: EncodedMatrix::new(rows, columns, pieces[0].0.encoding()), pieces })
    }

    fn read(&self, mut first: usize, mut out: &mut [u8]) -> Result<()> {
        let row_bytes = self.matrix.row_bytes()?;
        for (tensor, rows) in &self.pieces {
            let wanted = rows.len().saturating_sub(first) * row_bytes;
            let (piece, rest) = out.split_at_mut(wanted.min(out.len()));
            tensor.read_encoded_rows(rows.start + first, piece)?;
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
    mut on_vector: impl FnMut(&[Piece]) -> Result<V>,
) -> Result<Parts<M, V>> {
    let config @ &Config { vocabulary, hidden, .. } = checkpoint.config();
    let mut vector = |prefix: &str, vector: &Vector| {
        let mut pieces = Vec::new();
        for (name, len) in vector.tensors() {
            let held = match vector {
                Vector::Gains { .. } => 0..len,
                Vector::Bias(projection) => projection.held(partition, rank, len),
            };
            pieces.push((checkpoint.tensor(&format!("{prefix}{name}"), &[len])?, held));
        }
        on_vector(&pieces)
    };
    let mut linear = |prefix: &str, projection: &Projection| {
        let held = |rows| projection.held(partition, rank, rows);
        let weight = on_matrix(Stack::find(checkpoint, prefix, projection, held)?)?;
        Ok(Linear { weight, width: projection.width(partition, rank) })
    };

    let (is_first, is_last) = (partition.stage(rank) == 0, partition.is_last_stage(rank));
    let table = |name, is_used| Projection {
        division: if is_used { Division::Rows } else { Division::Elsewhere },
        ..Projection::new(name, vocabulary, hidden)
    };
    let embeddings =
        linear("", &table("embed_tokens", is_first || (is_last && config.tied_embeddings)))?;
    let layers = partition.layers(rank, config.layers).map(|index| {
        let prefix = format!("layers.{index}.");
        let encoding = |name: &str, rows| {
            let tensor = checkpoint.tensor(&format!("{prefix}{name}.weight"), &[rows, hidden]);
            tensor.ok().map(|tensor| tensor.encoding())
        };
        let mut layer = Layer::of(config, index);
        layer.qkv = layer.qkv.iter().flat_map(|stacked| stacked.runs(encoding)).collect();
        layer.try_map(|projection| linear(&prefix, projection), |part| vector(&prefix, part))
    });
    let layers = layers.collect::<Result<_>>()?;
    let own_head = || linear("", &table("lm_head", is_last));
    let head = match (!config.tied_embeddings).then(own_head) {
        None => Head::Tied,
        Some(Err(Error::Checkpoint(CheckpointError::Missing(_)))) => Head::Absent,
        Some(head) => Head::Own(head?.weight),
    };
    let norm = vector("", &Vector::Gains { name: "norm", len: hidden })?;
    Ok(Parts { embeddings, layers, norm, head })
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
        matrices = matrices.saturating_add(ops.encoded_weight_bytes(stack.matrix));
        Ok(())
    };
    walk(checkpoint, partition, rank, on_matrix, |pieces| {
        vectors += pieces.iter().map(|(_, held)| held.len() * size_of::<f32>()).sum::<usize>();
        Ok(())
    })?;
    Ok(matrices.saturating_add(vectors))
}

fn read_vector(pieces: &[Piece]) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    for (tensor, held) in pieces {
        values.extend(&tensor.values(0, 1)?[held.clone()]);
    }
    Ok(values)
}

type Slot<D, O> = Arc<Mutex<Option<Arc<Weights<D, O>>>>>;

/// Lets the ranks of one process that hold the same weights load and keep one copy.
///
/// Give the same one to ranks that load one checkpoint, with one partition, on one device.
pub struct SharedWeights<D: Device, O: Ops<D>> {
    /// By stage and head group.
    slots: Mutex<HashMap<[usize; 2], Slot<D, O>>>,
}

impl<D: Device, O: Ops<D>> Default for SharedWeights<D, O> {
    fn default() -> Self {
        Self { slots: Mutex::default() }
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
        let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        let slot =
            slots.entry([partition.stage(rank), partition.head_group(rank)]).or_default().clone();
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
            |stack| ops.encoded_weight(stack.matrix, |first, out| stack.read(first, out)),
            |pieces| Ok(device.buffer(&read_vector(pieces)?)?),
        )?;
        Ok(slot.insert(Arc::new(weights)).clone())
    }
}
