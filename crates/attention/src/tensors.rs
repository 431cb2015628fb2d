//! Attention over [`Tensor`]s, on any device.

use std::fmt;

use headspan_tensor::{Block, Cpu, Device, Slice, Tensor, TensorView};
use ndarray::{ArrayRef, Dimension};

use crate::{Layout, Operand, Order, Output, Problem, Result, Shapes, Storage};

/// Queries, keys and values on a device, each shaped `[tokens, dim]`, `[heads, tokens, dim]` or
/// `[batch, heads, tokens, dim]`. A tensor is read in place if its last axis is contiguous, and
/// otherwise copied first.
#[derive(Debug, Clone)]
pub struct Tensors<'a, D: Device, Q: Storage, K: Storage> {
    /// The queries.
    pub q: TensorView<'a, D, Q>,
    /// The keys.
    pub k: TensorView<'a, D, K>,
    /// The values.
    pub v: TensorView<'a, D, K>,
}

impl<'a, Q: Storage, K: Storage> Tensors<'a, Cpu, Q, K> {
    /// Borrows three arrays.
    ///
    /// # Errors
    /// If one has gaps between its elements, or a negative stride.
    pub fn from_arrays<I: Dimension>(
        q: &'a ArrayRef<Q, I>,
        k: &'a ArrayRef<K, I>,
        v: &'a ArrayRef<K, I>,
    ) -> Result<Self> {
        Ok(Self { q: q.view().try_into()?, k: k.view().try_into()?, v: v.view().try_into()? })
    }
}

/// The operands of one call, and the place for its result.
pub struct Call<'a, D: Device, Q: Storage, K: Storage> {
    /// The queries.
    pub q: Operand<'a, D, Q>,
    /// The keys.
    pub k: Operand<'a, D, K>,
    /// The values.
    pub v: Operand<'a, D, K>,
    /// Where the result goes.
    pub out: Output<'a, D, Q::Accumulator>,
}

impl<D: Device, Q: Storage, K: Storage> fmt::Debug for Call<'_, D, Q, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.q).field(&self.k).field(&self.v).field(&self.out).finish()
    }
}

impl<D: Device, Q: Storage, K: Storage> Tensors<'_, D, Q, K> {
    /// Their shapes. Fails unless each has 2 to 4 axes.
    pub fn shapes(&self) -> Result<Shapes> {
        Shapes::new(self.q.shape(), self.k.shape(), self.v.shape())
    }

    /// Lets `attend` compute `problem` on these tensors, and returns its result, shaped like the
    /// queries with the values' width last. Rows past a sequence's queries are zeros.
    ///
    /// This is for the authors of array interfaces. `problem` must be what
    /// [`Options::problem`](crate::Options::problem) gave for their [`shapes`](Self::shapes).
    pub fn attend_with<E: From<crate::Error> + From<headspan_tensor::Error>>(
        &self,
        device: &D,
        problem: &Problem,
        attend: impl FnOnce(Call<'_, D, Q, K>) -> Result<(), E>,
    ) -> Result<Tensor<D, Q::Accumulator>, E> {
        let shape = self.shapes()?.result();
        let [_, heads, tokens, dim] = shape;
        let mut result = Tensor::zeros(device, &shape[4 - self.q.shape().len()..])?;
        let len = problem.rows().saturating_mul(dim);
        let mut ragged =
            (len != result.len()).then(|| device.zeros::<Q::Accumulator>(len)).transpose()?;
        let values = ragged.as_deref_mut().unwrap_or(result.storage_mut());

        let (mut q_copy, mut k_copy, mut v_copy) = (None, None, None);
        attend(Call {
            q: operand(device, &self.q, &mut q_copy)?,
            k: operand(device, &self.k, &mut k_copy)?,
            v: operand(device, &self.v, &mut v_copy)?,
            out: Output::new(values).in_order(Order::HeadMajor),
        })?;

        if let Some(ragged) = ragged {
            let (padded, to_stride) = (result.storage_mut(), tokens * dim);
            for (_, queries, _) in problem.placed() {
                let width = queries.len * dim;
                let from = &ragged[queries.first * heads * dim..ragged.len()];
                let to = queries.sequence * heads * to_stride..padded.len();
                let block = Block { rows: heads, width, from_stride: width, to_stride };
                device.copy::<Q::Accumulator>(from, &mut padded[to], block)?;
            }
        }
        Ok(result)
    }
}

/// The tensor's own memory if its rows are contiguous, and otherwise that of a `copy`.
fn operand<'a, D: Device, T: Storage>(
    device: &D,
    tensor: &'a TensorView<'_, D, T>,
    copy: &'a mut Option<Tensor<D, T>>,
) -> Result<Operand<'a, D, T>> {
    let (values, strides) = if tensor.strides().last() == Some(&1) {
        (tensor.storage(), tensor.strides())
    } else {
        let copy = copy.insert(tensor.to_contiguous(device)?);
        (copy.storage(), copy.strides())
    };
    // An axis that is missing has one element. It gets a stride that keeps rows aligned.
    let mut outer = strides.iter().rev().skip(1).copied();
    let token = outer.next().unwrap_or(0);
    let (head, sequence) = (outer.next().unwrap_or(token), outer.next().unwrap_or(0));
    Ok(Operand::new(values, Layout { sequence: Some(sequence), head, token }))
}
