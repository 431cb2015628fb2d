//! The steps of a reduction on the host.
//!
//! Buffers are bytes with a [`DType`], so that each loop is compiled once. They must be aligned for
//! that type, and a step covers as many elements as the shortest of them has.

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_tensor::{DType, Element, bf16, f16, with_element};

use crate::Op;

trait Number: Element {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, ranks: usize) -> Self;
}

macro_rules! floats {
    ($($type:ty: $wide:ty, $narrow:expr;)*) => {$(
        impl Number for $type {
            fn plus(self, other: Self) -> Self {
                self + other
            }
            fn times(self, other: Self) -> Self {
                self * other
            }
            fn over(self, ranks: usize) -> Self {
                $narrow(<$wide>::from(self) / ranks as $wide)
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty: $wide:ty),*) => {$(
        impl Number for $type {
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            fn over(self, ranks: usize) -> Self {
                (<$wide>::from(self) / ranks as $wide) as Self
            }
        }
    )*};
}

floats! {
    f64: f64, f64::from;
    f32: f32, f32::from;
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
}
integers!(i8: i32, u8: u32, i16: i32, u16: u32, i32: i32, u32: u32, i64: i64, u64: u64);

/// `result = left op right`.
pub fn combine(op: Op, dtype: DType, result: &mut [u8], left: &[u8], right: &[u8]) {
    with_element!(dtype, |T| step::<T>(op, result, Some(left), right));
}

/// `result = result op right`.
pub fn accumulate(op: Op, dtype: DType, result: &mut [u8], right: &[u8]) {
    with_element!(dtype, |T| step::<T>(op, result, None, right));
}

/// The last step, once all `ranks` are in `result`: an average divides.
pub fn finish(op: Op, dtype: DType, result: &mut [u8], ranks: usize) {
    fn divide<T: Number>(result: &mut [u8], ranks: usize) {
        cast_slice_mut::<u8, T>(result).iter_mut().for_each(|sum| *sum = sum.over(ranks));
    }
    if op == Op::Average && !result.is_empty() {
        with_element!(dtype, |T| divide::<T>(result, ranks));
    }
}

fn step<T: Number>(op: Op, result: &mut [u8], left: Option<&[u8]>, right: &[u8]) {
    // An empty slice need not be aligned.
    if result.is_empty() {
        return;
    }
    let (result, left, right) = (cast_slice_mut(result), left.map(cast_slice), cast_slice(right));
    match op {
        Op::Sum | Op::Average => zip(result, left, right, T::plus),
        Op::Product => zip(result, left, right, T::times),
        Op::Min => zip(result, left, right, |a, b| if b < a { b } else { a }),
        Op::Max => zip(result, left, right, |a, b| if b > a { b } else { a }),
    }
}

fn zip<T: Number>(result: &mut [T], left: Option<&[T]>, right: &[T], op: impl Fn(T, T) -> T) {
    let pairs = result.iter_mut().zip(right);
    match left {
        Some(left) => pairs.zip(left).for_each(|((result, &b), &a)| *result = op(a, b)),
        None => pairs.for_each(|(result, &b)| *result = op(*result, b)),
    }
}
