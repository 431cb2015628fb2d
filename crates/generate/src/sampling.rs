//! Choosing the next token: temperature, then top-k, then top-p, in the order of `transformers`.

use std::cmp::Ordering;

use rand::Rng;

use crate::{Candidate, Error, TextFiles, Wanted};

/// So few candidates are sorted as quickly as they are bisected.
const SORTED: usize = 64;

/// How to choose tokens. What is `None` comes from the model's `generation_config.json`, and a
/// model that is greedy by default samples once any of these is set.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// What logits are divided by. 0 always takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest of the likeliest tokens whose probabilities reach this. 1 keeps all.
    pub top_p: Option<f32>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Sampler {
    temperature: f32,
    top_p: f32,
    pub(crate) wanted: Wanted,
}

impl Sampler {
    pub(crate) fn new(asked: Sampling, files: &TextFiles, below: usize) -> Result<Self, Error> {
        let temperature = asked.temperature.or(files.sampling.temperature).unwrap_or(1.0);
        let top_k = asked.top_k.or(files.sampling.top_k).unwrap_or(0);
        let top_p = asked.top_p.or(files.sampling.top_p).unwrap_or(1.0);
        let wrong = |option, expected, value: f32| {
            Err(Error::Option { option, expected, value: value.to_string() })
        };
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return wrong("the temperature", "0 or more", temperature);
        }
        if !(0.0..=1.0).contains(&top_p) {
            return wrong("top-p", "from 0 to 1", top_p);
        }
        let greedy = temperature == 0.0 || !files.samples && asked == Sampling::default();
        let top = if greedy { Some(1) } else { Some(top_k).filter(|k| (1..below).contains(k)) };
        Ok(Self { temperature, top_p, wanted: Wanted { below, top } })
    }

    pub(crate) fn pick(&self, mut from: Vec<Candidate>, rng: &mut impl Rng) -> Result<u32, Error> {
        from.retain(|candidate| (candidate.id as usize) < self.wanted.below);
        let best = from.iter().copied().min_by(likeliest_first).ok_or(Error::NotFinite)?;
        if !best.logit.is_finite() || from.iter().any(|candidate| candidate.logit.is_nan()) {
            return Err(Error::NotFinite);
        }
        match self.wanted.top {
            Some(1) => return Ok(best.id),
            Some(k) => keep_top(&mut from, k),
            None => {}
        }
        // From here on, `logit` holds a probability relative to the best.
        for candidate in &mut from {
            candidate.logit = ((candidate.logit - best.logit) / self.temperature).exp();
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut from, self.top_p.into());
        }
        let chosen = reaching(&from, rng.random::<f64>() * mass(&from));
        Ok(from.get(chosen).unwrap_or(&best).id)
    }
}

/// Ties go to the lower id, so the result does not depend on the order that a model lists them in.
fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.id.cmp(&b.id))
}

fn keep_top(candidates: &mut Vec<Candidate>, k: usize) {
    if k < candidates.len() {
        candidates.select_nth_unstable_by(k, likeliest_first);
        candidates.truncate(k);
    }
    candidates.sort_unstable_by(likeliest_first);
}

/// Keeps the fewest of the likeliest that have `top_p` of the weight. Sorting all would take far
/// longer than bisecting for the last of them.
fn keep_nucleus(weighted: &mut Vec<Candidate>, top_p: f64) {
    let total = mass(weighted);
    // Tokens this unlikely cannot outweigh the part that is cut, even all together.
    let negligible = (1.0 - top_p) * total / weighted.len() as f64;
    weighted.retain(|candidate| f64::from(candidate.logit) >= negligible);
    let mut lacking = top_p * total;
    // All before `start` are in the nucleus, and none from `end` on.
    let (mut start, mut end) = (0, weighted.len());
    while end - start > SORTED {
        let middle = start.midpoint(end);
        weighted[start..end].select_nth_unstable_by(middle - start, likeliest_first);
        match mass(&weighted[start..middle]) {
            likelier if likelier < lacking => (start, lacking) = (middle, lacking - likelier),
            _ => end = middle,
        }
    }
    weighted[start..end].sort_unstable_by(likeliest_first);
    weighted.truncate(end.min(start + reaching(&weighted[start..end], lacking) + 1));
}

fn mass(weighted: &[Candidate]) -> f64 {
    weighted.iter().map(|candidate| f64::from(candidate.logit)).sum()
}

/// The index at which the running sum of the weights reaches `target`.
fn reaching(weighted: &[Candidate], target: f64) -> usize {
    let mut sum = 0.0;
    let short = |candidate: &&Candidate| {
        sum += f64::from(candidate.logit);
        sum < target
    };
    weighted.iter().take_while(short).count()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;

    #[test]
    fn the_nucleus_is_the_one_that_a_sort_finds() {
        let mut rng = SmallRng::seed_from_u64(1);
        for top_p in [0.0, 0.01, 0.5, 0.95, 0.9999] {
            // Few distinct weights, so that there are ties and every sum is exact.
            let weight = |id| Candidate { id, logit: rng.random_range(0..9u8).into() };
            let mut sorted: Vec<_> = (0..3000).map(weight).collect();
            let mut nucleus = sorted.clone();
            keep_nucleus(&mut nucleus, top_p);
            nucleus.sort_by(likeliest_first);
            sorted.sort_by(likeliest_first);
            assert_eq!(nucleus, sorted[..=reaching(&sorted, top_p * mass(&sorted))]);
        }
    }

    #[test]
    fn tokens_are_drawn_with_the_probabilities_that_the_options_leave() {
        const DRAWS: usize = 10_000;
        let candidates: Vec<_> = (0..)
            .zip([0.1f32, 0.4, 0.2, 0.3, 0.0])
            .map(|(id, probability)| Candidate { id, logit: probability.ln() })
            .collect();
        for (temperature, top_k, top_p, weights) in [
            (1.0, 0, 1.0, [1, 4, 2, 3, 0]),
            (0.5, 0, 1.0, [1, 16, 4, 9, 0]),
            (0.0, 0, 1.0, [0, 1, 0, 0, 0]),
            (1.0, 3, 1.0, [0, 4, 2, 3, 0]),
            (1.0, 0, 0.75, [0, 4, 2, 3, 0]),
            (1.0, 3, 0.75, [0, 4, 0, 3, 0]),
            (1.0, 0, 0.0, [0, 1, 0, 0, 0]),
        ] {
            let asked =
                Sampling { temperature: Some(temperature), top_k: Some(top_k), top_p: Some(top_p) };
            let sampler = Sampler::new(asked, &TextFiles::default(), 5).unwrap();
            let mut rng = SmallRng::seed_from_u64(1);
            let mut counts = [0; 5];
            for _ in 0..DRAWS {
                counts[sampler.pick(candidates.clone(), &mut rng).unwrap() as usize] += 1;
            }
            for (count, weight) in counts.into_iter().zip(weights) {
                let expected = f64::from(weight) / f64::from(weights.iter().sum::<i32>());
                let error = (f64::from(count) / DRAWS as f64 - expected).abs();
                assert!(error < 0.02 && (count == 0) == (weight == 0), "{asked:?}: {counts:?}");
            }
        }
    }
}
