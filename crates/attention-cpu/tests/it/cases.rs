//! Inputs that break other kernels.

use headspan_attention_cpu::*;
use ndarray::{Array1, Array2, Array3, Array4, ArrayD, Axis, array, s};

use crate::{assert_close, kernels, random, reference, rounding_kernels};

fn all_kernels() -> Vec<CpuAttention> {
    kernels(2).into_iter().chain([reference()]).collect()
}

fn boolean(visible: Array2<bool>) -> Options {
    let shape = [1, 1, visible.nrows(), visible.ncols()];
    let dense = DenseMask::new(shape, DenseValues::Boolean(visible.into_iter().collect()));
    Options::new(Mask::none().with_dense(dense.unwrap()))
}

#[test]
fn a_row_that_sees_no_key_gives_zeros_and_minus_infinity() {
    for tokens in [4, 20] {
        let x: Array2<f32> = random((tokens, 8), 0);
        let last_hidden =
            boolean(Array2::from_shape_fn((tokens, tokens), |(row, _)| row + 1 < tokens));
        for mut kernel in all_kernels() {
            let masked = kernel.compute_partial(&x, &x, &x, &last_hidden).unwrap();
            assert_eq!(masked.values.row(tokens - 1), Array1::zeros(8));
            assert_eq!(masked.log_sum_exp[tokens - 1], f32::NEG_INFINITY);
            assert!(masked.log_sum_exp[0].is_finite());

            let none = x.slice(s![..0, ..]);
            let empty = kernel.compute_partial(&x, none, none, &Options::default()).unwrap();
            assert_eq!(empty.values, Array2::zeros((tokens, 8)));
            assert_eq!(empty.log_sum_exp, Array1::from_elem(tokens, f32::NEG_INFINITY));
        }
    }
}

#[test]
fn nan_at_a_key_that_no_query_sees_has_no_effect() {
    for queries in [1, 30] {
        let holes = boolean(Array2::from_shape_fn((1, 300), |(_, key)| key % 100 != 50));
        let gap = Options::new(Mask::window(100).with_sinks(3));
        for (options, hidden) in [(holes, [50, 150, 250]), (gap, [3, 127, 170])] {
            let (q, clean): (Array2<f32>, Array2<f32>) =
                (random((queries, 16), 1), random((300, 16), 2));
            let mut dirty = clean.clone();
            hidden.into_iter().for_each(|key| dirty.row_mut(key).fill(f32::NAN));
            for mut kernel in all_kernels().into_iter().chain(rounding_kernels(2)) {
                let expected = kernel.compute(&q, &clean, &clean, &options).unwrap();
                assert_eq!(
                    kernel.compute(&q, &dirty, &dirty, &options).unwrap(),
                    expected,
                    "{kernel:?}"
                );
            }
        }
    }
}

#[test]
fn nan_at_a_visible_key_is_not_swallowed() {
    for queries in [1, 30] {
        let (q, v): (Array2<f32>, Array2<f32>) = (random((queries, 16), 1), random((1100, 16), 2));
        let mut k = v.clone();
        k[[5, 0]] = f32::NAN;
        for mut kernel in all_kernels().into_iter().chain(rounding_kernels(2)) {
            let result = kernel.compute(&q, &k, &v, &Options::default()).unwrap();
            assert!(result.iter().all(|value| value.is_nan()), "{kernel:?}");
        }
    }
}

#[test]
fn bf16_products_take_the_nearest_bf16_and_leave_f64_alone() {
    let (wide, options) = (random::<f64, _>((40, 24), 9), Options::default().with_scale(0.25));
    let x = wide.mapv(|value| value as f32);
    let rounded = x.mapv(bf16::from_f32);
    for (mut exact, mut kernel) in kernels(1).into_iter().zip(rounding_kernels(1)) {
        let result = kernel.compute(&x, &x, &x, &options).unwrap();
        assert_eq!(result, kernel.compute(&rounded, &rounded, &rounded, &options).unwrap());
        assert_ne!(result, exact.compute(&x, &x, &x, &options).unwrap());
        assert_eq!(
            kernel.compute(&wide, &wide, &wide, &options).unwrap(),
            exact.compute(&wide, &wide, &wide, &options).unwrap()
        );
    }
}

#[test]
fn causal_masks_align_bottom_right() {
    let (zeros, values) = (Array2::<f64>::zeros((5, 1)), array![[1.0], [2.0], [3.0], [4.0], [5.0]]);
    let (two, causal) = (s![..2, ..], Options::new(Mask::causal()));
    for mut kernel in all_kernels() {
        let few_queries = kernel.compute(zeros.slice(two), &zeros, &values, &causal).unwrap();
        assert_close(&few_queries, &[2.5, 3.0], 1e-15, &kernel);
        let few_keys =
            kernel.compute(&zeros, zeros.slice(two), values.slice(two), &causal).unwrap();
        assert_close(&few_keys, &[0.0, 0.0, 0.0, 1.0, 1.5], 1e-15, &kernel);
    }
}

