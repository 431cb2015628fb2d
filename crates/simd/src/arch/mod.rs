//! One module per instruction set: its token, its vectors and its integer dot product.

// The tokens are public only as payloads of `Target`.
#![allow(unreachable_pub)]

use crate::{Simd, Token};

/// Declares a token, which only a successful check of the features can make.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! token {
    ($(#[$doc:meta])* $name:ident, $detected:ident, $($feature:tt),+) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub struct $name(());

        impl $name {
            pub(crate) fn detect() -> Option<Self> {
                ($(std::arch::$detected!($feature))&&+).then_some(Self(()))
            }
        }

        impl crate::vector::Sealed for $name {}

        impl crate::Token for $name {
            #[inline(always)]
            fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn entry<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                // SAFETY: the token exists, so the features were detected.
                unsafe { entry(kernel) }
            }
        }
    };
}

/// Declares a vector type from the intrinsics for each operation.
///
/// Every block is safe for one reason: a vector or a token exists, so the CPU has the instructions.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! vector {
    (
        $name:ident($raw:ty): [$scalar:ty; $lanes:literal] on $simd:ident {
            splat: $splat:expr, load: $load:expr, store: $store:expr,
            add: $add:expr, sub: $sub:expr, mul: $mul:expr, div: $div:expr,
            mul_add: $mul_add:expr, max: $max:expr, sum: $sum:expr,
            interleave: |$a:ident, $b:ident| $interleave:expr,
            low_bits_to_exponent: |$x:ident| $exponent:expr,
        }
    ) => {
        #[derive(Debug, Clone, Copy)]
        pub struct $name($raw);

        vector!(@operator $name, Add, add, $add);
        vector!(@operator $name, Sub, sub, $sub);
        vector!(@operator $name, Mul, mul, $mul);
        vector!(@operator $name, Div, div, $div);

        impl crate::vector::Sealed for $name {}

        impl crate::Vector for $name {
            type Scalar = $scalar;
            type Simd = $simd;
            const LANES: usize = $lanes;

            #[inline(always)]
            fn simd(self) -> $simd {
                $simd(())
            }

            #[inline(always)]
            fn splat(_: $simd, value: $scalar) -> Self {
                // SAFETY: the token proves the instructions.
                Self(unsafe { $splat(value) })
            }

            #[inline(always)]
            unsafe fn read(_: $simd, from: *const $scalar) -> Self {
                // SAFETY: the token proves the instructions, and the caller the bounds.
                Self(unsafe { $load(from) })
            }

            #[inline(always)]
            fn store(self, to: &mut [$scalar]) {
                // SAFETY: the vector proves the instructions, and the slice is cut to one vector.
                unsafe { $store(to[..$lanes].as_mut_ptr(), self.0) }
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                // SAFETY: the vector proves the instructions.
                Self(unsafe { $mul_add(self.0, factor.0, addend.0) })
            }

            #[inline(always)]
            fn max(self, other: Self) -> Self {
                // SAFETY: the vector proves the instructions.
                Self(unsafe { $max(self.0, other.0) })
            }

            #[inline(always)]
            fn sum(self) -> $scalar {
                // SAFETY: the vector proves the instructions.
                unsafe { $sum(self.0) }
            }

            #[inline(always)]
            fn interleave(self, other: Self) -> (Self, Self) {
                let ($a, $b) = (self.0, other.0);
                // SAFETY: the vector proves the instructions.
                let (first, second) = unsafe { $interleave };
                (Self(first), Self(second))
            }

            #[inline(always)]
            fn low_bits_to_exponent(self) -> Self {
                let $x = self.0;
                // SAFETY: the vector proves the instructions.
                Self(unsafe { $exponent })
            }
        }
    };
    (@operator $name:ident, $trait:ident, $method:ident, $intrinsic:expr) => {
        impl std::ops::$trait for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: the vector proves the instructions.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[macro_use]
mod byte_unit;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub use neon::{Neon, bytes::NeonDot};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {
    avx2::Avx2,
    avx512::{Avx512, Avx512Bf16, Avx512Vnni},
};

/// Sums of products of bytes, four to a lane. Within the bounds of
/// [`Format::Q8`](crate::panel::Format::Q8), every sum is exact.
pub(crate) trait ByteDot: Token {
    type Simd: Simd;
    /// One `i32` per lane.
    type Sums: Copy;
    /// Whether weights are stored plus 128, for an instruction that takes them unsigned.
    const BIASED: bool;

    fn simd(self) -> Self::Simd;
    fn splat(self, value: i32) -> Self::Sums;
    /// Adds the products of each lane's four bytes of `weights` with the four of `inputs`.
    fn dot(self, sums: Self::Sums, weights: <Self::Simd as Simd>::F32, inputs: u32) -> Self::Sums;
    fn to_f32(self, sums: Self::Sums) -> <Self::Simd as Simd>::F32;
}

/// Whether the CPU is one of AMD's, for the few choices that go by the maker.
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        // A virtual machine traps `cpuid`, which takes microseconds.
        static IS_AMD: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        *IS_AMD.get_or_init(|| std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth")
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Asks for the cache line at `address` to be brought to L2. Any address will do.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
