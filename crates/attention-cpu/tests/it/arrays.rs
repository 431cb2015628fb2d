//! The forms of a call on arrays, and whom their errors blame.

use headspan_attention_cpu::*;
use ndarray::{Array, Array3, Array4, ArrayD, ArrayRef4, s};

use crate::{assert_close, random};

#[test]
fn any_output_gets_the_rounded_bits_of_a_new_one() {
    fn check<O: Storage>(x: &ArrayRef4<f32>, options: &Options) {
        let mut kernel = CpuAttention::default();
        let expected = kernel.compute(x, x, x, options).unwrap().mapv(|x| O::from_f64(x.into()));
        let nan = |shape: [usize; 4]| Array::from_elem(shape, O::from_f64(f64::NAN));
        for mut out in [
            nan([2, 3, 20, 8]),
            nan([2, 20, 3, 8]).permuted_axes([0, 2, 1, 3]),
            nan([8, 20, 3, 2]).reversed_axes(),
            nan([2, 3, 40, 9]).slice_move(s![.., .., ..;-2, 1..]),
        ] {
            kernel.compute_into(x, x, x, None, options, &mut out).unwrap();
            assert_eq!(out, expected);
        }
    }
    let x = random((2, 3, 20, 8), 0);
    for options in
        [Options::new(Mask::causal()), Options::default().with_lengths([(7, 20), (20, 3)])]
    {
        check::<f32>(&x, &options);
        check::<f64>(&x, &options);
        check::<f16>(&x, &options);
        check::<bf16>(&x, &options);
    }
}

#[test]
fn a_ragged_decode_loop_with_a_rollback_equals_one_call() {
    let [q, k, v]: [Array4<f32>; 3] =
        [(4, 1), (2, 2), (2, 3)].map(|(heads, seed)| random((2, heads, 140, 16), seed));
    let options = Options::new(Mask::window(50).with_alibi([0.4, 0.3, 0.2, 0.1])).with_softcap(2.0);
    let (mut kernel, mut cache) = (CpuAttention::default(), KvCache::new(DType::F32));
    let whole = kernel.compute(&q, &k, &v, &options).unwrap();

    let ragged = options.clone().with_lengths([(140, 140), (126, 126)]);
    kernel.compute_cached(&mut cache, &q, &k, &v, &ragged).unwrap();
    assert_eq!(cache.lengths(), [140, 126]);
    cache.truncate(0, 126);
    for token in 126..131 {
        let new = s![.., .., token..=token, ..];
        let step =
            kernel.compute_cached(&mut cache, q.slice(new), k.slice(new), v.slice(new), &options);
        assert_close(&step.unwrap(), whole.slice(new), 1e-5, &token);
    }
    let narrow = kernel.compute_cached(
        &mut cache,
        q.view(),
        k.view(),
        v.slice(s![.., .., .., ..8]),
        &options,
    );
    assert_eq!(narrow.unwrap_err().to_string(), "the width of v is 8, but 16 was expected");
    assert_eq!(cache.lengths(), [131, 131]);
}

#[test]
fn a_mask_that_is_too_large_is_refused_by_the_checked_forms() {
    let (x, mut kernel) = (Array3::<f32>::ones((4, 200, 2)), CpuAttention::default());
    for shape in [[1, 1, 256, 256], [1, 10, 200, 200]] {
        let flags = Array4::from_elem(shape, true);
        let owned =
            Options::new(Mask::none().with_dense(MaskView::from(&flags).to_dense().unwrap()));
        let wrong = Error::MaskShape { mask: shape, scores: [1, 4, 200, 200] };
        assert_eq!(
            kernel.compute_masked(&x, &x, &x, &flags, &Options::default()),
            Err(wrong.clone())
        );
        assert_eq!(
            kernel.compute_into(&x, &x, &x, None, &owned, &mut x.clone()),
            Err(wrong.clone())
        );
        assert_eq!(kernel.compute(&x, &x, &x, &owned.clone().with_exact_mask()), Err(wrong));
        assert_close(&kernel.compute(&x, &x, &x, &owned).unwrap(), &x, 1e-6, &"its corner");
    }
}

#[test]
fn an_error_blames_the_argument_that_is_wrong() {
    let zeros = |shape: &[usize]| ArrayD::<f32>::zeros(shape);
    let (x, flat, plain) = (zeros(&[2, 5, 8]), zeros(&[8]), Options::default());
    let mut kernel = CpuAttention::default();
    let mut with = |options: Options| kernel.compute(&x, &x, &x, &options).map(drop);
    for (outcome, message) in [
        (
            with(plain.clone().with_lengths([(6, 5)])),
            "a number of queries in `lengths` is 6, but can be at most 5",
        ),
        (
            with(plain.clone().with_key_part(3, 7)),
            "the end of the key part is 8, but can be at most 7",
        ),
        (
            with(Options::new(Mask::none().with_alibi([1.0; 3]))),
            "the number of ALiBi slopes is 3, but 2 was expected",
        ),
        (
            kernel.compute(&x, &x, &flat, &plain).map(drop),
            "the number of axes of v is 1, but 2 was expected",
        ),
        (
            kernel.compute_masked(&x, &x, &x, &zeros(&[1; 5]), &plain).map(drop),
            "the number of axes of the mask is 5, but can be at most 4",
        ),
        (
            kernel.compute_into(&x, &x, &x, None, &plain, &mut zeros(&[2, 4, 8])),
            "the number of tokens of the output is 4, but 5 was expected",
        ),
    ] {
        assert_eq!(outcome.unwrap_err().to_string(), message);
    }
}

#[test]
fn a_broadcast_input_that_is_too_large_to_copy_is_an_error() {
    let (q, zero) = (Array4::<f32>::zeros((1, 1, 1, 64)), ndarray::arr0(0.0_f32));
    // More bytes than an address space has, so that no system can promise them.
    let k = zero.broadcast((1, 1, 1 << 52, 64)).unwrap();
    let refused = CpuAttention::default().compute(&q, k, k, &Options::default());
    assert_eq!(
        refused.unwrap_err().to_string(),
        format!("out of memory: {} bytes were needed", 1_u64 << 60)
    );
}
