//! Shapes that reach the fast kernels' rarer paths, and inputs that break other kernels.

use headspan_attention::*;
use headspan_attention_cuda::{CudaAttention, Rung};
use headspan_tensor::{DType, Device, Element, bf16, f16};

use crate::support::{Inputs, gpu, rungs};

/// Also fails if a rung that should take the problem left it to the plain kernel.
fn check<T: Storage<Accumulator = f32>>(problem: &Problem, order: Order) {
    let decodes = problem.sequences[0].total_queries == 1;
    let takes = |rung: &Rung| *rung != Rung::Decode || decodes;
    let expected: Vec<_> = rungs().map(|(rung, _)| rung).filter(takes).collect();
    assert_eq!(Inputs::<T, T>::new(problem, order, 1).check(0), expected);
}

#[test]
#[ignore = "needs a GPU"]
fn a_short_chunk_splits_a_long_cache() {
    let problem = Problem::new(Heads::new(2, 1, 64), [(20, 2100)]);
    check::<f16>(&problem, Order::TokenMajor);
    check::<f16>(&problem.with_mask(Mask::window(1600)), Order::HeadMajor);
}

#[test]
#[ignore = "needs a GPU"]
fn a_split_may_have_no_keys() {
    // The first query tile sees fewer key tiles than there are splits.
    let problem = Problem::new(Heads::new(1, 1, 64), [(1030, 1030)]);
    let mut shard = problem.with_mask(Mask::causal());
    shard.sequences[0].queries = Positions::interleaved(0..1030, 1000, 0..128);
    check::<bf16>(&shard, Order::TokenMajor);
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_take_several_items_and_peaked_scores_rescale_the_result() {
    let problem = Problem::new(Heads::new(10, 2, 128), [(270, 300)]).with_scale(0.7);
    check::<bf16>(&problem.with_mask(Mask::causal()), Order::HeadMajor);
}

#[test]
#[ignore = "needs a GPU"]
fn more_queries_than_keys_leave_the_first_rows_empty() {
    let problem = Problem::new(Heads::new(1, 1, 128), [(300, 70)]).with_mask(Mask::causal());
    check::<f16>(&problem, Order::TokenMajor);
}

#[test]
#[ignore = "needs a GPU"]
fn decode_takes_any_group_and_any_length() {
    for (query, kv) in [(14, 2), (9, 1), (13, 13)] {
        let problem = Problem::new(Heads::new(query, kv, 64), [(1, 500), (1, 0), (1, 17)]);
        check::<bf16>(&problem.with_mask(Mask::window(401)), Order::HeadMajor);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn nan_at_a_visible_key_is_not_swallowed() {
    let problem = Problem::new(Heads::new(1, 1, 64), [(1, 1100), (3, 1100)]);
    let mut inputs = Inputs::<bf16, bf16>::new(&problem, Order::TokenMajor, 2);
    for key in [5, 1105] {
        inputs.k[key * 64] = bf16::from_f64(f64::NAN);
    }
    for (rung, mut kernel) in rungs() {
        assert!(inputs.answer(&mut kernel).values.iter().all(|value| value.is_nan()), "{rung}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_forced_kernel_refuses_what_it_cannot_take() {
    let problem = Problem::new(Heads::new(1, 1, 64), [(3, 9)]);
    let inputs = Inputs::<f32, f32>::new(&problem, Order::TokenMajor, 0);
    let forced = CudaAttention::new(gpu()).unwrap().with_rung(Rung::Flash);
    let refusal = forced.and_then(|mut kernel| inputs.answer_after(&mut kernel, 0)).unwrap_err();
    let cause = match Rung::Flash.runs_on(gpu().card().capability) {
        true => "the flash kernel needs keys and values in f16 or bf16",
        false => "the flash kernel cannot run at",
    };
    assert!(refusal.to_string().starts_with(cause), "{refusal}");
}

#[test]
#[ignore = "needs a GPU"]
fn int8_and_short_buffers_are_refused() {
    let (gpu, heads) = (gpu(), Heads::new(1, 1, 64));
    let mut kernel = CudaAttention::new(gpu.clone()).unwrap();
    let refusal = kernel.cache(CacheShape { layers: 1, heads, dtype: DType::I8 }).unwrap_err();
    assert_eq!(refusal.to_string(), "a KV cache on CUDA cannot be i8 here");

    fn refusal_of<K: Storage<Accumulator = f32> + Element>(
        kernel: &mut CudaAttention,
        keys: usize,
    ) -> String {
        let (gpu, layout) = (kernel.device().clone(), Layout::packed(1, 64));
        let plan = kernel.plan(&Problem::new(Heads::new(1, 1, 64), [(1, keys)])).unwrap();
        let (q, k, mut out) =
            (gpu.zeros::<f32>(64).unwrap(), gpu.zeros::<K>(64).unwrap(), gpu.zeros(64).unwrap());
        let (q, k) = (Operand::new(&*q, layout), Operand::new(&*k, layout));
        kernel.attend::<f32, K>(&plan, q, k, k, Output::new(&mut *out)).unwrap_err().to_string()
    }
    assert_eq!(refusal_of::<i8>(&mut kernel, 1), "keys and values on CUDA cannot be i8 here");
    assert_eq!(refusal_of::<f16>(&mut kernel, 2), "k holds 64 elements, but 128 are needed");
}
