//! Choosing the next token: temperature, then min-p, top-k and top-p, in the order of vLLM.

mod cut;
mod noise;
mod penalties;

use std::ops::RangeInclusive;

use crate::{Candidate, Error, TextFiles};
pub(crate) use cut::top_k;
pub(crate) use noise::Noise;
pub(crate) use penalties::Penalties;

/// How to choose tokens. What is `None` comes from the model's `generation_config.json`, and a
/// model that is greedy by default samples once the temperature or a cut-off is set.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// What logits are divided by. 0 always takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest of the likeliest tokens whose probabilities reach this. 1 keeps all.
    pub top_p: Option<f32>,
    /// Keeps the tokens that have this part of the likeliest's probability. 0 keeps all.
    pub min_p: Option<f32>,
    /// Divides the positive logits, and multiplies the negative ones, of the tokens that are in the
    /// prompt or the reply. From 0.01 to 100; 1 changes nothing.
    pub repetition_penalty: Option<f32>,
    /// Is taken off the logit of each token that is in the reply. From -2 to 2; 0 by default.
    pub presence_penalty: Option<f32>,
    /// The same, once for each time that the token is in the reply.
    pub frequency_penalty: Option<f32>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Sampler {
    temperature: f32,
    top_p: f32,
    /// The logarithm of min-p.
    floor: f32,
    /// How many of the likeliest tokens can be chosen, unless all can.
    pub(crate) top_k: Option<usize>,
    /// Only ids below this have text.
    pub(crate) below: usize,
}

impl Sampler {
    pub(crate) fn new(asked: Sampling, files: &TextFiles, below: usize) -> Result<Self, Error> {
        let temperature = asked.temperature.or(files.sampling.temperature).unwrap_or(1.0);
        let top_k = asked.top_k.or(files.sampling.top_k).unwrap_or(0);
        let top_p = asked.top_p.or(files.sampling.top_p).unwrap_or(1.0);
        let min_p = asked.min_p.or(files.sampling.min_p).unwrap_or(0.0);
        check("the temperature", temperature, 0.0..=f32::MAX, "0 or more")?;
        check("top-p", top_p, 0.0..=1.0, "from 0 to 1")?;
        check("min-p", min_p, 0.0..=1.0, "from 0 to 1")?;
        let asks_to_sample =
            asked.top_k.is_some() || asked.temperature.or(asked.top_p).or(asked.min_p).is_some();
        let greedy = temperature == 0.0 || !(files.samples || asks_to_sample);
        let top_k = if greedy { Some(1) } else { Some(top_k).filter(|k| (1..below).contains(k)) };
        Ok(Self { temperature, top_p, floor: libm::logf(min_p), top_k, below })
    }

    /// The token at `position` of a sequence. The result is the same for any list of candidates
    /// that holds the [`top_k`](Self::top_k).
    pub(crate) fn pick(
        &self,
        candidates: impl Iterator<Item = Candidate>,
        noise: Noise,
        position: usize,
    ) -> Result<u32, Error> {
        let mut has_nan = false;
        let candidates = candidates
            .filter(|candidate| (candidate.id as usize) < self.below)
            .inspect(|candidate| has_nan |= candidate.logit.is_nan());
        let mut from = match self.top_k {
            Some(k) => cut::top_k(candidates, k),
            None => candidates.collect(),
        };
        let best = from.iter().copied().min_by(cut::likeliest_first);
        let best =
            best.filter(|best| best.logit.is_finite() && !has_nan).ok_or(Error::NotFinite)?;
        if self.top_k == Some(1) {
            return Ok(best.id);
        }
        from.retain_mut(|candidate| {
            candidate.logit = (candidate.logit - best.logit) / self.temperature;
            candidate.logit >= self.floor
        });
        if self.top_p < 1.0 {
            cut::keep_nucleus(&mut from, self.top_p);
        }
        Ok(noise.draw(position, &from).unwrap_or(best.id))
    }
}

/// Each id with its logit.
pub(crate) fn candidates(logits: &[f32]) -> impl Iterator<Item = Candidate> {
    (0..).zip(logits).map(|(id, &logit)| Candidate { id, logit })
}

/// Fails unless an option's `value` is in its `range`, which `expected` puts in words.
fn check(
    option: &'static str,
    value: f32,
    range: RangeInclusive<f32>,
    expected: &'static str,
) -> Result<(), Error> {
    let wrong = || Error::Option { option, expected, value: value.to_string() };
    range.contains(&value).then_some(()).ok_or_else(wrong)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_drawn_with_the_probabilities_that_the_options_leave() {
        const DRAWS: usize = 10_000;
        let candidates = (0..)
            .zip([0.1f32, 0.4, 0.2, 0.3, 0.0])
            .map(|(id, probability)| Candidate { id, logit: probability.ln() });
        for (temperature, top_k, top_p, min_p, weights) in [
            (1.0, 0, 1.0, 0.0, [1, 4, 2, 3, 0]),
            (0.5, 0, 1.0, 0.0, [1, 16, 4, 9, 0]),
            (0.0, 0, 1.0, 0.0, [0, 1, 0, 0, 0]),
            (1.0, 3, 1.0, 0.0, [0, 4, 2, 3, 0]),
            (1.0, 0, 0.75, 0.0, [0, 4, 2, 3, 0]),
            (1.0, 3, 0.75, 0.0, [0, 4, 0, 3, 0]),
            (1.0, 0, 0.0, 0.0, [0, 1, 0, 0, 0]),
            (1.0, 0, 1.0, 0.4, [0, 4, 2, 3, 0]),
            (0.5, 0, 1.0, 0.4, [0, 16, 0, 9, 0]),
        ] {
            let mut asked = Sampling { top_k: Some(top_k), ..Sampling::default() };
            [asked.temperature, asked.top_p, asked.min_p] = [temperature, top_p, min_p].map(Some);
            let sampler = Sampler::new(asked, &TextFiles::default(), 5).unwrap();
            let mut counts = [0; 5];
            for position in 0..DRAWS {
                let id = sampler.pick(candidates.clone(), Noise::new(1, 0), position).unwrap();
                counts[id as usize] += 1;
            }
            for (count, weight) in counts.into_iter().zip(weights) {
                let expected = f64::from(weight) / f64::from(weights.iter().sum::<i32>());
                let error = (f64::from(count) / DRAWS as f64 - expected).abs();
                assert!(error < 0.02 && (count == 0) == (weight == 0), "{asked:?}: {counts:?}");
            }
        }
    }
}
