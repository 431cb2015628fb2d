//! One step along the depth, in each [`Format`].

use std::hint::black_box;

use half::f16;

use super::{Format, Q8_BLOCK, Q8_INPUT_WORDS, prefetch_ahead, read_panels};
use crate::arch::ByteDot;
#[cfg(target_arch = "x86_64")]
use crate::pairs::PairDot;
use crate::{Simd, Token, Vector};

pub(super) trait Step: Copy {
    const FORMAT: Format;
    /// See [`ByteDot::BIASED`].
    const BIASED: bool = false;
    type Vector: Vector<Scalar = f32>;

    fn token(self) -> impl Token;
    fn simd(self) -> <Self::Vector as Vector>::Simd;

    /// Adds one step's products of `N` panels and `M` inputs to `sums`.
    ///
    /// # Safety
    /// Each pointer must be at a whole, readable step.
    unsafe fn add<const M: usize, const N: usize>(
        self,
        panels: [*const u32; N],
        inputs: [*const u32; M],
        sums: &mut [[Self::Vector; N]; M],
    );
}

/// Adds the product of `weights` and the `word`th f32 of each input.
///
/// # Safety
/// That word must be readable in every input.
#[inline(always)]
unsafe fn add_outer<V: Vector<Scalar = f32>, const M: usize, const N: usize>(
    weights: [V; N],
    inputs: [*const u32; M],
    word: usize,
    sums: &mut [[V; N]; M],
) {
    for i in 0..M {
        // SAFETY: the caller vouches for the bounds.
        let input = V::splat(weights[0].simd(), unsafe { *inputs[i].add(word).cast() });
        for j in 0..N {
            sums[i][j] = weights[j].mul_add(input, sums[i][j]);
        }
    }
}

/// Widens the low (`half` 0) or the high bf16 of each lane.
#[inline(always)]
fn widen_half<S: Simd, const N: usize>(mut pairs: [S::F32; N], half: usize) -> [S::F32; N] {
    for j in 0..N {
        pairs[j] = if half == 0 { S::low_bf16(pairs[j]) } else { S::high_bf16(pairs[j]) };
    }
    pairs
}

/// Declares a format that multiplies in f32, from the body of its [`Step::add`].
macro_rules! float_step {
    ($name:ident, |$simd:ident, $panels:ident, $inputs:ident, $sums:ident| $add:block) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name<S>(pub(super) S);

        impl<S: Simd> Step for $name<S> {
            const FORMAT: Format = Format::$name;
            type Vector = S::F32;

            #[inline(always)]
            fn token(self) -> impl Token {
                self.0
            }

            #[inline(always)]
            fn simd(self) -> S {
                self.0
            }

            #[inline(always)]
            unsafe fn add<const M: usize, const N: usize>(
                self,
                $panels: [*const u32; N],
                $inputs: [*const u32; M],
                $sums: &mut [[S::F32; N]; M],
            ) {
                let $simd = self.0;
                // SAFETY: each body reads one step of its format, which the caller vouches for.
                unsafe { $add }
            }
        }
    };
}

float_step!(F32, |simd, panels, inputs, sums| {
    add_outer(read_panels(simd, panels, 0), inputs, 0, sums);
});

/// Adds a step of bf16 pairs, starting with half `first` of each.
///
/// # Safety
/// As for [`Step::add`].
#[inline(always)]
unsafe fn add_pairs<S: Simd, const M: usize, const N: usize>(
    simd: S,
    first: usize,
    panels: [*const u32; N],
    inputs: [*const u32; M],
    sums: &mut [[S::F32; N]; M],
) {
    // SAFETY: a step is one vector of each panel and two words of each input.
    unsafe {
        let mut pairs = read_panels(simd, panels, 0);
        add_outer(widen_half::<S, N>(pairs, first), inputs, first, sums);
        // Where keeping the pairs would spill a sum, loading them again is cheaper. The hidden
        // offset stops the compiler from undoing that.
        if (M + 2) * N + 2 > S::REGISTERS {
            let offset = black_box(0);
            for j in 0..N {
                pairs[j] = Vector::read(simd, panels[j].add(offset).cast());
            }
        }
        add_outer(widen_half::<S, N>(pairs, 1 - first), inputs, 1 - first, sums);
    }
}

