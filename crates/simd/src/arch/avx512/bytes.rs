use std::arch::x86_64::*;

use super::{Avx512, Avx512Vnni, F32x16};

byte_unit! {
    Avx512Vnni on Avx512: [__m512i; 16], Unsigned,
    load: |from| _mm512_loadu_si512(from.cast()),
    store: |words, to| _mm512_storeu_si512(to.cast(), words),
    repeat: |word| _mm512_set1_epi32(word as i32),
    and: _mm512_and_si512, xor: _mm512_xor_si512, add: _mm512_add_epi32,
    shifts: |words, bits| [
        _mm512_sllv_epi32(words, _mm512_set1_epi32(bits as i32)),
        _mm512_srlv_epi32(words, _mm512_set1_epi32(bits as i32)),
    ],
    look_up: |table, indices| {
        let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
        _mm512_shuffle_epi8(table, indices)
    },
    dot: |sums, codes, inputs| _mm512_dpbusd_epi32(sums, codes, inputs),
    to_floats: |words| F32x16(_mm512_cvtepi32_ps(words)),
}