#[test]
fn every_sequence_and_head_of_a_batch_equals_its_single_run() {
    let three: Array3<f32> = random((1, 3, 8), 3);
    let twice = ndarray::stack![Axis(0), three, three];
    for x in [twice, random((2, 4, 16, 8), 4)] {
        for mut kernel in all_kernels() {
            let causal = Options::new(Mask::causal());
            let batch = kernel.compute(&x, &x, &x, &causal).unwrap();
            for (sequence, head) in ndarray::indices((x.dim().0, x.dim().1)) {
                let one = x.slice(s![sequence, head, .., ..]);
                assert_eq!(
                    kernel.compute(one, one, one, &causal).unwrap(),
                    batch.slice(s![sequence, head, .., ..])
                );
            }
        }
    }
}

#[test]
fn seven_query_heads_per_kv_head_decode_in_a_large_batch() {
    let (q, kv): (Array4<f32>, Array4<f32>) =
        (random((70, 14, 1, 8), 5), random((70, 2, 1100, 8), 6));
    let expected = reference().compute(&q, &kv, &kv, &Options::default()).unwrap();
    for mut kernel in kernels(2) {
        assert_close(
            &kernel.compute(&q, &kv, &kv, &Options::default()).unwrap(),
            &expected,
            1e-5,
            &kernel,
        );
    }
}

#[test]
fn huge_and_hugely_negative_scores_lose_nothing() {
    // Every score is an integer that f32 holds exactly.
    for (queries, base) in [(1, 8e6), (1, -8e6), (20, 8e6), (20, -8e6)] {
        let q = Array2::<f32>::ones((queries, 2));
        let k = Array2::from_shape_fn((1200, 2), |(key, d)| [base, (key * 7 % 13) as f32][d]);
        let (v, options) = (random((1200, 4), 7), Options::default().with_scale(1.0));
        let small = &k - &array![base, 0.0];
        let expected = reference().compute(&q, &small, &v, &options).unwrap();
        for mut kernel in all_kernels() {
            assert_close(&kernel.compute(&q, &k, &v, &options).unwrap(), &expected, 1e-5, &kernel);
        }
    }
}

#[test]
fn views_with_any_strides_give_the_same_bits() {
    let x: Array3<f32> = random((40, 3, 24), 8);
    let token_major = x.view().permuted_axes([1, 0, 2]);
    for view in [token_major, token_major.slice(s![..;-1, ..;-2, 4..]), x.view().reversed_axes()] {
        let (dense, options) = (view.as_standard_layout(), Options::new(Mask::causal()));
        for mut kernel in all_kernels() {
            let expected = kernel.compute(&dense, &dense, &dense, &options).unwrap();
            assert_eq!(kernel.compute(view, view, view, &options).unwrap(), expected);
        }
    }
}

#[test]
fn wrong_shapes_are_refused_with_both_values() {
    let refusal = |q: &[usize], k: &[usize], v: &[usize]| {
        let [q, k, v] = [q, k, v].map(ArrayD::<f32>::zeros);
        CpuAttention::default().compute(&q, &k, &v, &Options::default()).unwrap_err().to_string()
    };
    assert_eq!(refusal(&[2, 8], &[3, 7], &[3, 8]), "the width of k is 7, but 8 was expected");
    assert_eq!(
        refusal(&[2, 8], &[3, 8], &[4, 8]),
        "the number of tokens of v is 4, but 3 was expected"
    );
    assert_eq!(refusal(&[8], &[8], &[8]), "the number of axes is 1, but 2 was expected");
    assert!(refusal(&[3, 2, 8], &[2, 2, 8], &[2, 2, 8]).contains("3 query heads"));
    assert!(refusal(&[2, 0], &[2, 0], &[2, 8]).contains("at least 1"));
}

#[test]
fn the_flash_kernels_scratch_stays_small_at_any_length() {
    let (row, mut kernel) = (Array2::<f32>::ones((1, 128)), CpuAttention::default());
    let long = |tokens: usize| row.broadcast((tokens, 128)).unwrap();
    for (queries, keys, mask) in [(5000, 1 << 20, Mask::window(8)), (1, 1 << 17, Mask::none())] {
        kernel.compute(long(queries), long(keys), long(keys), &Options::new(mask)).unwrap();
    }
    assert!((1..1 << 20).contains(&kernel.flash_scratch_bytes()));
}
