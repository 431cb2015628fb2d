pub(super) mod bytes;

use std::arch::aarch64::*;

use half::{bf16, f16};

use super::ByteDot;
use crate::{Isa, Simd};

token! {
    /// The vectors of 64-bit Arm.
    Neon, is_aarch64_feature_detected, "neon"
}

vector! {
    F32x4(float32x4_t): [f32; 4] on Neon {
        splat: vdupq_n_f32, load: vld1q_f32, store: vst1q_f32,
        add: vaddq_f32, sub: vsubq_f32, mul: vmulq_f32, div: vdivq_f32,
        mul_add: mul_add_f32, max: vmaxq_f32, sum: vaddvq_f32,
        interleave: |a, b| (vzip1q_f32(a, b), vzip2q_f32(a, b)),
        low_bits_to_exponent: |x| vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(x))),
    }
}

vector! {
    F64x2(float64x2_t): [f64; 2] on Neon {
        splat: vdupq_n_f64, load: vld1q_f64, store: vst1q_f64,
        add: vaddq_f64, sub: vsubq_f64, mul: vmulq_f64, div: vdivq_f64,
        mul_add: mul_add_f64, max: vmaxq_f64, sum: vaddvq_f64,
        interleave: |a, b| (vzip1q_f64(a, b), vzip2q_f64(a, b)),
        low_bits_to_exponent: |x| vreinterpretq_f64_u64(vshlq_n_u64::<52>(vreinterpretq_u64_f64(x))),
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn mul_add_f32(a: float32x4_t, b: float32x4_t, addend: float32x4_t) -> float32x4_t {
    vfmaq_f32(addend, a, b)
}

#[inline]
#[target_feature(enable = "neon")]
fn mul_add_f64(a: float64x2_t, b: float64x2_t, addend: float64x2_t) -> float64x2_t {
    vfmaq_f64(addend, a, b)
}

impl Simd for Neon {
    const ISA: Isa = Isa::Neon;
    const REGISTERS: usize = 32;

    type F32 = F32x4;
    type F64 = F64x2;

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> F32x4 {
        let wide;
        // SAFETY: the token proves the instructions, and the slice is cut to what is read.
        unsafe {
            // The intrinsic for this conversion needs `f16`, which stable Rust lacks.
            std::arch::asm!(
                "fcvtl {wide:v}.4s, {narrow:v}.4h",
                wide = lateout(vreg) wide,
                narrow = in(vreg) vld1_u16(from[..4].as_ptr().cast()),
                options(pure, nomem, nostack),
            );
        }
        F32x4(wide)
    }

    #[inline(always)]
    fn load_bf16(self, from: &[bf16]) -> F32x4 {
        // SAFETY: the token proves the instructions, and the slice is cut to what is read.
        F32x4(unsafe {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from[..4].as_ptr().cast())))
        })
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8]) -> F32x4 {
        let bytes: u32 = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..4]));
        // SAFETY: the token proves the instructions.
        F32x4(unsafe { vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes.into()))))) })
    }

    #[inline(always)]
    fn low_bf16(pairs: F32x4) -> F32x4 {
        // SAFETY: the vector proves the instructions.
        F32x4(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(pairs.0))) })
    }

    #[inline(always)]
    fn high_bf16(pairs: F32x4) -> F32x4 {
        // SAFETY: the vector proves the instructions.
        F32x4(unsafe {
            vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(pairs.0), vdupq_n_u32(!0xffff)))
        })
    }

    #[inline(always)]
    fn load_blocks<'a>(self, block: impl Fn(usize) -> &'a [u8; 16]) -> F32x4 {
        // SAFETY: the token proves the instructions, and the load reads one block.
        F32x4(unsafe { vreinterpretq_f32_u8(vld1q_u8(block(0).as_ptr())) })
    }

    #[inline(always)]
    fn interleave_blocks(a: F32x4, b: F32x4, bytes: usize) -> (F32x4, F32x4) {
        macro_rules! zip {
            ($from:ident, $low:ident, $high:ident, $back:ident) => {{
                let (a, b) = ($from(a.0), $from(b.0));
                (F32x4($back($low(a, b))), F32x4($back($high(a, b))))
            }};
        }
        // SAFETY: the vectors prove the instructions.
        unsafe {
            match bytes {
                1 => zip!(vreinterpretq_u8_f32, vzip1q_u8, vzip2q_u8, vreinterpretq_f32_u8),
                2 => zip!(vreinterpretq_u16_f32, vzip1q_u16, vzip2q_u16, vreinterpretq_f32_u16),
                4 => zip!(vreinterpretq_u32_f32, vzip1q_u32, vzip2q_u32, vreinterpretq_f32_u32),
                _ => zip!(vreinterpretq_u64_f32, vzip1q_u64, vzip2q_u64, vreinterpretq_f32_u64),
            }
        }
    }
}

impl ByteDot for Neon {
    type Simd = Self;
    type Sums = int32x4_t;
    const BIASED: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn splat(self, value: i32) -> int32x4_t {
        // SAFETY: the token proves the instructions.
        unsafe { vdupq_n_s32(value) }
    }

    #[inline(always)]
    fn dot(self, sums: int32x4_t, weights: F32x4, inputs: u32) -> int32x4_t {
        // SAFETY: the token proves the instructions.
        unsafe {
            // Widening multiplies, since the dot-product intrinsics are not stable.
            let weights = vreinterpretq_s8_f32(weights.0);
            let inputs = vreinterpretq_s8_u32(vdupq_n_u32(inputs));
            let low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
            vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, inputs)))
        }
    }

    #[inline(always)]
    fn to_f32(self, sums: int32x4_t) -> F32x4 {
        // SAFETY: the token proves the instructions.
        F32x4(unsafe { vcvtq_f32_s32(sums) })
    }
}
