//! A GGUF file's tensors, under the names and in the row order of `transformers`.

use std::collections::BTreeMap;

use headspan_gguf::{Gguf, TensorInfo};

use super::CheckpointError;
use super::experts::unstack;
use super::names::{Expected, ROPE_DIVISORS, expected};
use super::stored::Stored;
use crate::Config;
use crate::config::gguf_architecture;

/// Checks every tensor's shape. A tensor that the model has no use for is refused, since it shows
/// that the file computes something else.
pub(super) fn tensors(
    gguf: &Gguf,
    config: &Config,
) -> Result<BTreeMap<String, Stored>, CheckpointError> {
    let mut left: BTreeMap<_, _> =
        gguf.tensors().map(|info| (info.name.clone(), info.clone())).collect();
    for layer in 0..config.layers {
        unfuse(&mut left, layer, config)?;
    }
    let mut left: BTreeMap<_, _> =
        left.into_iter().map(|(name, info)| (name, stored(info))).collect();
    let mut tensors = BTreeMap::new();
    for layer in 0..config.layers {
        tensors.extend(unstack(&mut left, &format!("blk.{layer}."), layer, config)?);
    }
    let mut expected = expected(config);
    expected.retain(|tensor| !tensors.contains_key(&tensor.name));
    if left.contains_key(ROPE_DIVISORS) {
        let (name, shape) = (ROPE_DIVISORS.to_owned(), vec![config.head_dim / 2]);
        expected.push(Expected { gguf_name: name.clone(), name, shape });
    }
    let interleaves = gguf_architecture(gguf)?.gguf_interleaves;
    for Expected { name, gguf_name, shape } in expected {
        let Some(stored) = left.remove(&gguf_name) else {
            return Err(CheckpointError::Missing(gguf_name));
        };
        check_shape(&gguf_name, &stored.shape, &shape)?;
        let is_rotated = name.ends_with("q_proj.weight") || name.ends_with("k_proj.weight");
        let interleaved_head = (is_rotated && interleaves).then_some(config.head_dim);
        tensors.insert(name, Stored { shape, interleaved_head, ..stored });
    }
    left.into_keys().next().map_or(Ok(tensors), |name| Err(CheckpointError::Unexpected(name)))
}

fn stored(TensorInfo { file, offset, encoding, shape, .. }: TensorInfo) -> Stored {
    Stored { file, offset, encoding: Ok(encoding), shape, interleaved_head: None }
}

/// Replaces a layer's `attn_qkv`, if it has one, with its three parts.
fn unfuse(
    tensors: &mut BTreeMap<String, TensorInfo>,
    layer: usize,
    config: &Config,
) -> Result<(), CheckpointError> {
    let Config { heads, kv_heads, head_dim, hidden, .. } = *config;
    for (kind, inner) in [("weight", &[hidden][..]), ("bias", &[])] {
        let Some(fused) = tensors.remove(&format!("blk.{layer}.attn_qkv.{kind}")) else { continue };
        check_shape(
            &fused.name,
            &fused.shape,
            &[&[(heads + 2 * kv_heads) * head_dim], inner].concat(),
        )?;
        let mut offset = fused.offset;
        for (letter, heads) in [('q', heads), ('k', kv_heads), ('v', kv_heads)] {
            let mut part = fused.clone();
            part.name = format!("blk.{layer}.attn_{letter}.{kind}");
            part.shape = [&[heads * head_dim], inner].concat();
            part.offset = offset;
            let bytes = part.encoding.row_bytes(part.shape.iter().product());
            // A bias in blocks might be cut inside one.
            match (bytes, tensors.insert(part.name.clone(), part)) {
                (Some(bytes), None) => offset += bytes as u64,
                _ => return Err(CheckpointError::Unexpected(fused.name)),
            }
        }
    }
    Ok(())
}

fn check_shape(name: &str, actual: &[usize], expected: &[usize]) -> Result<(), CheckpointError> {
    // GGML takes `[1, n]` and `[n]` for one shape.
    match actual.strip_suffix(expected) {
        Some(outer) if outer.iter().all(|&size| size == 1) => Ok(()),
        _ => Err(CheckpointError::GgufShape {
            name: name.into(),
            expected: expected.into(),
            actual: actual.into(),
        }),
    }
}
