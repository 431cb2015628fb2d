//! Seeded weights at the speed of a copy.
//!
//! A row is made of runs cut from one pool of random values, at places that a hash of the seed,
//! the tensor's name and the row chooses. So any rank can make any row, in any order.

use std::fmt;

use headspan_tensor::bf16;

/// Values in a pool: enough that no two rows are alike, and few enough to stay in cache.
const POOL: usize = 1 << 16;

/// The longest run, in values.
const RUN: usize = 256;

/// What `transformers` initialises matrices with.
const MATRIX_DEVIATION: f32 = 0.02;
const NORM_DEVIATION: f32 = 0.1;

type Pool = Vec<[u8; 2]>;

pub(super) struct Random {
    seed: u64,
    matrices: Pool,
    norms: Pool,
}

#[derive(Debug)]
pub(super) struct Rows<'a> {
    random: &'a Random,
    key: u64,
    is_norm: bool,
}

impl Random {
    pub(super) fn new(seed: u64) -> Self {
        let pool = |mean: f32, deviation: f32| {
            let value = |index| bf16::from_f32(mean + deviation * bell(mix(seed, index as u64)));
            (0..POOL + RUN).map(|index| value(index).to_le_bytes()).collect()
        };
        Self { seed, matrices: pool(0.0, MATRIX_DEVIATION), norms: pool(1.0, NORM_DEVIATION) }
    }

    pub(super) fn tensor(&self, name: &str, shape: &[usize]) -> Rows<'_> {
        let key = name.bytes().fold(self.seed, |key, byte| mix(key, byte.into()));
        Rows { random: self, key, is_norm: shape.len() == 1 }
    }
}

impl fmt::Debug for Random {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Random").field("seed", &self.seed).finish_non_exhaustive()
    }
}

impl Rows<'_> {
    pub(super) fn fill(&self, row: usize, out: &mut [u8]) {
        let pool = if self.is_norm { &self.random.norms } else { &self.random.matrices };
        let out = out.as_chunks_mut().0;
        let key = mix(self.key, row as u64);
        // Even a narrow row has several runs, or two rows would be equal now and then.
        for (run, index) in out.chunks_mut(out.len().div_ceil(4).clamp(1, RUN)).zip(0..) {
            let start = mix(key, index) as usize % POOL;
            run.copy_from_slice(&pool[start..start + run.len()]);
        }
    }
}

/// Output `index` of the SplitMix64 generator that starts at `key`.
fn mix(key: u64, index: u64) -> u64 {
    let z = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// A sum of four uniform values: nearly normal, with mean 0 and variance 1.
fn bell(bits: u64) -> f32 {
    let sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
}
