//! Telling the other ranks what the root is about to compute.

use headspan_attention::{BlockLayout, DenseMask, DenseValues, Mask};
use headspan_comm::Comm;
use headspan_tensor::{Cpu, Device, Element};

use super::{Case, Data, Precision, Result, Shape};

/// Gives every rank the root's case without its Q, K and V. The others give `None`.
pub(super) fn outline(comm: &impl Comm, case: Option<&Case>) -> Result<Case> {
    let Shape { batch, heads, kv_heads, queries, keys, key_dim, value_dim } =
        case.map_or_else(Shape::default, Case::shape);
    let precision = case.map_or(0, |case| case.data.precision() as usize);
    let [batch, heads, kv_heads, queries, keys, key_dim, value_dim, precision] =
        sizes(comm, [batch, heads, kv_heads, queries, keys, key_dim, value_dim, precision])?;
    let scale = values(comm, case.and_then(|case| case.scale).as_slice())?.pop();
    let softcap = values(comm, case.and_then(|case| case.softcap).as_slice())?.pop();
    Ok(Case {
        shape: Shape { batch, heads, kv_heads, queries, keys, key_dim, value_dim },
        mask: mask(comm, case.map_or_else(Mask::none, |case| case.mask.clone()))?,
        scale,
        softcap,
        data: Data::random(Shape::default(), Precision::ALL[precision], 0)?,
    })
}

fn mask(comm: &impl Comm, mut mask: Mask) -> Result<Mask> {
    let [causal, has_window, window, sinks] = sizes(
        comm,
        [mask.causal.into(), mask.window.is_some().into(), mask.window.unwrap_or(0), mask.sinks],
    )?;
    (mask.causal, mask.window, mask.sinks) =
        (causal == 1, (has_window == 1).then_some(window), sinks);
    let [lookahead, top_left] = sizes(comm, [mask.lookahead, mask.top_left.into()])?;
    (mask.lookahead, mask.top_left) = (lookahead, top_left == 1);
    // A case has at least one sequence and one head, so an empty list is none.
    let lengths = mask.key_lengths.as_deref().unwrap_or_default().iter().map(|&len| len as u64);
    let lengths = values(comm, &Vec::from_iter(lengths))?;
    if !lengths.is_empty() {
        mask = mask.with_key_lengths(lengths.into_iter().map(|len| len as usize));
    }
    let slopes = values(comm, mask.alibi.as_deref().unwrap_or_default())?;
    if !slopes.is_empty() {
        mask = mask.with_alibi(slopes);
    }
    mask.blocks = blocks(comm, mask.blocks.as_ref())?;
    mask.dense = dense(comm, mask.dense.as_ref())?;
    Ok(mask)
}

fn blocks(comm: &impl Comm, layout: Option<&BlockLayout>) -> Result<Option<BlockLayout>> {
    let [block] = sizes(comm, [layout.map_or(0, BlockLayout::block)])?;
    if block == 0 {
        return Ok(None);
    }
    let [rows, columns] = sizes(comm, layout.map_or([0; 2], BlockLayout::shape))?;
    let flags = values(comm, layout.map_or(&[], BlockLayout::flags))?;
    let empty =
        BlockLayout::empty(block, rows.saturating_mul(block), columns.saturating_mul(block))?;
    Ok(Some(empty.with(|row, column| flags[row * columns + column] != 0)))
}

fn dense(comm: &impl Comm, mask: Option<&DenseMask>) -> Result<Option<DenseMask>> {
    let (mut flags, mut singles, mut doubles): (&[u8], &[f32], &[f64]) = (&[], &[], &[]);
    match mask.map(DenseMask::values) {
        Some(DenseValues::Boolean(visible)) => flags = bytemuck::cast_slice(visible),
        Some(DenseValues::F32(biases)) => singles = biases,
        Some(DenseValues::F64(biases)) => doubles = biases,
        None => {}
    }
    let shape = sizes(comm, mask.map_or([0; 4], DenseMask::shape))?;
    let values = match (values(comm, flags)?, values(comm, singles)?, values(comm, doubles)?) {
        (flags, ..) if !flags.is_empty() => {
            DenseValues::Boolean(flags.into_iter().map(|flag| flag != 0).collect())
        }
        (_, singles, _) if !singles.is_empty() => DenseValues::F32(singles),
        (.., doubles) if !doubles.is_empty() => DenseValues::F64(doubles),
        // A mask with no values covers no scores.
        _ => return Ok(None),
    };
    Ok(Some(DenseMask::new(shape, values)?))
}

/// The root's `sizes`.
fn sizes<const N: usize>(comm: &impl Comm, sizes: [usize; N]) -> Result<[usize; N]> {
    let mut sizes = sizes.map(|size| size as u64);
    comm.broadcast(&mut sizes[..], 0)?;
    Ok(sizes.map(|size| size as usize))
}

/// The root's `values`. The others give none.
fn values<T: Element>(comm: &impl Comm, values: &[T]) -> Result<Vec<T>> {
    let [len] = sizes(comm, [values.len()])?;
    let mut shared = Cpu::single_threaded().zeros(len)?;
    shared[..values.len()].copy_from_slice(values);
    comm.broadcast(&mut shared[..], 0)?;
    Ok(shared)
}
