use std::arch::aarch64::*;
use std::arch::asm;

use super::{F32x4, Neon};

token! {
    /// NEON with the byte dot product, which servers have had since the Neoverse N1.
    NeonDot, is_aarch64_feature_detected, "neon", "dotprod"
}

macro_rules! neon_unit {
    ($token:ident, $dot:ident) => {
        byte_unit! {
            $token on Neon: [uint32x4_t; 4], Signed,
            load: |from| vld1q_u32(from),
            store: |words, to| vst1q_u32(to, words),
            repeat: |word| vdupq_n_u32(word),
            and: vandq_u32, xor: veorq_u32, add: vaddq_u32,
            shifts: |words, bits| [
                vshlq_u32(words, vdupq_n_s32(bits as i32)),
                vshlq_u32(words, vdupq_n_s32(-(bits as i32))),
            ],
            look_up: |table, indices| {
                let indices = vreinterpretq_u8_u32(indices);
                vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), indices))
            },
            dot: |sums, codes, inputs| $dot(sums, codes, inputs),
            to_floats: |words| F32x4(vcvtq_f32_s32(vreinterpretq_s32_u32(words))),
        }
    };
}

neon_unit!(Neon, widening_dot);
neon_unit!(NeonDot, dot);

/// No input is −128, so two products fit in 16 bits.
#[inline]
#[target_feature(enable = "neon")]
fn widening_dot(sums: uint32x4_t, codes: uint32x4_t, inputs: uint32x4_t) -> uint32x4_t {
    let (codes, inputs) = (vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(inputs));
    let low = vmull_s8(vget_low_s8(codes), vget_low_s8(inputs));
    let pairs = vpaddq_s16(low, vmull_high_s8(codes, inputs));
    vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sums), pairs))
}

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn dot(mut sums: uint32x4_t, codes: uint32x4_t, inputs: uint32x4_t) -> uint32x4_t {
    // SAFETY: the function has the instruction, whose intrinsic is not stable.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums,
            in(vreg) codes,
            in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
