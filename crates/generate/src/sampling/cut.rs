//! Cutting off the unlikely candidates: top-k and top-p.

use std::cmp::Ordering;

use crate::Candidate;

/// So few candidates are sorted as quickly as they are bisected.
const SORTED: usize = 64;

/// The weight of the likeliest token. Weights are integers, so their sums do not depend on their
/// order, and those of 16 million tokens still fit in 64 bits.
const FULL_WEIGHT: f32 = (1_u64 << 39) as f32;

/// Below this logit, a weight rounds to zero.
const WEIGHTLESS: f32 = -28.0;

/// Ties go to the lower id, so the result does not depend on the order that a model lists them in.
pub(crate) fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.id.cmp(&b.id))
}

/// The `k` likeliest in order, in one pass that rejects most candidates with one comparison.
pub(crate) fn top_k(candidates: impl Iterator<Item = Candidate>, k: usize) -> Vec<Candidate> {
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    for candidate in candidates {
        if candidate.logit < floor {
            continue;
        }
        kept.push(candidate);
        if kept.len() > k.saturating_mul(2) {
            floor = kept.select_nth_unstable_by(k, likeliest_first).1.logit;
            kept.truncate(k);
        }
    }
    kept.sort_unstable_by(likeliest_first);
    kept.truncate(k);
    kept
}

/// Keeps the fewest of the likeliest that have `top_p` of the probability. The largest logit must
/// be 0. Sorting all would take far longer than bisecting for the last of them.
pub(crate) fn keep_nucleus(candidates: &mut Vec<Candidate>, top_p: f32) {
    candidates.retain(|candidate| candidate.logit > WEIGHTLESS);
    let weigh = |&candidate: &Candidate| Weighted {
        candidate,
        weight: (libm::expf(candidate.logit) * FULL_WEIGHT) as u64,
    };
    let mut weighted: Vec<_> = candidates.iter().map(weigh).collect();
    let order = |a: &Weighted, b: &Weighted| likeliest_first(&a.candidate, &b.candidate);
    let mut lacking = (f64::from(top_p) * mass(&weighted) as f64) as u64;
    // All before `start` are in the nucleus, and none from `end` on.
    let (mut start, mut end) = (0, weighted.len());
    while end - start > SORTED {
        let middle = start.midpoint(end);
        weighted[start..end].select_nth_unstable_by(middle - start, order);
        match mass(&weighted[start..middle]) {
            likelier if likelier < lacking => (start, lacking) = (middle, lacking - likelier),
            _ => end = middle,
        }
    }
    weighted[start..end].sort_unstable_by(order);
    weighted.truncate(end.min(start + reaching(&weighted[start..end], lacking) + 1));
    candidates.clear();
    candidates.extend(weighted.iter().map(|weighted| weighted.candidate));
}

struct Weighted {
    candidate: Candidate,
    weight: u64,
}

fn mass(weighted: &[Weighted]) -> u64 {
    weighted.iter().map(|weighted| weighted.weight).sum()
}

/// The index at which the running sum of the weights reaches `target`.
fn reaching(weighted: &[Weighted], target: u64) -> usize {
    let mut sum = 0;
    let short = |next: &&Weighted| {
        sum += next.weight;
        sum < target
    };
    weighted.iter().take_while(short).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Few distinct logits, so that there are ties.
    fn candidates() -> Vec<Candidate> {
        (0..3000).map(|id| Candidate { id, logit: 0.0 - (id * 7919 % 13) as f32 }).collect()
    }

    fn sorted(mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        candidates.sort_by(likeliest_first);
        candidates
    }

    #[test]
    fn the_top_is_the_one_that_a_sort_finds() {
        for k in [0, 1, 20, 700, 3000] {
            assert_eq!(top_k(candidates().into_iter().rev(), k), sorted(candidates())[..k]);
        }
    }

    #[test]
    fn the_nucleus_is_the_shortest_run_that_reaches_its_probability() {
        let all = sorted(candidates());
        let mass = |len| all[..len].iter().map(|c| f64::from(c.logit).exp()).sum::<f64>();
        for top_p in [0.001, 0.01, 0.5, 0.95, 0.9999] {
            let mut nucleus = candidates();
            keep_nucleus(&mut nucleus, top_p);
            let (len, target) = (nucleus.len(), f64::from(top_p) * mass(all.len()));
            assert_eq!(sorted(nucleus), all[..len]);
            assert!(mass(len - 1) < target && target <= mass(len), "{top_p}");
        }
    }
}
