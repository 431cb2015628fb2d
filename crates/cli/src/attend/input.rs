//! From the arrays of a file to a case: shapes that must agree, and the type to compute in.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use headspan_tools::attend::{Case, Data, DenseMask, DenseValues, Mask, Shape};

use crate::files::{Array, Inputs, Kind};
use crate::memory;

pub(super) struct Input {
    pub(super) case: Case,
    /// Like Q's, with the width of V last.
    pub(super) result_shape: Vec<usize>,
    pub(super) is_f64: bool,
    pub(super) expected: Option<Vec<f64>>,
}

impl Input {
    /// Reads a file. A mask in it applies on top of `mask`.
    pub(super) fn read(path: &Path, mask: Mask) -> Result<Self> {
        Self::new(&Inputs::read(path)?, mask).with_context(|| format!("in {}", path.display()))
    }

    fn new(Inputs { q, k, v, mask: dense, expected }: &Inputs, mut mask: Mask) -> Result<Self> {
        let shape = shape(q, k, v)?;
        mask.dense = dense.as_ref().map(|dense| dense_mask(dense, shape)).transpose()?;
        let mut result_shape = q.shape().to_vec();
        result_shape.pop();
        result_shape.push(shape.value_dim);
        if let Some(actual) = expected.as_ref().map(Array::shape) {
            ensure!(
                actual == result_shape,
                "expected has shape {actual:?}, but the result has {result_shape:?}"
            );
        }

        // Mixed types widen to one that holds them all.
        let operands = [q, k, v];
        let kinds = operands.map(Array::kind);
        shape.check()?;
        memory::ensure_room_for_case(shape, kinds.map(Kind::size).into_iter().fold(1, usize::max))?;
        let data = match kinds {
            kinds if kinds.contains(&Kind::Bool) => {
                bail!("q, k and v must be floating-point, not bool")
            }
            kinds if kinds.contains(&Kind::F64) => Data::F64(operands.map(Array::to_vec)),
            [Kind::F16, Kind::F16, Kind::F16] => Data::F16(operands.map(Array::to_vec)),
            [Kind::Bf16, Kind::Bf16, Kind::Bf16] => Data::Bf16(operands.map(Array::to_vec)),
            _ => Data::F32(operands.map(Array::to_vec)),
        };
        Ok(Self {
            is_f64: matches!(data, Data::F64(_)),
            case: Case::new(shape, data)?.with_mask(mask),
            result_shape,
            expected: expected.as_ref().map(Array::to_vec),
        })
    }
}

/// A shape with 1 for the leading axes that it leaves out, if it has at most four.
fn four_axes(array: &Array) -> Option<[usize; 4]> {
    let mut axes = [1; 4];
    axes[4_usize.checked_sub(array.shape().len())?..].copy_from_slice(array.shape());
    Some(axes)
}

fn shape(q: &Array, k: &Array, v: &Array) -> Result<Shape> {
    let axes = |name, array: &Array| {
        four_axes(array).filter(|_| array.shape().len() >= 2).with_context(|| {
            format!(
                "{name} has shape {:?}, but [tokens, d], [heads, tokens, d] or \
                 [batch, heads, tokens, d] is needed",
                array.shape()
            )
        })
    };
    let [batch, heads, queries, key_dim] = axes("q", q)?;
    let ([k_batch, kv_heads, keys, k_dim], v_axes) = (axes("k", k)?, axes("v", v)?);
    let (q, k, v) = (q.shape(), k.shape(), v.shape());
    for (what, actual, expected) in [
        ("k's batch size", k_batch, batch),
        ("k's width", k_dim, key_dim),
        ("v's batch size", v_axes[0], batch),
        ("v's number of heads", v_axes[1], kv_heads),
        ("v's number of tokens", v_axes[2], keys),
    ] {
        ensure!(
            actual == expected,
            "{what} is {actual}, but must be {expected}: q is {q:?}, k {k:?} and v {v:?}"
        );
    }
    Ok(Shape { batch, heads, kv_heads, queries, keys, key_dim, value_dim: v_axes[3] })
}

fn dense_mask(mask: &Array, shape: Shape) -> Result<DenseMask> {
    let scores = [shape.batch, shape.heads, shape.queries, shape.keys];
    let broadcasts =
        |axes: &[usize; 4]| axes.iter().zip(scores).all(|(&len, all)| len == 1 || len == all);
    let axes = four_axes(mask).filter(broadcasts).with_context(|| {
        let shape = mask.shape();
        format!("mask has shape {shape:?}, which does not broadcast to [batch, heads, queries, keys] = {scores:?}")
    })?;
    let values = match mask.kind() {
        Kind::Bool => {
            DenseValues::Boolean(mask.to_vec::<u8>().into_iter().map(|flag| flag != 0).collect())
        }
        Kind::F64 => DenseValues::F64(mask.to_vec()),
        _ => DenseValues::F32(mask.to_vec()),
    };
    Ok(DenseMask::new(axes, values)?)
}
