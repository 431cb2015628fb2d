//! One call on tensors, with each option that changes scores or moves their bounds.

use headspan_attention::{Attention, Call, Heads, Order, Problem, Serial};
use headspan_attention_cuda::ndarray::Array;
use headspan_attention_cuda::*;
use headspan_tensor::Device;

use crate::support::{Inputs, assert_close, gpu, random, tolerance, widened};

#[test]
#[ignore = "needs a GPU"]
fn each_extension_equals_the_reference_on_every_rung_that_takes_it() {
    let problem = || Problem::new(Heads::new(2, 1, 64), [(1, 150), (40, 150), (140, 30)]);
    for (problem, is_fast) in [
        (problem().with_mask(Mask::around(20, 7)), true),
        (problem().with_mask(Mask::causal().with_top_left()), true),
        (problem().with_mask(Mask::window(9).with_key_lengths([145, 120, 0])), true),
        (problem().with_mask(Mask::none().with_alibi([0.1, 0.02])), false),
        (problem().with_mask(Mask::none().with_top_left().with_alibi([0.1, 0.02])), false),
        (problem().with_softcap(0.7), false),
    ] {
        let (inputs, mut free) = (
            Inputs::<bf16, bf16>::new(&problem, Order::TokenMajor, 0),
            CudaAttention::new(gpu()).unwrap(),
        );
        let (actual, expected) = (inputs.answer(&mut free), inputs.answer(&mut Serial::default()));
        let bound = tolerance(headspan_tensor::DType::Bf16, free.last_rungs());
        assert_close(&actual.values, &expected.values, bound, &problem);
        if is_fast {
            inputs.check(0);
        } else {
            assert_eq!(free.last_rungs(), [Rung::Plain]);
        }
    }
}

/// Ragged sequences, with the tokens first in the queries and last in the keys.
fn on_views<D: Device>(
    device: &D,
    compute: impl FnOnce(&Tensors<D, f32, f32>, &Options) -> Tensor<D, f32>,
) -> Vec<f64> {
    let [q, k, v] = [[2, 5, 4, 8], [2, 2, 8, 9], [2, 2, 11, 3]].map(|shape| {
        let values = random::<f32>(shape.iter().product(), shape[1] as u64);
        Tensor::from_array(device, &Array::from_shape_vec(shape, values).unwrap()).unwrap()
    });
    let tensors = Tensors {
        q: q.view().permute(&[0, 2, 1, 3]).unwrap(),
        k: k.view().permute(&[0, 1, 3, 2]).unwrap(),
        v: v.view().slice(2, 2..11).unwrap(),
    };
    let result = compute(&tensors, &Options::new(Mask::causal()).with_lengths([(3, 9), (5, 6)]));
    assert_eq!(result.shape(), [2, 4, 5, 3]);
    widened(result.to_array(device).unwrap().as_slice().unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn strided_and_ragged_tensors_equal_the_reference() {
    let (gpu, mut serial) = (gpu(), Serial::default());
    let cpu = serial.device().clone();
    let expected = on_views(&cpu, |tensors, options| {
        let problem = options.problem(tensors.shapes().unwrap()).unwrap();
        let attend = |Call { q, k, v, out }: Call<_, _, _>| serial.attend(&problem, q, k, v, out);
        tensors.attend_with(&cpu, &problem, attend).unwrap()
    });
    let mut kernel = CudaAttention::new(gpu.clone()).unwrap();
    let actual = on_views(&gpu, |tensors, options| kernel.compute(tensors, options).unwrap());
    assert_close(&actual, &expected, 1e-5, &"tensors");
}
