mod bytes;

use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use super::ByteDot;
use crate::pairs::PairDot;
use crate::{Isa, Simd};

token! {
    /// AVX-512 as every server since Skylake has it.
    Avx512, is_x86_feature_detected, "avx512f", "avx512bw", "avx512dq", "avx512vl"
}
token! {
    /// AVX-512 with the byte dot product.
    Avx512Vnni, is_x86_feature_detected, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"
}
token! {
    /// AVX-512 with the bf16 dot product.
    Avx512Bf16, is_x86_feature_detected, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16"
}

vector! {
    F32x16(__m512): [f32; 16] on Avx512 {
        splat: _mm512_set1_ps, load: _mm512_loadu_ps, store: _mm512_storeu_ps,
        add: _mm512_add_ps, sub: _mm512_sub_ps, mul: _mm512_mul_ps, div: _mm512_div_ps,
        mul_add: _mm512_fmadd_ps, max: _mm512_max_ps, sum: _mm512_reduce_add_ps,
        interleave: |a, b| {
            let first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let second = _mm512_add_epi32(first, _mm512_set1_epi32(8));
            (_mm512_permutex2var_ps(a, first, b), _mm512_permutex2var_ps(a, second, b))
        },
        low_bits_to_exponent: |x| _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(x))),
    }
}

vector! {
    F64x8(__m512d): [f64; 8] on Avx512 {
        splat: _mm512_set1_pd, load: _mm512_loadu_pd, store: _mm512_storeu_pd,
        add: _mm512_add_pd, sub: _mm512_sub_pd, mul: _mm512_mul_pd, div: _mm512_div_pd,
        mul_add: _mm512_fmadd_pd, max: _mm512_max_pd, sum: _mm512_reduce_add_pd,
        interleave: |a, b| {
            let first = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
            let second = _mm512_add_epi64(first, _mm512_set1_epi64(4));
            (_mm512_permutex2var_pd(a, first, b), _mm512_permutex2var_pd(a, second, b))
        },
        low_bits_to_exponent: |x| _mm512_castsi512_pd(_mm512_slli_epi64::<52>(_mm512_castpd_si512(x))),
    }
}

impl Simd for Avx512 {
    const ISA: Isa = Isa::Avx512;
    const REGISTERS: usize = 32;

    type F32 = F32x16;
    type F64 = F64x8;

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> F32x16 {
        // SAFETY: the token proves the instructions, and the slice is cut to what is read.
        F32x16(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from[..16].as_ptr().cast())) })
    }

    #[inline(always)]
    fn load_bf16(self, from: &[bf16]) -> F32x16 {
        // SAFETY: the token proves the instructions, and the slice is cut to what is read.
        Self::low_bf16(F32x16(unsafe {
            _mm512_castsi512_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
                from[..16].as_ptr().cast(),
            )))
        }))
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8]) -> F32x16 {
        // SAFETY: the token proves the instructions, and the slice is cut to what is read.
        F32x16(unsafe {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast())))
        })
    }

    #[inline(always)]
    fn low_bf16(pairs: F32x16) -> F32x16 {
        // SAFETY: the vector proves the instructions.
        F32x16(unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(pairs.0)))
        })
    }

    #[inline(always)]
    fn high_bf16(pairs: F32x16) -> F32x16 {
        // SAFETY: the vector proves the instructions.
        F32x16(unsafe { _mm512_and_ps(pairs.0, _mm512_castsi512_ps(_mm512_set1_epi32(!0xffff))) })
    }

    #[inline(always)]
    fn load_blocks<'a>(self, block: impl Fn(usize) -> &'a [u8; 16]) -> F32x16 {
        // SAFETY: the token proves the instructions, and each load reads one block.
        F32x16(unsafe {
            let all = _mm512_castps128_ps512(_mm_loadu_ps(block(0).as_ptr().cast()));
            let all = _mm512_insertf32x4::<1>(all, _mm_loadu_ps(block(1).as_ptr().cast()));
            let all = _mm512_insertf32x4::<2>(all, _mm_loadu_ps(block(2).as_ptr().cast()));
            _mm512_insertf32x4::<3>(all, _mm_loadu_ps(block(3).as_ptr().cast()))
        })
    }

    #[inline(always)]
    fn interleave_blocks(a: F32x16, b: F32x16, bytes: usize) -> (F32x16, F32x16) {
        // SAFETY: the vectors prove the instructions.
        unsafe {
            let (a, b) = (_mm512_castps_si512(a.0), _mm512_castps_si512(b.0));
            let (low, high) = match bytes {
                1 => (_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)),
                2 => (_mm512_unpacklo_epi16(a, b), _mm512_unpackhi_epi16(a, b)),
                4 => (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)),
                _ => (_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b)),
            };
            (F32x16(_mm512_castsi512_ps(low)), F32x16(_mm512_castsi512_ps(high)))
        }
    }
}

impl ByteDot for Avx512Vnni {
    type Simd = Avx512;
    type Sums = __m512i;
    const BIASED: bool = true;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        Avx512(())
    }

    #[inline(always)]
    fn splat(self, value: i32) -> __m512i {
        // SAFETY: the token proves the instructions.
        unsafe { _mm512_set1_epi32(value) }
    }

    #[inline(always)]
    fn dot(self, sums: __m512i, weights: F32x16, inputs: u32) -> __m512i {
        // SAFETY: the token proves the instructions.
        unsafe {
            _mm512_dpbusd_epi32(sums, _mm512_castps_si512(weights.0), self.splat(inputs as i32))
        }
    }

    #[inline(always)]
    fn to_f32(self, sums: __m512i) -> F32x16 {
        // SAFETY: the token proves the instructions.
        F32x16(unsafe { _mm512_cvtepi32_ps(sums) })
    }
}

impl PairDot for Avx512Bf16 {
    type Vector = F32x16;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        Avx512(())
    }

    #[inline(always)]
    fn narrow(self, first: F32x16, second: F32x16) -> F32x16 {
        // SAFETY: the token proves the instruction, and both types are any 512 bits.
        F32x16(unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second.0, first.0)) })
    }

    #[inline(always)]
    fn dot(self, sums: F32x16, a: F32x16, b: F32x16) -> F32x16 {
        // SAFETY: the token proves the instruction, and both types are any 512 bits.
        F32x16(unsafe {
            _mm512_dpbf16_ps(
                sums.0,
                transmute::<__m512, __m512bh>(a.0),
                transmute::<__m512, __m512bh>(b.0),
            )
        })
    }
}
