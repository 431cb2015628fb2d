//! The one-rank communicator, and the arithmetic that transports share.

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_comm::conformance::{self, Pattern};
use headspan_comm::transport::{accumulate, finish};
use headspan_comm::{Op, Solo};
use headspan_tensor::{Cpu, Element, bf16};
use proptest::prelude::*;

#[test]
fn one_rank_conforms() {
    conformance::run(&Solo::default(), &Cpu::single_threaded()).unwrap();
}

fn reduce<T: Element>(op: Op, inputs: &[T]) -> T {
    let mut result = [inputs[0]];
    for input in &inputs[1..] {
        accumulate(op, T::DTYPE, cast_slice_mut(&mut result), cast_slice(&[*input]));
    }
    finish(op, T::DTYPE, cast_slice_mut(&mut result), inputs.len());
    result[0]
}

#[test]
fn integers_wrap_and_average_towards_zero() {
    assert_eq!(reduce(Op::Sum, &[i8::MAX, 1]), i8::MIN);
    assert_eq!(reduce(Op::Product, &[u64::MAX, 2]), u64::MAX - 1);
    assert_eq!(reduce(Op::Average, &[-3, -4]), -3);
    assert_eq!(reduce(Op::Max, &[u32::MAX, 1]), u32::MAX);
}

fn is_exact<T: Element>(pattern: Pattern, op: Op, ranks: usize, index: usize) -> bool {
    let inputs: Vec<T> = (0..ranks).map(|rank| pattern.input(rank, index)).collect();
    let result = reduce(op, &inputs);
    pattern.is_reduction(index, result)
        && !pattern.is_reduction(index, T::from_f64(result.to_f64() + 2.0))
        && !pattern.is_reduction(index, Pattern::poison::<T>())
}

proptest! {
    #[test]
    fn patterns_suit_the_narrowest_types_at_any_rank_count(
        op in prop::sample::select(Op::ALL),
        ranks in 1..600usize,
        index in 0..1usize << 40,
        seed: u64,
    ) {
        let pattern = Pattern::new(Some(op), ranks, seed);
        prop_assert!(is_exact::<i8>(pattern, op, ranks, index));
        prop_assert!(is_exact::<u8>(pattern, op, ranks, index));
        prop_assert!(is_exact::<bf16>(pattern, op, ranks, index));
    }
}