float_step!(Bf16, |simd, panels, inputs, sums| { add_pairs(simd, 0, panels, inputs, sums) });
float_step!(Bf16Rounded, |simd, panels, inputs, sums| { add_pairs(simd, 1, panels, inputs, sums) });

float_step!(F16, |simd, panels, inputs, sums| {
    let lanes = S::F32::LANES;
    for j in 0..N {
        prefetch_ahead::<S>(panels[j]);
    }
    for half in 0..2 {
        let mut weights = sums[0];
        for j in 0..N {
            let narrow = panels[j].cast::<f16>().add(half * lanes);
            weights[j] = simd.load_f16(std::slice::from_raw_parts(narrow, lanes));
        }
        add_outer(weights, inputs, half, sums);
    }
});

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Bf16Dot(pub(super) crate::arch::Avx512Bf16);

#[cfg(target_arch = "x86_64")]
impl Step for Bf16Dot {
    const FORMAT: Format = Format::Bf16Dot;
    type Vector = <crate::arch::Avx512 as Simd>::F32;

    #[inline(always)]
    fn token(self) -> impl Token {
        self.0
    }

    #[inline(always)]
    fn simd(self) -> crate::arch::Avx512 {
        self.0.simd()
    }

    #[inline(always)]
    unsafe fn add<const M: usize, const N: usize>(
        self,
        panels: [*const u32; N],
        inputs: [*const u32; M],
        sums: &mut [[Self::Vector; N]; M],
    ) {
        // SAFETY: a step is one vector of each panel, and the caller vouches for it.
        let weights = unsafe { read_panels(self.simd(), panels, 0) };
        for i in 0..M {
            // SAFETY: a step is one word of each input, and the caller vouches for it.
            let pair = Vector::splat(self.simd(), unsafe { *inputs[i].cast() });
            for j in 0..N {
                sums[i][j] = self.0.dot(sums[i][j], weights[j], pair);
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Q8<B> {
    unit: B,
    /// Always [`QUADS`], but hidden from the compiler. Given the count, it unrolls a block, hoists
    /// all the loads and spills the sums, which halves the speed.
    quads: usize,
}

/// The words of bytes in a block.
const QUADS: usize = Q8_BLOCK / 4;

impl<B> Q8<B> {
    pub(super) fn new(unit: B) -> Self {
        Self { unit, quads: black_box(QUADS) }
    }
}

impl<B: ByteDot> Step for Q8<B> {
    const FORMAT: Format = Format::Q8;
    const BIASED: bool = B::BIASED;
    type Vector = <B::Simd as Simd>::F32;

    #[inline(always)]
    fn token(self) -> impl Token {
        self.unit
    }

    #[inline(always)]
    fn simd(self) -> B::Simd {
        self.unit.simd()
    }

    #[inline(always)]
    unsafe fn add<const M: usize, const N: usize>(
        self,
        panels: [*const u32; N],
        inputs: [*const u32; M],
        sums: &mut [[Self::Vector; N]; M],
    ) {
        let (unit, simd) = (self.unit, self.simd());
        // SAFETY: every read lies inside one step as `Format::Q8` lays it out, and the caller
        // vouches for that step.
        unsafe {
            let scale_pairs = read_panels(simd, panels, 0);
            for block in 0..2 {
                let input = |i: usize| inputs[0].add((block * M + i) * Q8_INPUT_WORDS);
                let mut integers = [[unit.splat(0); N]; M];
                if B::BIASED {
                    for i in 0..M {
                        integers[i] = [unit.splat(*input(i).add(1).cast()); N];
                    }
                }
                for quad in 0..self.quads {
                    if M > 1 {
                        prefetch_ahead::<B::Simd>(
                            input(0).wrapping_add(quad * M * Q8_INPUT_WORDS / QUADS),
                        );
                    }
                    let weights = read_panels::<_, N>(simd, panels, 1 + block * QUADS + quad);
                    for i in 0..M {
                        let bytes = *input(i).add(2 + quad);
                        for j in 0..N {
                            integers[i][j] = unit.dot(integers[i][j], weights[j], bytes);
                        }
                    }
                }
                let scales = widen_half::<B::Simd, N>(scale_pairs, block);
                for i in 0..M {
                    let input_scale = Self::Vector::splat(simd, *input(i).cast());
                    for j in 0..N {
                        let scale = scales[j] * input_scale;
                        sums[i][j] = unit.to_f32(integers[i][j]).mul_add(scale, sums[i][j]);
                    }
                }
            }
        }
    }
}
