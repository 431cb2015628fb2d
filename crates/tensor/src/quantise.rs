//! Symmetric 8-bit quantisation of a block: `value ≈ scale · byte`, with bytes in −127..=127.
//!
//! Both functions inline, and compile to the vector instructions of their caller.

/// The scale that takes the largest magnitude to 127. It is NaN if any value is.
#[inline(always)]
pub fn scale(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and an integer maximum vectorises where a float one cannot.
    let largest = values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()));
    f32::from_bits(largest) / 127.0
}

/// Rounds each value over `scale`, which is at least the block's own [`scale`], to the nearest byte.
#[inline(always)]
pub fn round(values: &[f32], scale: f32, bytes: &mut [i8]) {
    /// Adding this leaves the nearest integer in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    for (byte, value) in bytes.iter_mut().zip(values) {
        *byte = (value * inverse + ROUNDER).to_bits() as i8;
    }
}
