//! The operations that work along one token's row.

use headspan_simd::{MAX_LANES, Simd, Vector};
use headspan_tensor::Cpu;

use crate::{Norm, Rotation};

/// A sum along a row is this many chains, column `c` in chain `c mod 16`, and then a fixed tree. That
/// is whole vectors on every instruction set, so all of them give the same bits.
const CHAINS: usize = 16;

const _: () = assert!(CHAINS.is_multiple_of(MAX_LANES));

/// `1 / √(mean(x²) + epsilon)`
#[inline(always)]
fn inverse_rms<S: Simd>(simd: S, values: &[f32], epsilon: f32) -> S::F32 {
    let (lanes, (blocks, rest)) = (S::F32::LANES, values.as_chunks::<CHAINS>());
    let mut squares = [S::F32::splat(simd, 0.0); CHAINS];
    for block in blocks {
        for i in 0..CHAINS / lanes {
            let x = S::F32::load(simd, &block[i * lanes..]);
            squares[i] = x.mul_add(x, squares[i]);
        }
    }
    let mut chains = [0.0; CHAINS];
    for i in 0..CHAINS / lanes {
        if i * lanes < rest.len() {
            let x = S::F32::load_padded(simd, &rest[i * lanes..]);
            squares[i] = x.mul_add(x, squares[i]);
        }
        squares[i].store(&mut chains[i * lanes..]);
    }
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            chains[i] += chains[i + half];
        }
    }
    S::F32::splat(simd, (chains[0] / values.len() as f32 + epsilon).sqrt().recip())
}

#[inline(always)]
pub(super) fn add_and_norm<S: Simd>(
    simd: S,
    residual: &mut [f32],
    update: Option<&[f32]>,
    norm: &Norm<Cpu>,
    out: &mut [f32],
) {
    let (width, lanes) = (norm.weight.len(), S::F32::LANES);
    for (token, (row, out)) in residual.chunks_mut(width).zip(out.chunks_mut(width)).enumerate() {
        if let Some(update) = update {
            for (sum, update) in row.iter_mut().zip(&update[token * width..]) {
                *sum += update;
            }
        }
        let factor = inverse_rms(simd, row, norm.epsilon);
        for at in (0..width).step_by(lanes) {
            let gain = S::F32::load_padded(simd, &norm.weight[at..]);
            (S::F32::load_padded(simd, &row[at..]) * factor * gain).store_clipped(&mut out[at..]);
        }
    }
}

#[inline(always)]
pub(super) fn rotate<S: Simd>(
    simd: S,
    token: &mut [f32],
    angles: &[f32],
    rotation: &Rotation<Cpu>,
) {
    let Rotation { query_heads, kv_heads, dim, .. } = *rotation;
    let (cosines, sines) = angles.split_at(dim / 2);
    for (index, head) in token.chunks_mut(dim).take(query_heads + kv_heads).enumerate() {
        if let Some(norms) = &rotation.norms {
            let norm = &norms[usize::from(index >= query_heads)];
            let factor = inverse_rms(simd, head, norm.epsilon);
            for at in (0..dim).step_by(S::F32::LANES) {
                let gain = S::F32::load_padded(simd, &norm.weight[at..]);
                (S::F32::load_padded(simd, &head[at..]) * factor * gain)
                    .store_clipped(&mut head[at..]);
            }
        }
        let (first, second) = head.split_at_mut(dim / 2);
        for at in (0..dim / 2).step_by(S::F32::LANES) {
            let (x, y) =
                (S::F32::load_padded(simd, &first[at..]), S::F32::load_padded(simd, &second[at..]));
            let (cos, sin) = (
                S::F32::load_padded(simd, &cosines[at..]),
                S::F32::load_padded(simd, &sines[at..]),
            );
            (x * cos - y * sin).store_clipped(&mut first[at..]);
            (y * cos + x * sin).store_clipped(&mut second[at..]);
        }
    }
}

/// Multiplies `up` by `silu(gate)`. Both are whole vectors long.
#[inline(always)]
pub(super) fn apply_gate<S: Simd>(simd: S, gate: &[f32], up: &mut [f32]) {
    let (zero, lanes) = (S::F32::splat(simd, 0.0), S::F32::LANES);
    for (gate, up) in gate.chunks_exact(lanes).zip(up.chunks_exact_mut(lanes)) {
        // sigmoid(x) = e^min(x, 0) / (e^min(x, 0) + e^min(−x, 0)), and neither exponent is positive.
        let x = S::F32::load(simd, gate);
        let positive_part = zero.max(x);
        let (rising, falling) = ((x - positive_part).exp(), (zero - positive_part).exp());
        (x * rising / (rising + falling) * S::F32::load(simd, up)).store(up);
    }
}
