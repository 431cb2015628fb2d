//! Rows between f32 and the types of a cache.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use headspan_tensor::{DType, bf16, f16, quantise};

/// Rounds `from` into a row of `dtype`. An i8 row has one block for each of `scales`.
pub(super) fn narrow(dtype: DType, from: &[f32], to: &mut [u8], scales: &mut [f32]) {
    match dtype {
        DType::F16 => cast_slice_mut::<_, f16>(to).convert_from_f32_slice(from),
        DType::Bf16 => cast_slice_mut::<_, bf16>(to).convert_from_f32_slice(from),
        DType::I8 => {
            let block = from.len() / scales.len();
            let blocks = from.chunks(block).zip(cast_slice_mut(to).chunks_mut(block));
            for ((from, to), scale) in blocks.zip(scales) {
                *scale = quantise::scale(from);
                quantise::round(from, *scale, to);
            }
        }
        _ => to.copy_from_slice(cast_slice(from)),
    }
}

/// Converts a stored row to the floating-point type `to_type`.
pub(super) fn convert(dtype: DType, from: &[u8], scales: &[f32], to_type: DType, to: &mut [u8]) {
    /// The values that pass through f32 at a time.
    const PIECE: usize = 32;
    if dtype == to_type {
        return to.copy_from_slice(from);
    }
    let block = (from.len() / scales.len().max(1)).max(1);
    let pieces = from.chunks(PIECE * dtype.size()).zip(to.chunks_mut(PIECE * to_type.size()));
    for (index, (from, to)) in pieces.enumerate() {
        let wide = &mut [0.0; PIECE][..from.len() / dtype.size()];
        match dtype {
            DType::F16 => cast_slice::<_, f16>(from).convert_to_f32_slice(wide),
            DType::Bf16 => cast_slice::<_, bf16>(from).convert_to_f32_slice(wide),
            DType::I8 => {
                // A block is a piece or the whole row, so a piece has one scale.
                let scale = scales[index * PIECE / block];
                wide.iter_mut()
                    .zip(from)
                    .for_each(|(to, &byte)| *to = f32::from(byte as i8) * scale);
            }
            _ => wide.copy_from_slice(cast_slice(from)),
        }
        narrow(to_type, wide, to, &mut []);
    }
}
