//! Sizes that fill a real card, which the emulator would take hours for. The reference would too,
//! so the fast rungs are held against the plain one.

use headspan_attention::{Heads, Mask, Order, Problem};
use headspan_attention_cuda::{CudaAttention, Rung};
use headspan_tensor::{DType, bf16};

use crate::support::{Inputs, assert_close, gpu, rungs, skip_unless_chosen, tolerance};

#[test]
#[ignore = "needs a GPU"]
fn long_prefill_chunks_and_decode_equal_the_plain_kernel_needs_gpu() {
    skip_unless_chosen([Rung::Flash, Rung::Hopper, Rung::Decode]);
    for (lengths, mask) in [
        (vec![(4096, 4096)], Mask::causal()),
        (vec![(2500, 3000), (777, 1500)], Mask::none()),
        (vec![(3000, 3000)], Mask::window(1000)),
        (vec![(128, 32_768)], Mask::causal()),
        (vec![(1, 131_073)], Mask::causal()),
        (vec![(1, 1000); 32], Mask::causal()),
    ] {
        let problem = Problem::new(Heads::new(8, 2, 128), lengths).with_mask(mask);
        let inputs = Inputs::<bf16, bf16>::new(&problem, Order::TokenMajor, 0);
        let mut plain = CudaAttention::new(gpu()).unwrap().with_rung(Rung::Plain).unwrap();
        let expected = inputs.answer(&mut plain);
        for (rung, mut kernel) in rungs().filter(|(rung, _)| *rung != Rung::Plain) {
            let (actual, context) = (inputs.answer(&mut kernel), (rung, &problem));
            assert_close(
                &actual.values,
                &expected.values,
                tolerance(DType::Bf16, &[rung]),
                &context,
            );
            assert_close(&actual.log_sum_exp, &expected.log_sum_exp, 1e-4, &context);
            assert!(actual == inputs.answer(&mut kernel), "{context:?}: a second run differs");
        }
    }
}
