//! What changes the logits before sampling: a bias, and then penalties for repeating, as in vLLM.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::check;
use crate::{Error, Options, TextFiles};

/// Wider than any use, and narrow enough that no logit overflows.
const REPETITION: RangeInclusive<f32> = 0.01..=100.0;

/// The options, and what one reply has seen so far.
#[derive(Debug, Clone)]
pub(crate) struct Penalties {
    bias: HashMap<u32, f32>,
    repetition: f32,
    presence: f32,
    frequency: f32,
    /// How often each token is in the reply. One that is only in the prompt has 0.
    counts: HashMap<u32, u32>,
}

impl Penalties {
    /// `None` if the options leave all logits as they are.
    pub(crate) fn new(
        options: &Options,
        files: &TextFiles,
        vocabulary: usize,
    ) -> Result<Option<Self>, Error> {
        let default = files.sampling.repetition_penalty.filter(|value| REPETITION.contains(value));
        let repetition = options.sampling.repetition_penalty.or(default).unwrap_or(1.0);
        let presence = options.sampling.presence_penalty.unwrap_or(0.0);
        let frequency = options.sampling.frequency_penalty.unwrap_or(0.0);
        check("the repetition penalty", repetition, REPETITION, "from 0.01 to 100")?;
        check("the presence penalty", presence, -2.0..=2.0, "from -2 to 2")?;
        check("the frequency penalty", frequency, -2.0..=2.0, "from -2 to 2")?;
        for &(token, bias) in &options.logit_bias {
            check("a logit bias", bias, -100.0..=100.0, "from -100 to 100")?;
            if token as usize >= vocabulary {
                return Err(Error::Token { token, vocabulary });
            }
        }
        let bias: HashMap<_, _> = options.logit_bias.iter().copied().collect();
        let neutral = bias.is_empty() && [repetition, presence, frequency] == [1.0, 0.0, 0.0];
        Ok((!neutral).then(|| Self {
            bias,
            repetition,
            presence,
            frequency,
            counts: HashMap::new(),
        }))
    }

    /// A copy for the reply to this prompt.
    pub(crate) fn after(&self, prompt: &[u32]) -> Self {
        Self { counts: prompt.iter().map(|&token| (token, 0)).collect(), ..self.clone() }
    }

    pub(crate) fn push(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
    }

    /// `logits` has one for each id of the vocabulary.
    pub(crate) fn apply(&self, logits: &mut [f32]) {
        for (&token, bias) in &self.bias {
            logits[token as usize] += bias;
        }
        for (&token, &count) in &self.counts {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 { *logit / self.repetition } else { *logit * self.repetition };
            if count > 0 {
                *logit = *logit - self.frequency * count as f32 - self.presence;
            }
        }
    }
}
