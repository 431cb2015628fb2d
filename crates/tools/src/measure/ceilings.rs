//! Loops that do nothing but multiply and add, or nothing but read.

use std::hint::black_box;

use headspan_simd::{Simd, Target, Vector, dispatch, prefetch};

/// About a millisecond of multiplying.
const FMA_ROUNDS: usize = 1 << 17;
/// Some cores keep more reads in flight when these are far apart, and fetched this many values ahead.
const STREAMS: usize = 8;
const PREFETCH_VALUES: usize = 256;
const LINE_VALUES: usize = 16;

/// Returns the operations that it did.
pub(super) fn multiply_and_add(target: Target) -> f64 {
    dispatch!(target, |simd| fill_registers(simd))
}

/// Returns the bytes that it read, in one stream or else in several.
pub(super) fn read(target: Target, values: &[f32], far_apart: bool) -> f64 {
    dispatch!(target, |simd| match far_apart {
        true => sum::<_, STREAMS>(simd, values),
        false => sum::<_, 1>(simd, values),
    })
}

/// Enough chains to hide the latency of every FMA unit, and few enough to stay in registers.
#[inline(always)]
fn fill_registers<S: Simd>(simd: S) -> f64 {
    if S::REGISTERS >= 32 { chains::<S, 24>(simd) } else { chains::<S, 12>(simd) }
}

#[inline(always)]
fn chains<S: Simd, const CHAINS: usize>(simd: S) -> f64 {
    let (factor, addend) =
        (S::F32::splat(simd, black_box(0.5)), S::F32::splat(simd, black_box(1.0)));
    let mut sums = [addend; CHAINS];
    for sum in &mut sums {
        *sum = S::F32::splat(simd, black_box(3.0));
    }
    for _ in 0..FMA_ROUNDS {
        for sum in &mut sums {
            *sum = sum.mul_add(factor, addend);
        }
    }
    let mut total = addend;
    for sum in sums {
        total = total + sum;
    }
    black_box(total.sum());
    (2 * FMA_ROUNDS * CHAINS * S::F32::LANES) as f64
}

#[inline(always)]
fn sum<S: Simd, const STREAMS: usize>(simd: S, values: &[f32]) -> f64 {
    let lines = values.as_chunks::<LINE_VALUES>().0;
    let (each, mut sums) = (lines.len() / STREAMS, [S::F32::splat(simd, 0.0); STREAMS]);
    for index in 0..each {
        for (stream, sum) in sums.iter_mut().enumerate() {
            let line = &lines[stream * each + index];
            if S::PREFETCHES_STREAMS {
                prefetch(line.as_ptr().wrapping_add(PREFETCH_VALUES));
            }
            // One vector is enough to fetch the whole line.
            *sum = *sum + S::F32::load(simd, line);
        }
    }
    for sum in sums {
        black_box(sum.sum());
    }
    (each * STREAMS * LINE_VALUES * size_of::<f32>()) as f64
}
