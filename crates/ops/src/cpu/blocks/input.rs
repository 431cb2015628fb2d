//! From a token's activations to bytes.

use bytemuck::cast;
use headspan_simd::bytes::{ByteUnit, Products};
use headspan_tensor::quantise;

use super::layout::{Layout, SLICE, SLICE_QUADS};
use crate::cpu::rounded::{Input, Run};

/// The most that four inputs which share half a lane add up to in magnitude, beside wide levels.
/// Rounding adds up to 2, and 254 · 128 fits in 16 bits.
const FOUR_INPUTS: f32 = 252.0;

/// Writes the groups of one token, each `stride` groups after the last.
pub(super) fn quantise<U: ByteUnit, const TYPE: usize>(
    unit: U,
    centre: u8,
    token: Input,
    stride: usize,
    out: &mut [u32],
) {
    unit.enter(
        #[inline(always)]
        || {
            let arithmetic = const { Layout::ALL[TYPE].arithmetic };
            let (quads, words) = (arithmetic.quads, arithmetic.input_words(U::PRODUCTS));
            let (groups, runs) = (SLICE_QUADS / quads, arithmetic.runs(U::PRODUCTS));
            for index in 0..token.len() / SLICE {
                let Run { scale, bytes } = token.run(
                    index,
                    #[inline(always)]
                    |slice| input_scale(slice, arithmetic.wide),
                );
                let bytes: [u32; SLICE_QUADS] = cast(bytes);
                for group in 0..groups {
                    let out = &mut out[(index * groups + group) * stride * words..][..words];
                    let bytes = &bytes[group * quads..][..quads];
                    out[..quads].copy_from_slice(bytes);
                    out[quads] = scale.to_bits();
                    if arithmetic.offsets {
                        let [low, high] = half_sums(bytes);
                        out[quads + 1] = ((low + high) as f32).to_bits();
                    }
                    for run in 0..if arithmetic.centred { runs } else { 0 } {
                        let [low, high] = half_sums(&bytes[run * quads / runs..][..quads / runs]);
                        let (low, high) = (-i32::from(centre) * low, -i32::from(centre) * high);
                        out[arithmetic.corrections_at() + run] = match U::PRODUCTS {
                            Products::Halves => cast([low as i16, high as i16]),
                            Products::Unsigned | Products::Signed => cast(low + high),
                        };
                    }
                }
            }
        },
    );
}

/// The sums of the bytes in the low halves of some quads, and of those in the high halves.
#[inline(always)]
fn half_sums(quads: &[u32]) -> [i32; 2] {
    // Raised by 128, the bytes of both halves add side by side with no carry between them.
    let mut both = 0_u32;
    for quad in quads {
        let raised = quad ^ 0x8080_8080;
        both = both.wrapping_add((raised & 0x00ff_00ff) + (raised >> 8 & 0x00ff_00ff));
    }
    let raised_by = 2 * 128 * quads.len() as i32;
    [(both & 0xffff) as i32 - raised_by, (both >> 16) as i32 - raised_by]
}

/// The scale of a slice of an input, beside levels that are `wide` or not.
#[inline(always)]
pub(in crate::cpu) fn input_scale(slice: &[f32; SLICE], wide: bool) -> f32 {
    if wide { wide_scale(slice) } else { quantise::scale(slice) }
}

/// The scale for levels that take all of a byte. It also keeps the sum of each pair of inputs
/// within a byte, and each half lane of two quads within [`FOUR_INPUTS`], so that AVX2 can add
/// their products in 16 bits. Every instruction set takes this scale, to get the same bits.
#[inline(always)]
fn wide_scale(slice: &[f32; SLICE]) -> f32 {
    // Swaps of whole words compile to shuffles, where an index such as `at ^ 1` gives gathers.
    let mut neighbours: [u64; SLICE / 2] = cast(*slice);
    neighbours.iter_mut().for_each(|pair| *pair = pair.rotate_left(32));
    let (neighbours, mut pairs): ([f32; SLICE], _) = (cast(neighbours), [0.0; SLICE]);
    for at in 0..SLICE {
        pairs[at] = slice[at].abs() + neighbours[at].abs();
    }
    let [a, b, c, d, e, f, g, h]: [[f32; 4]; SLICE_QUADS] = cast(pairs);
    let (beside, mut bounds): ([f32; SLICE], _) = (cast([b, a, d, c, f, e, h, g]), [0.0; SLICE]);
    for at in 0..SLICE {
        // Magnitudes order as their bits do, with NaN on top.
        let bits = |value: f32| value.abs().to_bits();
        let largest = bits(slice[at]).max(bits(slice[at] + neighbours[at]));
        let four = (pairs[at] + beside[at]) * (127.0 / FOUR_INPUTS);
        bounds[at] = f32::from_bits(largest.max(bits(four)));
    }
    quantise::scale(&bounds)
}
