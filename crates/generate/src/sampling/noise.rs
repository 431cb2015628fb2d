//! Random draws that depend on the seed, the position and the token, and on nothing else.
//!
//! Adding Gumbel noise to each logit and taking the largest sum draws from their softmax. The noise
//! is a hash, so a draw has no state to lose when a request is pre-empted or a draft is rejected,
//! and the order of the candidates does not matter. Changing this file changes every seed's reply.

use std::f64::consts::LN_2;

use crate::Candidate;

/// The randomness of one reply.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Noise(u64);

impl Noise {
    /// Each `copy` of a prompt under one seed is sampled independently.
    pub(crate) const fn new(seed: u64, copy: usize) -> Self {
        Self(split_mix(split_mix(seed, 0), copy as u64))
    }

    /// Draws the token at `position` from the softmax of the candidates' logits.
    pub(crate) fn draw(self, position: usize, candidates: &[Candidate]) -> Option<u32> {
        let state = split_mix(self.0, position as u64);
        let (mut best, mut best_score) = (None, f64::NEG_INFINITY);
        for &Candidate { id, logit } in candidates {
            let (bits, logit) = (split_mix(state, id.into()), f64::from(logit));
            // A bound on the noise spares nearly all candidates their two logarithms.
            if logit + f64::from(bits.leading_ones() + 2) * LN_2 < best_score {
                continue;
            }
            let score = logit + gumbel(bits);
            if score > best_score || score == best_score && Some(id) < best {
                (best, best_score) = (Some(id), score);
            }
        }
        best
    }
}

/// Less than `(bits.leading_ones() + 1) * ln 2`, since `-ln u > 1 - u`.
fn gumbel(bits: u64) -> f64 {
    let uniform = ((bits >> 12) as f64 + 0.5) / (1_u64 << 52) as f64;
    -libm::log(-libm::log(uniform))
}

/// The output at `index` of the generator SplitMix64.
const fn split_mix(state: u64, index: u64) -> u64 {
    let z = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected ids come from a separate program that follows the description above, and skips
    /// no candidate.
    #[test]
    fn a_seed_draws_the_same_tokens_everywhere_and_in_any_order() {
        let logit = |id: u32| -((id * 37 % 101) as f32) / 16.0;
        let mut candidates: Vec<_> =
            (0..1000).map(|id| Candidate { id, logit: logit(id) }).collect();
        for _ in 0..2 {
            let draws =
                (0..8).map(|position| Noise::new(7, 1).draw(position, &candidates).unwrap());
            assert_eq!(draws.collect::<Vec<_>>(), [0, 282, 347, 153, 123, 743, 527, 451]);
            candidates.reverse();
        }
    }
}
