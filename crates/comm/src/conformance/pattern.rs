use headspan_tensor::{DType, Element};

use crate::Op;

/// At most this many ranks add to one element of a sum. With terms up to 8, all types hold it.
const TERMS: usize = 14;
/// At most this many ranks multiply one element of a product, by up to 3 each.
const FACTORS: usize = 4;

/// Inputs that look random, and whose reduction any rank can work out by itself.
///
/// They are small whole numbers, so that every type holds every partial result exactly, whatever
/// the order of the steps and the number of ranks.
#[derive(Debug, Clone, Copy)]
pub struct Pattern {
    op: Op,
    ranks: usize,
    seed: u64,
}

impl Pattern {
    /// Inputs of `ranks` ranks for the reduction `op`, or for plain copying.
    pub fn new(op: Option<Op>, ranks: usize, seed: u64) -> Self {
        Self { op: op.unwrap_or(Op::Max), ranks, seed }
    }

    /// A value that is never right, to fill outputs with.
    pub fn poison<T: Element>() -> T {
        T::from_f64(if T::DTYPE.is_float() { f64::NAN } else { 126.0 })
    }

    /// Element `index` of the input of `rank`.
    pub fn input<T: Element>(&self, rank: usize, index: usize) -> T {
        T::from_f64(self.value(T::DTYPE, rank, index))
    }

    /// Whether `value` is element `index` of the reduction of all the inputs.
    pub fn is_reduction<T: Element>(&self, index: usize, value: T) -> bool {
        let first = self.ranks - index % self.ranks;
        let takers = (first..first + self.turns().min(self.ranks)).map(|rank| rank % self.ranks);
        let inputs = takers.map(|rank| self.value(T::DTYPE, rank, index));
        let expected = match self.op {
            Op::Sum => inputs.sum(),
            Op::Product => inputs.product(),
            Op::Min => inputs.fold(f64::INFINITY, f64::min),
            Op::Max => inputs.fold(f64::NEG_INFINITY, f64::max),
            Op::Average => {
                let mean = inputs.clone().sum::<f64>() / self.ranks as f64;
                // NCCL scales each input first, and then every step rounds.
                let slack = rounding(T::DTYPE) * inputs.map(f64::abs).sum::<f64>();
                return (value.to_f64() - T::from_f64(mean).to_f64()).abs() <= slack;
            }
        };
        value.to_f64() == expected
    }

    /// How many ranks have a say in one element. The others give 0 to a sum and 1 to a product.
    fn turns(&self) -> usize {
        match self.op {
            Op::Sum | Op::Average => TERMS,
            Op::Product => FACTORS,
            Op::Min | Op::Max => self.ranks,
        }
    }

    fn value(&self, dtype: DType, rank: usize, index: usize) -> f64 {
        if self.ranks > self.turns() && (rank + index) % self.ranks >= self.turns() {
            return if self.op == Op::Product { 1.0 } else { 0.0 };
        }
        let key = (index as u64) ^ ((rank as u64) << 44) ^ self.seed.rotate_right(8);
        let mixed = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = ((mixed ^ (mixed >> 32)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32;
        let magnitude = match self.op {
            Op::Sum | Op::Average => 1 + bits % 8,
            Op::Product => 1 + bits % 3,
            Op::Min | Op::Max => 1 + bits % 125,
        };
        let signed = !matches!(dtype, DType::U8 | DType::U16 | DType::U32 | DType::U64);
        if signed && bits >> 31 == 1 { -f64::from(magnitude) } else { f64::from(magnitude) }
    }
}

/// The distance from 1 to the next value of a float type.
fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F32 => f32::EPSILON.into(),
        DType::F16 => 1.0 / 1024.0,
        DType::Bf16 => 1.0 / 128.0,
        _ => 0.0,
    }
}
