//! The CPU's operations against their definitions, on every instruction set of this CPU.

use headspan_ops::*;
use headspan_simd::Isa;
use headspan_tensor::{Cpu, DType, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

fn each_isa(threads: usize) -> impl Iterator<Item = CpuOps> {
    let cpu = Cpu::new(threads).unwrap();
    Isa::available().into_iter().map(move |isa| CpuOps::new(cpu.clone()).with_isa(isa).unwrap())
}

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// Values that all three weight types hold exactly.
fn weights(len: usize, seed: u64) -> Vec<f32> {
    random(len, seed).into_iter().map(|value| (value * 128.0).round() / 128.0).collect()
}

fn load(ops: &mut CpuOps, values: &[f32], columns: usize, dtype: DType) -> CpuWeight {
    let encode = |&value: &f32| match dtype {
        DType::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        DType::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    let stored: Vec<u8> = values.iter().flat_map(encode).collect();
    let read = |first: usize, to: &mut [u8]| {
        to.copy_from_slice(&stored[first * columns * dtype.size()..][..to.len()]);
        Ok::<_, Error>(())
    };
    ops.weight(Matrix { rows: values.len() / columns, columns, dtype }, read).unwrap()
}

fn product(weights: &[f32], input: &[f32], columns: usize) -> Vec<f64> {
    let dot =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
    input
        .chunks(columns)
        .flat_map(|token| weights.chunks(columns).map(move |row| dot(row, token)))
        .collect()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (index, (&a, &e)) in actual.iter().zip(expected).enumerate() {
        assert!((f64::from(a) - e).abs() <= tolerance, "element {index} is {a}, not {e}");
    }
}

/// Each block of 32 of each row, rounded to bytes of the scale that `scale_of` finds for it.
fn through_bytes(values: &[f32], columns: usize, scale_of: fn(&[f32]) -> f32) -> Vec<f32> {
    let block = |block: &[f32]| {
        let scale = scale_of(block).max(1e-30);
        block.iter().map(|x| (x * scale.recip()).round_ties_even() * scale).collect::<Vec<_>>()
    };
    values.chunks(columns).flat_map(|row| row.chunks(32)).flat_map(block).collect()
}

fn weight_scale(block: &[f32]) -> f32 {
    let scale = block.iter().fold(0.0, |most, x| x.abs().max(most)) / 127.0;
    f32::from_bits(scale.to_bits().next_multiple_of(1 << 16))
}

fn input_scale(block: &[f32]) -> f32 {
    let pairs = block.chunks(2).map(|pair| pair.iter().sum());
    block.iter().copied().chain(pairs).fold(0.0, |most, x| x.abs().max(most)) / 127.0
}

const MODES: [(WeightFormat, Activations); 3] = [
    (WeightFormat::Native, Activations::F32),
    (WeightFormat::Native, Activations::Bf16),
    (WeightFormat::Q8, Activations::F32),
];

fn shapes() -> impl Strategy<Value = (usize, usize, usize, DType, u64)> {
    (
        select(&[1, 2, 4, 5, 8, 9, 17, 35][..]),
        select(&[1, 15, 16, 17, 47, 49, 101, 130][..]),
        select(&[1, 2, 31, 32, 33, 64, 72, 129][..]),
        select(&[DType::F32, DType::F16, DType::Bf16][..]),
        any::<u64>(),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_format_multiplies_the_values_that_it_promises((tokens, rows, columns, dtype, seed) in shapes()) {
        let (matrix, input) = (weights(rows * columns, seed), random(tokens * columns, !seed));
        let gate: Vec<_> = matrix.iter().rev().copied().collect();
        for (format, activations) in MODES {
            let held = |values: &[f32]| match format {
                WeightFormat::Q8 => through_bytes(values, columns, weight_scale),
                _ => values.to_vec(),
            };
            let seen = match (format, activations) {
                (WeightFormat::Q8, _) => through_bytes(&input, columns, input_scale),
                (_, Activations::Bf16) => input.iter().map(|&x| bf16::from_f32(x).to_f32()).collect(),
                _ => input.clone(),
            };
            let (plain, gates) = (product(&held(&matrix), &seen, columns), product(&held(&gate), &seen, columns));
            let gated: Vec<_> = plain.iter().zip(gates).map(|(up, x)| up * x / (1.0 + (-x).exp())).collect();

            for ops in each_isa(2) {
                let mut ops = ops.with_weights(format).with_activations(activations);
                let [up, gate] = [&matrix, &gate].map(|values| load(&mut ops, values, columns, dtype));
                let mut out = vec![f32::NAN; tokens * rows];
                ops.linear(&up, 0..rows, &input, &mut out).unwrap();
                assert_close(&out, &plain, 2e-5);
                ops.swiglu(&gate, &up, 0..rows, &input, &mut out).unwrap();
                assert_close(&out, &gated, 2e-4);

                let mut looked_up = vec![f32::NAN; 3 * columns];
                ops.embed(&up, 5, &[4, 4 + rows as u32, 5 + rows as u32], &mut looked_up).unwrap();
                let zeros = vec![0.0; columns];
                prop_assert_eq!(looked_up, [&zeros, &held(&matrix)[(rows - 1) * columns..], &zeros].concat());
            }
        }
    }

    #[test]
    fn bits_depend_on_neither_tokens_nor_threads_nor_rows(
        (tokens, rows, columns, dtype, seed) in shapes(),
        cut in 0.0..1.0,
    ) {
        let (matrix, input) = (weights(rows * columns, seed), random(tokens * columns, !seed));
        let cut = (cut * rows as f64) as usize;
        for (format, activations) in MODES {
            for (one, three) in each_isa(1).zip(each_isa(3)) {
                let [mut one, mut three] = [one, three].map(|ops| ops.with_weights(format).with_activations(activations));
                let (whole, share) = (load(&mut three, &matrix, columns, dtype), load(&mut one, &matrix[cut * columns..], columns, dtype));
                let (mut together, mut alone) = (vec![f32::NAN; tokens * (rows - cut)], vec![f32::NAN; rows - cut]);
                three.swiglu(&whole, &whole, cut..rows, &input, &mut together).unwrap();
                for (token, expected) in input.chunks(columns).zip(together.chunks(rows - cut)) {
                    one.swiglu(&share, &share, 0..rows - cut, token, &mut alone).unwrap();
                    prop_assert_eq!(&alone, expected);
                }
            }
        }
    }

    #[test]
    fn top_k_equals_a_stable_sort(logits in prop::collection::vec(-40..40_i8, 1..700), k in 1..90_usize) {
        let logits: Vec<_> = logits.into_iter().map(|x| if x < -30 { f32::NEG_INFINITY } else { x.into() }).collect();
        let mut order: Vec<_> = (0..logits.len() as u32).collect();
        order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        order.truncate(k);
        let (mut values, mut columns) = (vec![f32::NAN; order.len()], vec![0; order.len()]);
        CpuOps::new(Cpu::single_threaded()).top_k(&logits, logits.len(), &mut values, &mut columns).unwrap();
        prop_assert_eq!(values, order.iter().map(|&column| logits[column as usize]).collect::<Vec<_>>());
        prop_assert_eq!(columns, order);
    }
}

#[test]
fn a_product_of_many_blocks_and_reads_is_whole() {
    let (tokens, rows, columns) = (541, 70, 2050);
    let (matrix, input) = (weights(rows * columns, 1), weights(tokens * columns, 2));
    let mut ops = CpuOps::new(Cpu::new(2).unwrap());
    let (weight, mut out) =
        (load(&mut ops, &matrix, columns, DType::Bf16), vec![f32::NAN; tokens * rows]);
    ops.linear(&weight, 0..rows, &input, &mut out).unwrap();
    // These products and all their partial sums are exact in f32.
    assert_close(&out, &product(&matrix, &input, columns), 0.0);
}

#[test]
fn the_largest_bytes_do_not_saturate() {
    // Each pair rounds up on both sides, to the largest sum that an input may have.
    let input = [[63.5, 63.5], [-63.5, -63.5], [127.0, -127.0], [127.0, 0.0]].concat().repeat(8);
    let matrix = [[127.0; 64], [-127.0; 64]].concat();
    for ops in each_isa(1) {
        let mut ops = ops.with_weights(WeightFormat::Q8);
        let (weight, mut out) = (load(&mut ops, &matrix, 64, DType::F32), [f32::NAN; 2]);
        ops.linear(&weight, 0..2, &input, &mut out).unwrap();
        assert_eq!(out, [8.0 * 127.0 * 127.0, -8.0 * 127.0 * 127.0]);
        ops.linear(&weight, 0..2, &[1.0; 64], &mut out).unwrap();
        assert_close(&out, &[64.0 * 127.0, -64.0 * 127.0], 64.5);
    }
}

fn normed(row: &[f32], gain: &[f32]) -> Vec<f64> {
    let mean = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / row.len() as f64;
    row.iter()
        .zip(gain)
        .map(|(&x, &gain)| f64::from(x) * f64::from(gain) / (mean + 0.01).sqrt())
        .collect()
}

#[test]
fn the_norm_adds_its_update_first() {
    let (tokens, width) = (37, 41);
    let (start, update, gain) =
        (random(tokens * width, 1), random(tokens * width, 2), random(width, 3));
    let sum: Vec<_> = start.iter().zip(&update).map(|(a, b)| a + b).collect();
    for mut ops in each_isa(2) {
        let (mut residual, mut out) = (start.clone(), vec![f32::NAN; sum.len()]);
        ops.rms_norm(
            &mut residual,
            Some(&update),
            Norm { weight: &gain[..], epsilon: 0.01 },
            &mut out,
        )
        .unwrap();
        assert_eq!(residual, sum);
        assert_close(
            &out,
            &sum.chunks(width).flat_map(|row| normed(row, &gain)).collect::<Vec<_>>(),
            1e-6,
        );
    }
}

#[test]
fn rope_norms_and_turns_queries_and_keys_but_not_values() {
    let (tokens, dim) = (19, 42);
    let (start, angles, gains) =
        (random(tokens * 4 * dim, 1), random(tokens * dim, 2), [random(dim, 3), random(dim, 4)]);
    let turn = |(index, head): (usize, &[f32])| -> Vec<f64> {
        if index % 4 == 3 {
            return head.iter().map(|&x| x.into()).collect();
        }
        let (head, half) = (normed(head, &gains[index % 4 / 2]), dim / 2);
        let angle = |at: usize| f64::from(angles[index / 4 * dim + at]);
        let partner = |i: usize| if i < half { -head[i + half] } else { head[i - half] };
        (0..dim).map(|i| head[i] * angle(i % half) + partner(i) * angle(half + i % half)).collect()
    };
    let expected: Vec<_> = start.chunks(dim).enumerate().flat_map(turn).collect();
    for mut ops in each_isa(2) {
        let norms = Some(gains.each_ref().map(|gain| Norm { weight: &gain[..], epsilon: 0.01 }));
        let mut qkv = start.clone();
        ops.rope(
            &mut qkv,
            Rotation { query_heads: 2, kv_heads: 1, dim, angles: &angles[..], norms },
        )
        .unwrap();
        assert_close(&qkv, &expected, 1e-6);
    }
}

#[test]
fn a_failed_read_and_a_wrong_shape_are_errors() {
    let mut ops = CpuOps::new(Cpu::new(2).unwrap());
    let matrix = Matrix { rows: 4, columns: 4, dtype: DType::F32 };
    assert_eq!(
        ops.weight(matrix, |_, _| Err(Error::Shape("cut off"))).unwrap_err(),
        Error::Shape("cut off")
    );
    let weight = load(&mut ops, &[0.0; 16], 4, DType::F32);
    assert_eq!(
        ops.linear(&weight, 2..5, &[0.0; 4], &mut [0.0; 3]),
        Err(Error::Rows { wanted: 2..5, rows: 4 })
    );
    assert!(ops.linear(&weight, 0..4, &[0.0; 5], &mut [0.0; 4]).is_err());
    let (query_heads, angles) = (usize::MAX, &[0.0; 2][..]);
    let rotation = Rotation { query_heads, kv_heads: 1, dim: 2, angles, norms: None };
    assert!(ops.rope(&mut [0.0; 2], rotation).is_err());
}
