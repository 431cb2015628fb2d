use std::fmt;
use std::str::FromStr;

use crate::{Real, Simd, Vector, arch, dispatch};

/// The name of an instruction set, which this CPU may or may not have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// Plain Rust on short arrays.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL. VNNI and BF16 are used where the CPU has them.
    Avx512,
    /// 64-bit Arm's vectors.
    Neon,
}

/// An instruction set that cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IsaError {
    /// No instruction set has this name.
    #[error("unknown instruction set `{0}`: the names are portable, avx2, avx512 and neon")]
    Unknown(String),
    /// The CPU lacks it.
    #[error("this CPU lacks {0}: the best that it has is {best}", best = Isa::best())]
    Unavailable(Isa),
}

impl Isa {
    const SLOWEST_FIRST: [Self; 4] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512];

    /// The fastest instruction set that this CPU has.
    pub fn best() -> Self {
        Target::best().isa()
    }

    /// Every instruction set that this CPU has, slowest first.
    pub fn available() -> Vec<Self> {
        Target::available().map(Target::isa).collect()
    }

    const fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = IsaError;

    fn from_str(name: &str) -> Result<Self, IsaError> {
        let known = Self::SLOWEST_FIRST.into_iter().find(|isa| isa.name() == name);
        known.ok_or_else(|| IsaError::Unknown(name.to_owned()))
    }
}

/// An instruction set that this CPU has, with its token. [`dispatch!`] runs kernels on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    #[doc(hidden)]
    Portable(arch::Portable),
    #[doc(hidden)]
    #[cfg(target_arch = "x86_64")]
    Avx2(arch::Avx2),
    #[doc(hidden)]
    #[cfg(target_arch = "x86_64")]
    Avx512(arch::Avx512),
    #[doc(hidden)]
    #[cfg(target_arch = "aarch64")]
    Neon(arch::Neon),
}

impl Target {
    /// Fails if this CPU lacks `isa`.
    pub fn new(isa: Isa) -> Result<Self, IsaError> {
        let target = match isa {
            Isa::Portable => Some(Self::Portable(arch::Portable)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => arch::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => arch::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => arch::Neon::detect().map(Self::Neon),
            _ => None,
        };
        target.ok_or(IsaError::Unavailable(isa))
    }

    /// The fastest that this CPU has.
    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::Portable(arch::Portable))
    }

    /// Each that this CPU has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Isa::SLOWEST_FIRST.into_iter().filter_map(|isa| Self::new(isa).ok())
    }

    /// Its name.
    pub fn isa(self) -> Isa {
        fn of<S: Simd>(_: S) -> Isa {
            S::ISA
        }
        dispatch!(self, |simd| of(simd))
    }

    /// How many `R` a vector holds.
    pub fn lanes<R: Real>(self) -> usize {
        fn of<R: Real, S: Simd>(_: S) -> usize {
            R::Vector::<S>::LANES
        }
        dispatch!(self, |simd| of::<R, _>(simd))
    }
}

/// Evaluates an expression with the token of a [`Target`], compiled for that instruction set.
#[macro_export]
macro_rules! dispatch {
    ($target:expr, |$simd:ident| $body:expr) => {
        match $target {
            $crate::Target::Portable($simd) => $crate::dispatch!(@enter $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Target::Avx2($simd) => $crate::dispatch!(@enter $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Target::Avx512($simd) => $crate::dispatch!(@enter $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Target::Neon($simd) => $crate::dispatch!(@enter $simd, $body),
        }
    };
    (@enter $simd:ident, $body:expr) => {
        $crate::Token::enter($simd, #[inline(always)] || $body)
    };
}
