use std::array::from_fn;

use bytemuck::cast;

use super::{Lanes, Portable};
use crate::bytes::{ByteUnit, Products};

type Words = [u32; 4];

/// It multiplies as VNNI does, so every machine tests what the kernels do for that.
impl ByteUnit for Portable {
    type Simd = Self;
    type Words = Words;
    const PRODUCTS: Products = Products::Unsigned;

    #[inline(always)]
    fn base(self) -> Self {
        self
    }

    #[inline(always)]
    fn load(self, from: &[u32]) -> Words {
        [from[0], from[1], from[2], from[3]]
    }

    #[inline(always)]
    fn store(self, words: Words, to: &mut [u32]) {
        to[..4].copy_from_slice(&words);
    }

    #[inline(always)]
    fn repeat(self, word: u32) -> Words {
        [word; 4]
    }

    #[inline(always)]
    fn and(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane] & b[lane])
    }

    #[inline(always)]
    fn xor(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane] ^ b[lane])
    }

    #[inline(always)]
    fn add(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline(always)]
    fn shift_left(self, words: Words, bits: u32) -> Words {
        words.map(|word| word << bits)
    }

    #[inline(always)]
    fn shift_right(self, words: Words, bits: u32) -> Words {
        words.map(|word| word >> bits)
    }

    #[inline(never)]
    fn look_up(self, table: &[u8; 16], indices: Words) -> Words {
        cast(cast::<_, [u8; 16]>(indices).map(|index| table[usize::from(index & 15)]))
    }

    // Inlined into every tile, this fallback takes longer to compile than the rest of the kernels.
    #[inline(never)]
    fn dot(self, sums: Words, codes: Words, inputs: Words) -> Words {
        let (codes, inputs): ([[u8; 4]; 4], [[i8; 4]; 4]) = (cast(codes), cast(inputs));
        from_fn(|lane| {
            let product = |k: usize| i32::from(codes[lane][k]) * i32::from(inputs[lane][k]);
            (0..4).map(product).fold(sums[lane], u32::wrapping_add_signed)
        })
    }

    #[inline(always)]
    fn to_floats(self, words: Words) -> Lanes<f32, 4> {
        Lanes(words.map(|word| word as i32 as f32))
    }
}
