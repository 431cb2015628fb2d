//! Products of matrices that hold two bf16 in each f32 word, the first in its low half.
//!
//! AVX-512 BF16 multiplies a pair in one step. Every other instruction set rounds alike and takes
//! two, so the results agree everywhere, and only there is it faster than [`product`](crate::product).

#[cfg(target_arch = "x86_64")]
use crate::arch::Avx512Bf16;
use crate::product::choose_tile;
use crate::{Factor, MAX_LANES, Simd, Target, Update, Vector, dispatch};

/// Rounding to pairs of bf16, and multiplying them.
pub(crate) trait PairDot: Copy {
    type Vector: Vector<Scalar = f32>;

    fn simd(self) -> <Self::Vector as Vector>::Simd;
    /// Rounds the lanes of both vectors, and keeps them in order.
    fn narrow(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;
    /// Adds the two products of each lane's pair in `a` and in `b`.
    fn dot(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
}

/// Stands in for the dot product with two multiply-adds.
#[derive(Clone, Copy)]
struct Widening<S>(S);

impl<S: Simd> PairDot for Widening<S> {
    type Vector = S::F32;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn narrow(self, first: S::F32, second: S::F32) -> S::F32 {
        let (mut wide, mut pairs) = ([0.0; 2 * MAX_LANES], [0.0; MAX_LANES]);
        first.store(&mut wide);
        second.store(&mut wide[S::F32::LANES..]);
        for lane in 0..S::F32::LANES {
            let (low, high) = (round_to_bf16(wide[2 * lane]), round_to_bf16(wide[2 * lane + 1]));
            pairs[lane] = f32::from_bits(low >> 16 | high);
        }
        S::F32::load(self.0, &pairs)
    }

    #[inline(always)]
    fn dot(self, sums: S::F32, a: S::F32, b: S::F32) -> S::F32 {
        let sums = S::high_bf16(a).mul_add(S::high_bf16(b), sums);
        S::low_bf16(a).mul_add(S::low_bf16(b), sums)
    }
}

/// The nearest bf16, ties to even, in the high half of a word. It has no branch, so it vectorises.
#[inline(always)]
pub fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    let rounded =
        if value.is_nan() { f32::NAN.to_bits() } else { bits + 0x7fff + ((bits >> 16) & 1) };
    rounded & !0xffff
}

/// Evaluates an expression with the best [`PairDot`] that this CPU has for a target.
macro_rules! with_unit {
    ($target:expr, |$unit:ident| $body:expr) => {
        'done: {
            #[cfg(target_arch = "x86_64")]
            if let (Target::Avx512(_), Some($unit)) = ($target, Avx512Bf16::detect()) {
                break 'done crate::Token::enter(
                    $unit,
                    #[inline(always)]
                    || $body,
                );
            }
            break 'done dispatch!($target, |simd| {
                let $unit = Widening(simd);
                $body
            });
        }
    };
}

/// Pairs each value with the next, into the first half of `values`.
///
/// # Panics
/// Unless `values` is an even number of vectors.
pub fn pair_columns(target: Target, values: &mut [f32]) {
    with_unit!(target, |unit| columns(unit, values));
}

#[inline(always)]
fn columns<U: PairDot>(unit: U, values: &mut [f32]) {
    let (simd, lanes) = (unit.simd(), U::Vector::LANES);
    for at in (0..values.len()).step_by(2 * lanes) {
        let first = U::Vector::load(simd, &values[at..]);
        let second = U::Vector::load(simd, &values[at + lanes..]);
        unit.narrow(first, second).store(&mut values[at / 2..]);
    }
}

/// Pairs each row of `width` values with the next, into the first half of `values`.
///
/// # Panics
/// Unless `values` is an even number of rows, and each is whole vectors.
pub fn pair_rows(target: Target, values: &mut [f32], width: usize) {
    with_unit!(target, |unit| rows(unit, values, width));
}

#[inline(always)]
fn rows<U: PairDot>(unit: U, values: &mut [f32], width: usize) {
    let (simd, lanes) = (unit.simd(), U::Vector::LANES);
    assert!(width.is_multiple_of(lanes));
    for start in (0..values.len()).step_by(2 * width) {
        for column in (0..width).step_by(lanes) {
            let upper = U::Vector::load(simd, &values[start + column..]);
            let lower = U::Vector::load(simd, &values[start + width + column..]);
            let (first, second) = upper.interleave(lower);
            unit.narrow(first, second).store(&mut values[start / 2 + column..]);
        }
    }
}

/// [`product`](crate::product) of factors that are paired along the depth. Sums are f32, and
/// subnormal numbers may count as zero.
pub fn pair_product(
    target: Target,
    a: Factor<f32>,
    b: &[f32],
    c: &mut [f32],
    width: usize,
    update: Update<f32>,
) {
    with_unit!(target, |unit| choose_tile(
        unit.simd(),
        #[inline(always)]
        |sums, a, b| unit.dot(sums, a, b),
        (a, b, c),
        width,
        update,
        &[]
    ));
}
