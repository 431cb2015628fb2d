//! What lets every instruction set give the same bits with bf16 products.

use headspan_simd::{
    Factor, Isa, Simd, Target, Update, Vector, dispatch, pair_columns, pair_product, pair_rows,
    round_to_bf16,
};

fn nearest(value: f32) -> f32 {
    f32::from_bits(round_to_bf16(value))
}

#[test]
fn a_vector_rounds_to_the_nearest_bf16() {
    fn round<S: Simd>(simd: S, values: &mut [f32]) {
        for values in values.chunks_mut(S::F32::LANES) {
            S::F32::load(simd, values).round_to_bf16().store(values);
        }
    }
    // Every bf16 in the stated range, with ties, their neighbours and the ends of the gap above it.
    let lows = [0, 1, 0x7fff, 0x8000, 0x8001, 0xfffe, 0xffff, 0x5a5a];
    let values =
        (0..=u32::from(u16::MAX)).flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)));
    let in_range = |value: f32| value.is_normal() && value.abs() < (1_u128 << 111) as f32;
    let values: Vec<_> = values.map(|value| if in_range(value) { value } else { 0.0 }).collect();
    for target in Target::available() {
        let mut rounded = values.clone();
        dispatch!(target, |simd| round(simd, &mut rounded));
        for (&value, rounded) in values.iter().zip(rounded) {
            assert_eq!(rounded, nearest(value), "{target:?}: {:#x}", value.to_bits());
        }
    }
}

/// On a CPU with AVX-512 BF16, this holds its dot product to what the other sets do in its place.
#[test]
fn a_product_of_pairs_is_one_fused_chain_that_takes_the_second_of_each_pair_first() {
    let noise = |len: usize, seed: f32| -> Vec<f32> {
        (0..len).map(|index| (index as f32 * seed).sin() * (1 << (index % 11)) as f32).collect()
    };
    for target in Target::available().filter(|target| target.isa() != Isa::Portable) {
        let (rows, depth, width) = (9, 64, target.lanes::<f32>());
        let (a, b) = (noise(rows * depth, 0.7), noise(depth * width, 1.3));
        let (mut paired_a, mut paired_b, mut c) =
            (a.clone(), b.clone(), vec![f32::NAN; rows * width]);
        pair_columns(target, &mut paired_a);
        pair_rows(target, &mut paired_b, width);
        let pairs = Factor { values: &paired_a, row_stride: depth / 2, depth_stride: 1 };
        pair_product(target, pairs, &paired_b[..b.len() / 2], &mut c, width, Update::Replace);
        for (at, actual) in c.into_iter().enumerate() {
            let expected = (0..depth).map(|turn| turn ^ 1).fold(0.0, |sum, step| {
                nearest(a[at / width * depth + step])
                    .mul_add(nearest(b[step * width + at % width]), sum)
            });
            assert_eq!(actual, expected, "{target:?}");
        }
    }
}
