//! Shapes that reach the fast kernels' rarer paths, and inputs that break other kernels.

use headspan_attention::*;
use headspan_attention_cuda::Rung;
use headspan_tensor::{bf16, f16};

use crate::support::{Inputs, rungs, skip_unless_chosen};

/// Also fails if a rung that should take the problem left it to the plain kernel.
fn check<T: Storage<Accumulator = f32>>(problem: &Problem, order: Order) {
    let decodes = problem.sequences[0].total_queries == 1;
    let takes = |rung: &Rung| *rung != Rung::Decode || decodes;
    skip_unless_chosen(Rung::ALL.iter().copied().filter(takes));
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
