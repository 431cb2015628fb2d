//! Borrowed masks of every type and layout, and padding that is skipped.

use headspan_attention_cpu::*;
use ndarray::{Array2, Array4, ArrayView4, s};

use crate::{assert_close, kernels, random, reference};

const KEYS: usize = 270;

/// Two sequences, and four query heads on two KV heads.
fn arrays<T: Element>(queries: usize) -> [Array4<T>; 3] {
    [random((2, 4, queries, 8), 1), random((2, 2, KEYS, 8), 2), random((2, 2, KEYS, 5), 3)]
}

/// The reference takes its mask from a copy that `MaskView` has no part in.
fn check<T: MaskElement + Copy>(queries: usize, mask: ArrayView4<T>, bias: fn(T) -> f64) {
    let values = DenseValues::F64(mask.iter().map(|&value| bias(value)).collect());
    let owned = Mask::none().with_dense(DenseMask::new(mask.dim().into(), values).unwrap());
    let ([q, k, v], plain) = (arrays::<f32>(queries), Options::default());
    let expected = reference().compute(&q, &k, &v, &Options::new(owned)).unwrap();
    for mut kernel in kernels(2).into_iter().chain([reference()]) {
        let actual = kernel.compute_masked(&q, &k, &v, mask, &plain).unwrap();
        assert_close(&actual, &expected, 1e-5, &(&kernel, mask.shape(), mask.strides()));
    }
}

#[test]
fn every_type_broadcast_and_stride_of_mask_equals_the_reference() {
    fn in_every_type(queries: usize, layout: fn(Array4<f64>) -> Array4<f64>, shape: [usize; 4]) {
        let biases =
            layout(random(shape, 4)).mapv_into(|x| if x < -1.0 { f64::NEG_INFINITY } else { x });
        // `map` keeps the strides of an array without gaps.
        check(queries, biases.view(), f64::from);
        check(queries, biases.map(|&x| x as f32).view(), f64::from);
        check(queries, biases.map(|&x| f16::from_f64(x)).view(), f64::from);
        check(queries, biases.map(|&x| bf16::from_f64(x)).view(), f64::from);
        let hide = |visible| if visible { 0.0 } else { f64::NEG_INFINITY };
        check(queries, biases.map(|&x| x > 0.0).view(), hide);
    }
    for queries in [1, 19] {
        for shape in [[2, 4, queries, KEYS], [2, 1, 1, KEYS], [1, 4, queries, 1]] {
            in_every_type(queries, |dense| dense, shape);
        }
        in_every_type(queries, |keys_first| keys_first.reversed_axes(), [KEYS, queries, 1, 2]);
        in_every_type(queries, |x| x.slice_move(s![.., .., ..;-1, ..;-1]), [1, 4, queries, KEYS]);
        let row: Array2<f32> = random((1, KEYS), 5);
        check(queries, row.broadcast((2, 4, queries, KEYS)).unwrap(), f64::from);
    }
}

#[test]
fn nan_behind_minus_infinity_has_no_effect() {
    for (queries, rows) in [(1, 1), (30, 1), (30, 30)] {
        let ([q, k, v], options) = (arrays::<f32>(queries), Options::default());
        let (mut bias, mut dirty) = (random::<f32, _>((rows, KEYS), 6), [k.clone(), v.clone()]);
        for hidden in [5..6, 128..256] {
            bias.slice_mut(s![.., hidden.clone()]).fill(f32::NEG_INFINITY);
            dirty
                .iter_mut()
                .for_each(|x| x.slice_mut(s![.., .., hidden.clone(), ..]).fill(f32::NAN));
        }
        for mut kernel in kernels(2) {
            let clean = kernel.compute_masked(&q, &k, &v, &bias, &options).unwrap();
            assert_eq!(
                kernel.compute_masked(&q, &dirty[0], &dirty[1], &bias, &options).unwrap(),
                clean
            );
        }
    }
}

/// The first sequence is padded on the right, and the second on the left. Query 3 has only padding.
fn padding(bias: f32) -> Array4<f32> {
    Array4::from_shape_fn((2, 1, 40, KEYS), |(sequence, _, query, key)| {
        if query != 3 && [key < 100, key >= 140][sequence] { 0.0 } else { bias }
    })
}

#[test]
fn skipping_finite_padding_changes_no_bit() {
    let [q, k, v] = arrays::<f32>(40);
    // So large a value in one sequence keeps all padding from being skipped.
    let mut huge = v.clone();
    huge[[0, 0, 0, 0]] = 1e30;
    for bias in [-1e4, -1e9, f32::MIN] {
        for mask in [Mask::none(), Mask::causal().with_top_left()] {
            let (padding, options) = (padding(bias), Options::new(mask));
            for mut kernel in kernels(2) {
                let [skipped, computed] = [&v, &huge]
                    .map(|v| kernel.compute_masked(&q, &k, v, &padding, &options).unwrap());
                assert_eq!(skipped.slice(s![.., .., .., 1..]), computed.slice(s![.., .., .., 1..]));
                assert!(skipped.slice(s![.., .., 3, ..]).iter().all(|&mean| mean != 0.0));
            }
        }
    }
}

#[test]
fn finite_padding_that_can_matter_is_not_skipped() {
    let ([q, k, v], options) = (arrays::<f64>(40), Options::default());
    let (mut loud, mut nan) = (k.clone(), v.clone());
    loud.slice_mut(s![0, .., 200, ..]).fill(1e5);
    nan[[0, 0, 200, 0]] = f64::NAN;
    let padding = padding(-1e4);
    let expected = reference().compute_masked(&q, &loud, &v, &padding, &options).unwrap();
    for mut kernel in kernels(2) {
        let actual = kernel.compute_masked(&q, &loud, &v, &padding, &options).unwrap();
        assert_close(&actual, &expected, 1e-9, &kernel);
        assert!(
            kernel.compute_masked(&q, &k, &nan, &padding, &options).unwrap()[[0, 0, 39, 0]]
                .is_nan()
        );
    }
}

#[test]
fn the_least_f64_is_still_a_finite_bias_in_f32() {
    let (zeros, v) =
        (Array2::<f32>::zeros((20, 1)), Array2::from_shape_fn((20, 1), |(key, _)| key as f32));
    let least = Array2::from_elem((1, 20), f64::MIN);
    for mut kernel in kernels(1) {
        let result =
            kernel.compute_masked(&zeros, &zeros, &v, &least, &Options::default()).unwrap();
        assert_close(&result, &[9.5; 20], 1e-5, &kernel);
    }
}
