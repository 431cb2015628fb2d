use std::fmt::Debug;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use crate::Isa;
use crate::exp::{self, Constants};

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// The bytes within which every instruction set shuffles cheaply.
#[doc(hidden)]
pub const BLOCK_BYTES: usize = 16;

/// Keeps tokens and vectors to this crate, so that their traits can gain methods.
#[allow(unreachable_pub)]
pub trait Sealed {}

/// A zero-sized proof that the CPU has some instructions.
pub trait Token: Sealed + Copy + Send + Sync + 'static {
    /// Runs `kernel`, which must inline, in a function compiled with those instructions.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
}

/// The token of an instruction set, with its vector types.
///
/// The loads read one vector's worth of elements, and panic if the slice is shorter.
pub trait Simd: Token {
    /// Its name.
    const ISA: Isa;
    /// The number of vector registers, which bounds a micro-kernel's tile.
    const REGISTERS: usize;
    /// Whether to prefetch streams that are read in order. The servers that stop at AVX2 are mostly
    /// AMD's, whose own prefetcher does better alone.
    const PREFETCHES_STREAMS: bool = !matches!(Self::ISA, Isa::Avx2);

    /// A vector of `f32`.
    type F32: Vector<Scalar = f32, Simd = Self>;
    /// A vector of `f64`.
    type F64: Vector<Scalar = f64, Simd = Self>;

    /// Loads and widens.
    fn load_f16(self, from: &[f16]) -> Self::F32;
    /// Loads and widens.
    fn load_bf16(self, from: &[bf16]) -> Self::F32;
    /// Loads and converts.
    fn load_i8(self, from: &[i8]) -> Self::F32;
    /// Widens the bf16 in the low half of each lane's bits.
    fn low_bf16(pairs: Self::F32) -> Self::F32;
    /// Widens the bf16 in the high half of each lane's bits.
    fn high_bf16(pairs: Self::F32) -> Self::F32;
    /// Loads each 16-byte block of a vector's bits from a place of its own.
    #[doc(hidden)]
    fn load_blocks<'a>(self, block: impl Fn(usize) -> &'a [u8; BLOCK_BYTES]) -> Self::F32;
    /// [`Vector::interleave`] within each 16-byte block, on elements of 1, 2, 4 or 8 bytes.
    #[doc(hidden)]
    fn interleave_blocks(a: Self::F32, b: Self::F32, bytes: usize) -> (Self::F32, Self::F32);
}

/// A vector of floats. One can only be made from a token, so having one is proof enough.
pub trait Vector:
    Sealed + Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// The type of a lane.
    type Scalar: Real;
    /// The instruction set.
    type Simd: Simd;
    /// The number of lanes: a power of two, at most [`MAX_LANES`].
    const LANES: usize;

    /// The token that this vector was made from.
    fn simd(self) -> Self::Simd;

    /// The same value in every lane.
    fn splat(simd: Self::Simd, value: Self::Scalar) -> Self;

    /// Loads without a bounds check.
    ///
    /// # Safety
    /// `from` must point to [`LANES`](Self::LANES) readable elements.
    unsafe fn read(simd: Self::Simd, from: *const Self::Scalar) -> Self;

    /// Stores to the start of `to`. Panics if it is shorter than a vector.
    fn store(self, to: &mut [Self::Scalar]);

    /// `self * factor + addend`: rounded once, but twice on the portable fallback.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The larger in each lane. A NaN in `other` is kept; one in `self` may be.
    fn max(self, other: Self) -> Self;

    /// The sum of the lanes, in an order fixed for the instruction set.
    fn sum(self) -> Self::Scalar;

    /// The lanes of both in turn: `self[0], other[0], self[1], ...`, as two vectors.
    fn interleave(self, other: Self) -> (Self, Self);

    /// Shifts each lane's lowest bits into its exponent field.
    fn low_bits_to_exponent(self) -> Self;

    /// Loads from the start of `from`. Panics if it is shorter than a vector.
    #[inline(always)]
    fn load(simd: Self::Simd, from: &[Self::Scalar]) -> Self {
        // SAFETY: the slice has just been cut to one vector.
        unsafe { Self::read(simd, from[..Self::LANES].as_ptr()) }
    }

    /// Loads as much of a vector as `from` holds, with zeros after it.
    #[inline(always)]
    fn load_padded(simd: Self::Simd, from: &[Self::Scalar]) -> Self {
        if from.len() >= Self::LANES {
            return Self::load(simd, from);
        }
        Self::load(simd, &padded(from))
    }

    /// Stores as many lanes as `to` has room for.
    #[inline(always)]
    fn store_clipped(self, to: &mut [Self::Scalar]) {
        if to.len() >= Self::LANES {
            return self.store(to);
        }
        let mut lanes = [Self::Scalar::ZERO; MAX_LANES];
        self.store(&mut lanes);
        to.copy_from_slice(&lanes[..to.len()]);
    }

    /// `eˣ` for `x ≤ 0`, with a relative error under 3 ε (3.6e-7 in f32, 6.7e-16 in f64).
    ///
    /// It is exactly 1 at 0 and exactly 0 at −∞, keeps NaN, and may give 0 for a subnormal result.
    #[inline(always)]
    fn exp(self) -> Self {
        exp::exp_each([self])[0]
    }

    /// The nearest bf16 to each f32, ties to even, in three operations (Veltkamp's split). It keeps
    /// too many bits of a subnormal number, and gives NaN for magnitudes from about 2¹¹².
    #[inline(always)]
    #[doc(hidden)]
    fn round_to_bf16(self) -> Self {
        let shifted = self * Self::splat(self.simd(), Real::from_f64(65_537.0));
        shifted - (shifted - self)
    }
}

