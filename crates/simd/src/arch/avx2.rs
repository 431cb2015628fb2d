mod bytes;

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::ByteDot;
use crate::{Isa, Simd};

token! {
    /// AVX2, with the FMA and F16C that come with it.
    Avx2, is_x86_feature_detected, "avx2", "fma", "f16c"
}

vector! {
    F32x8(__m256): [f32; 8] on Avx2 {
        splat: _mm256_set1_ps, load: _mm256_loadu_ps, store: _mm256_storeu_ps,
        add: _mm256_add_ps, sub: _mm256_sub_ps, mul: _mm256_mul_ps, div: _mm256_div_ps,
        mul_add: _mm256_fmadd_ps, max: _mm256_max_ps, sum: sum_f32,
        interleave: |a, b| {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            (_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high))
        },
        low_bits_to_exponent: |x| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(x))),
    }
}

vector! {
    F64x4(__m256d): [f64; 4] on Avx2 {
        splat: _mm256_set1_pd, load: _mm256_loadu_pd, store: _mm256_storeu_pd,
        add: _mm256_add_pd, sub: _mm256_sub_pd, mul: _mm256_mul_pd, div: _mm256_div_pd,
        mul_add: _mm256_fmadd_pd, max: _mm256_max_pd, sum: sum_f64,
        interleave: |a, b| {
            let (low, high) = (_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b));
            (_mm256_permute2f128_pd::<0x20>(low, high), _mm256_permute2f128_pd::<0x31>(low, high))
        },
        low_bits_to_exponent: |x| _mm256_castsi256_pd(_mm256_slli_epi64::<52>(_mm256_castpd_si256(x))),
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn sum_f32(x: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn sum_f64(x: __m256d) -> f64 {
    let two = _mm_add_pd(_mm256_castpd256_pd128(x), _mm256_extractf128_pd::<1>(x));
    _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)))
}

impl Simd for Avx2 {
    const ISA: Isa = Isa::Avx2;
    const REGISTERS: usize = 16;

    type F32 = F32x8;
    type F64 = F64x4;

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> F32x8 {
        // SAFETY: the token proves the instructions, and the slice is cut to what is read.
        F32x8(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from[..8].as_ptr().cast())) })
    }

    #[inline(always)]
    fn load_bf16(self, from: &[bf16]) -> F32x8 {
        // SAFETY: the token proves the instructions, and the slice is cut to what is read.
        Self::low_bf16(F32x8(unsafe {
            _mm256_castsi256_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(from[..8].as_ptr().cast())))
        }))
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8]) -> F32x8 {
        // SAFETY: the token proves the instructions, and the slice is cut to what is read.
        F32x8(unsafe {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from[..8].as_ptr().cast())))
        })
    }

    #[inline(always)]
    fn low_bf16(pairs: F32x8) -> F32x8 {
        // SAFETY: the vector proves the instructions.
        F32x8(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs.0))) })
    }

    #[inline(always)]
    fn high_bf16(pairs: F32x8) -> F32x8 {
        // SAFETY: the vector proves the instructions.
        F32x8(unsafe { _mm256_and_ps(pairs.0, _mm256_castsi256_ps(_mm256_set1_epi32(!0xffff))) })
    }

    #[inline(always)]
    fn load_blocks<'a>(self, block: impl Fn(usize) -> &'a [u8; 16]) -> F32x8 {
        // SAFETY: the token proves the instructions, and each load reads one block.
        F32x8(unsafe { _mm256_loadu2_m128(block(1).as_ptr().cast(), block(0).as_ptr().cast()) })
    }

    #[inline(always)]
    fn interleave_blocks(a: F32x8, b: F32x8, bytes: usize) -> (F32x8, F32x8) {
        // SAFETY: the vectors prove the instructions.
        unsafe {
            let (a, b) = (_mm256_castps_si256(a.0), _mm256_castps_si256(b.0));
            let (low, high) = match bytes {
                1 => (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)),
                2 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
                4 => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
                _ => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
            };
            (F32x8(_mm256_castsi256_ps(low)), F32x8(_mm256_castsi256_ps(high)))
        }
    }
}

impl ByteDot for Avx2 {
    type Simd = Self;
    type Sums = __m256i;
    const BIASED: bool = true;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn splat(self, value: i32) -> __m256i {
        // SAFETY: the token proves the instructions.
        unsafe { _mm256_set1_epi32(value) }
    }

    #[inline(always)]
    fn dot(self, sums: __m256i, weights: F32x8, inputs: u32) -> __m256i {
        // SAFETY: the token proves the instructions.
        unsafe {
            // This saturates at 16 bits, which the bound on a pair of inputs keeps it from reaching.
            let pairs =
                _mm256_maddubs_epi16(_mm256_castps_si256(weights.0), self.splat(inputs as i32));
            _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        }
    }

    #[inline(always)]
    fn to_f32(self, sums: __m256i) -> F32x8 {
        // SAFETY: the token proves the instructions.
        F32x8(unsafe { _mm256_cvtepi32_ps(sums) })
    }
}
