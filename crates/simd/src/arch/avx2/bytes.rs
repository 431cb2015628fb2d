use std::arch::asm;
use std::arch::x86_64::*;

use super::{Avx2, F32x8};

byte_unit! {
    Avx2 on Avx2: [__m256i; 8], Halves,
    load: |from| _mm256_loadu_si256(from.cast()),
    store: |words, to| _mm256_storeu_si256(to.cast(), words),
    repeat: |word| _mm256_set1_epi32(word as i32),
    and: _mm256_and_si256, xor: _mm256_xor_si256, add: add,
    shifts: |words, bits| [
        _mm256_sllv_epi32(words, _mm256_set1_epi32(bits as i32)),
        _mm256_srlv_epi32(words, _mm256_set1_epi32(bits as i32)),
    ],
    look_up: |table, indices| {
        let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
        _mm256_shuffle_epi8(table, indices)
    },
    dot: |sums, codes, inputs| settled(_mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs))),
    to_floats: |words| F32x8(_mm256_cvtepi32_ps(words)),
    widen: |sums| _mm256_madd_epi16(sums, _mm256_set1_epi16(1)),
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add(a: __m256i, b: __m256i) -> __m256i {
    settled(_mm256_add_epi32(a, b))
}

/// Makes the compiler finish a sum here. It would otherwise gather all the products of a tile
/// before it adds any, and spill them.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn settled(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