#[inline(always)]
fn padded<T: bytemuck::Pod>(values: &[T]) -> [T; MAX_LANES] {
    let mut lanes = [T::zeroed(); MAX_LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

/// A type that kernels compute in: `f32` or `f64`.
pub trait Real:
    Widen<Real = Self>
    + Constants
    + Default
    + Debug
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    /// Its vector on an instruction set.
    type Vector<S: Simd>: Vector<Scalar = Self, Simd = S>;

    /// 0.
    const ZERO: Self;
    /// The most negative finite value.
    const MIN: Self;
    /// −∞.
    const NEG_INFINITY: Self;

    /// The nearest value.
    fn from_f64(value: f64) -> Self;
    /// The natural logarithm.
    fn ln(self) -> Self;
}

/// A type that is stored, and widened exactly to a [`Real`] as it is loaded.
pub trait Widen: bytemuck::Pod + Send + Sync {
    /// What it widens to.
    type Real: Real;

    /// Loads one vector from the start of `from`. Panics if it is shorter.
    fn widen<S: Simd>(simd: S, from: &[Self]) -> <Self::Real as Real>::Vector<S>;

    /// Loads as much of a vector as `from` holds, with zeros after it.
    #[inline(always)]
    fn widen_padded<S: Simd>(simd: S, from: &[Self]) -> <Self::Real as Real>::Vector<S> {
        if from.len() >= <Self::Real as Real>::Vector::<S>::LANES {
            return Self::widen(simd, from);
        }
        Self::widen(simd, &padded(from))
    }
}

macro_rules! real {
    ($($type:ident: $vector:ident),*) => {$(
        impl Real for $type {
            type Vector<S: Simd> = S::$vector;

            const ZERO: Self = 0.0;
            const MIN: Self = $type::MIN;
            const NEG_INFINITY: Self = $type::NEG_INFINITY;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as $type
            }

            #[inline(always)]
            fn ln(self) -> Self {
                $type::ln(self)
            }
        }
    )*};
}

real!(f32: F32, f64: F64);

macro_rules! widen {
    ($($type:ident to $real:ident: $load:path;)*) => {$(
        impl Widen for $type {
            type Real = $real;

            #[inline(always)]
            fn widen<S: Simd>(simd: S, from: &[Self]) -> <$real as Real>::Vector<S> {
                $load(simd, from)
            }
        }
    )*};
}

widen! {
    f64 to f64: Vector::load;
    f32 to f32: Vector::load;
    f16 to f32: Simd::load_f16;
    bf16 to f32: Simd::load_bf16;
    i8 to f32: Simd::load_i8;
}
