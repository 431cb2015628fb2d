mod bytes;

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::ByteDot;
use crate::vector::Sealed;
use crate::{Isa, Real, Simd, Token, Vector};

/// The fallback that runs anywhere: 128-bit arrays, which compilers map to the baseline's vectors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Portable;

#[derive(Debug, Clone, Copy)]
pub struct Lanes<T, const N: usize>([T; N]);

macro_rules! operator {
    ($($trait:ident, $method:ident;)*) => {$(
        impl<T: Real, const N: usize> $trait for Lanes<T, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(from_fn(|lane| self.0[lane].$method(other.0[lane])))
            }
        }
    )*};
}

operator!(Add, add; Sub, sub; Mul, mul; Div, div;);

macro_rules! lanes {
    ($([$scalar:ident; $lanes:literal]),*) => {$(
        impl Vector for Lanes<$scalar, $lanes> {
            type Scalar = $scalar;
            type Simd = Portable;
            const LANES: usize = $lanes;

            #[inline(always)]
            fn simd(self) -> Portable {
                Portable
            }

            #[inline(always)]
            fn splat(_: Portable, value: $scalar) -> Self {
                Self([value; $lanes])
            }

            #[inline(always)]
            unsafe fn read(_: Portable, from: *const $scalar) -> Self {
                // SAFETY: the caller vouches for the bounds.
                Self(unsafe { from.cast::<[$scalar; $lanes]>().read_unaligned() })
            }

            #[inline(always)]
            fn store(self, to: &mut [$scalar]) {
                to[..$lanes].copy_from_slice(&self.0);
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                // A fused multiply-add would be a library call where the baseline has none.
                self * factor + addend
            }

            #[inline(always)]
            fn max(self, other: Self) -> Self {
                Self(from_fn(|lane| if self.0[lane] > other.0[lane] { self.0[lane] } else { other.0[lane] }))
            }

            #[inline(always)]
            fn sum(self) -> $scalar {
                self.0.into_iter().sum()
            }

            #[inline(always)]
            fn interleave(self, other: Self) -> (Self, Self) {
                let half = |first: usize| Self(from_fn(|lane| [self, other][lane % 2].0[first + lane / 2]));
                (half(0), half($lanes / 2))
            }

            #[inline(always)]
            fn low_bits_to_exponent(self) -> Self {
                Self(self.0.map(|x| $scalar::from_bits(x.to_bits() << ($scalar::MANTISSA_DIGITS - 1))))
            }
        }
    )*};
}

lanes!([f32; 4], [f64; 2]);

impl Sealed for Portable {}
impl<T, const N: usize> Sealed for Lanes<T, N> {}

impl Token for Portable {
    // Not inlined, so that a kernel has the registers to itself as on the other instruction sets.
    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

impl Simd for Portable {
    const ISA: Isa = Isa::Portable;
    const REGISTERS: usize = 16;

    type F32 = Lanes<f32, 4>;
    type F64 = Lanes<f64, 2>;

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> Self::F32 {
        /// The difference between the exponent biases of f32 and f16, as a factor.
        const REBIAS: f32 = (1_u128 << 112) as f32;
        Lanes(from_fn(|lane| {
            let bits = u32::from(from[..4][lane].to_bits());
            let (sign, magnitude) = ((bits & 0x8000) << 16, (bits & 0x7fff) << 13);
            let special = if bits & 0x7c00 == 0x7c00 { f32::INFINITY.to_bits() } else { 0 };
            f32::from_bits(sign | special | (f32::from_bits(magnitude) * REBIAS).to_bits())
        }))
    }

    #[inline(always)]
    fn load_bf16(self, from: &[bf16]) -> Self::F32 {
        Lanes(from_fn(|lane| f32::from_bits(u32::from(from[..4][lane].to_bits()) << 16)))
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8]) -> Self::F32 {
        Lanes(from_fn(|lane| from[..4][lane].into()))
    }

    #[inline(always)]
    fn low_bf16(pairs: Self::F32) -> Self::F32 {
        Lanes(pairs.0.map(|pair| f32::from_bits(pair.to_bits() << 16)))
    }

    #[inline(always)]
    fn high_bf16(pairs: Self::F32) -> Self::F32 {
        Lanes(pairs.0.map(|pair| f32::from_bits(pair.to_bits() & !0xffff)))
    }

    #[inline(always)]
    fn load_blocks<'a>(self, block: impl Fn(usize) -> &'a [u8; 16]) -> Self::F32 {
        Lanes(bytemuck::cast(*block(0)))
    }

    #[inline(always)]
    fn interleave_blocks(a: Self::F32, b: Self::F32, bytes: usize) -> (Self::F32, Self::F32) {
        #[inline(always)]
        fn zip<T: bytemuck::Pod, const N: usize>(both: [[f32; 4]; 2]) -> [[f32; 4]; 2] {
            let from: &[T] = bytemuck::cast_slice(both.as_flattened());
            let zipped: [T; N] = from_fn(|at| from[at % 2 * (N / 2) + at / 2]);
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&zipped))
        }
        let [low, high] = match bytes {
            1 => zip::<u8, 32>([a.0, b.0]),
            2 => zip::<u16, 16>([a.0, b.0]),
            4 => zip::<u32, 8>([a.0, b.0]),
            _ => zip::<[u32; 2], 4>([a.0, b.0]),
        };
        (Lanes(low), Lanes(high))
    }
}

impl ByteDot for Portable {
    type Simd = Self;
    type Sums = [i32; 4];
    const BIASED: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn splat(self, value: i32) -> [i32; 4] {
        [value; 4]
    }

    #[inline(always)]
    fn dot(self, sums: [i32; 4], weights: Lanes<f32, 4>, inputs: u32) -> [i32; 4] {
        let weights: [[i8; 4]; 4] = bytemuck::cast(weights.0);
        let inputs: [i8; 4] = bytemuck::cast(inputs);
        from_fn(|lane| {
            let products = (0..4).map(|k| i32::from(weights[lane][k]) * i32::from(inputs[k]));
            products.fold(sums[lane], i32::wrapping_add)
        })
    }

    #[inline(always)]
    fn to_f32(self, sums: [i32; 4]) -> Lanes<f32, 4> {
        Lanes(sums.map(|sum| sum as f32))
    }
}
