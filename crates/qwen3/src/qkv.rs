//! The queries, keys and values of a layer, whose matrices may differ in type and have biases.
//!
//! Both cases are made of operations that every device has, with a `spare` buffer.

use std::ops::Range;

use headspan_ops::{Norm, Ops};
use headspan_tensor::{Block, Device, Slice};

use crate::Result;
use crate::weights::Linear;

/// A product with some `rows` of matrices that are stacked.
pub(crate) struct Stacked<'a, D: Device> {
    pub(crate) rows: Range<usize>,
    pub(crate) input: &'a D::Slice<f32>,
    pub(crate) out: &'a mut D::Slice<f32>,
    /// As long as `out`.
    pub(crate) spare: &'a mut D::Slice<f32>,
}

pub(crate) fn multiply<D: Device, O: Ops<D>>(
    ops: &mut O,
    parts: &[Linear<O::Weight>],
    Stacked { rows, input, out, spare }: Stacked<D>,
) -> Result<()> {
    let (len, mut first) = (out.len(), 0);
    let tokens = len.checked_div(rows.len()).unwrap_or(0);
    for Linear { weight, width } in parts {
        let wanted = rows.start.max(first)..rows.end.min(first + width);
        if !wanted.is_empty() && tokens > 0 {
            let (own, at) = (wanted.start - first..wanted.end - first, wanted.start - rows.start);
            let (width, count) = (own.len(), tokens * own.len());
            // Otherwise each token's outputs must be moved apart, to leave room for the other parts.
            if tokens == 1 || wanted == rows {
                ops.linear(weight, own, input, &mut out[at..at + count])?;
            } else {
                ops.linear(weight, own, input, &mut spare[0..count])?;
                let block =
                    Block { rows: tokens, width, from_stride: width, to_stride: rows.len() };
                ops.device().copy::<f32>(spare, &mut out[at..len], block)?;
            }
        }
        first += width;
    }
    Ok(())
}

/// Adds `bias` to each token of `qkv`. `spare` is twice as long as that.
pub(crate) fn add_bias<D: Device>(
    ops: &mut impl Ops<D>,
    bias: &D::Slice<f32>,
    qkv: &mut D::Slice<f32>,
    spare: &mut D::Slice<f32>,
) -> Result<()> {
    let len = qkv.len();
    if len == 0 {
        return Ok(());
    }
    let (repeated, unused) = spare[0..2 * len].split_at_mut(len);
    ops.device().copy::<f32>(bias, repeated, Block::run(bias.len()))?;
    let mut done = bias.len();
    while done < len {
        let (from, to) = repeated.split_at_mut(done);
        ops.device().copy::<f32>(from, to, Block::run(done.min(len - done)))?;
        done *= 2;
    }
    // The only addition that every `Ops` has is the one before a norm, whose result is dropped.
    Ok(ops.rms_norm(qkv, Some(repeated), Norm::<D> { weight: bias, epsilon: 1.0 }, unused)?)
}
