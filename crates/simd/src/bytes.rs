//! The few integer operations that the kernels of block weights are written over.

use crate::{Simd, Target, Token, arch};

/// How a [`ByteUnit`] multiplies its *codes* by signed bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Products {
    /// Codes are unsigned, and a lane sums its four products.
    Unsigned,
    /// Codes are signed, and a lane sums its four products.
    Signed,
    /// Codes are unsigned, and each half of a lane sums its two products. Those two must fit in an
    /// `i16`. The running sum wraps, so of that only the last value must fit.
    Halves,
}

/// Operations on vectors of 32-bit words, with as many lanes as the set's vectors of `f32`.
pub trait ByteUnit: Token {
    /// The instruction set that it extends.
    type Simd: Simd;
    /// A word in each lane.
    type Words: Copy;
    /// What [`dot`](Self::dot) does.
    const PRODUCTS: Products;

    /// The token of the set that it extends.
    fn base(self) -> Self::Simd;
    /// Loads from the start of `from`. Panics if it is shorter than a vector.
    fn load(self, from: &[u32]) -> Self::Words;
    /// Stores to the start of `to`. Panics if it is shorter than a vector.
    fn store(self, words: Self::Words, to: &mut [u32]);
    /// The same word in every lane.
    fn repeat(self, word: u32) -> Self::Words;
    /// Bitwise and.
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Bitwise exclusive or.
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// The wrapping sum in each lane.
    fn add(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Shifts each lane by less than 32 bits.
    fn shift_left(self, words: Self::Words, bits: u32) -> Self::Words;
    /// Shifts each lane by less than 32 bits, bringing in zeros.
    fn shift_right(self, words: Self::Words, bits: u32) -> Self::Words;
    /// Replaces each byte, which is under 16, with that entry of `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::Words) -> Self::Words;
    /// Adds the products of the bytes of `codes` and `inputs` to `sums`.
    fn dot(self, sums: Self::Words, codes: Self::Words, inputs: Self::Words) -> Self::Words;
    /// Each lane, read as an `i32`.
    fn to_floats(self, words: Self::Words) -> <Self::Simd as Simd>::F32;

    /// Makes an `i32` of each lane of the sums of [`dot`](Self::dot).
    #[inline(always)]
    fn widen(self, sums: Self::Words) -> Self::Words {
        sums
    }
}

/// A [`ByteUnit`] that this CPU has. [`with_byte_unit!`](crate::with_byte_unit) takes it out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ByteTarget {
    Portable(arch::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(arch::Avx2),
    #[cfg(target_arch = "x86_64")]
    Vnni(arch::Avx512Vnni),
    #[cfg(target_arch = "aarch64")]
    Neon(arch::Neon),
    #[cfg(target_arch = "aarch64")]
    NeonDot(arch::NeonDot),
}

impl ByteTarget {
    /// The best unit for `target`. AVX-512 without VNNI takes AVX2's.
    pub fn new(target: Target) -> Self {
        match target {
            Target::Portable(token) => Self::Portable(token),
            #[cfg(target_arch = "x86_64")]
            Target::Avx2(token) => Self::Avx2(token),
            #[cfg(target_arch = "x86_64")]
            Target::Avx512(_) => (arch::Avx512Vnni::detect().map(Self::Vnni))
                .or_else(|| arch::Avx2::detect().map(Self::Avx2))
                .unwrap_or(Self::Portable(arch::Portable)),
            #[cfg(target_arch = "aarch64")]
            Target::Neon(token) => arch::NeonDot::detect().map_or(Self::Neon(token), Self::NeonDot),
        }
    }

    /// The instruction set that it extends.
    pub fn base(self) -> Target {
        match self {
            Self::Portable(token) => Target::Portable(token),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(token) => Target::Avx2(token),
            #[cfg(target_arch = "x86_64")]
            Self::Vnni(token) => Target::Avx512(token.base()),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(token) => Target::Neon(token),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot(token) => Target::Neon(token.base()),
        }
    }
}

/// Evaluates an expression with the unit of a [`ByteTarget`], which it must still enter.
#[doc(hidden)]
#[macro_export]
macro_rules! with_byte_unit {
    ($target:expr, |$unit:ident| $body:expr) => {
        match $target {
            $crate::bytes::ByteTarget::Portable($unit) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::bytes::ByteTarget::Avx2($unit) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::bytes::ByteTarget::Vnni($unit) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::bytes::ByteTarget::Neon($unit) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::bytes::ByteTarget::NeonDot($unit) => $body,
        }
    };
}
