//! How well a model predicts a text.

use headspan_generate::{Error as TextError, Limits};

use super::{Engine, Error, Result};

impl Engine {
    /// The exponential of the mean surprise of every token but the first. A long text is cut into
    /// windows of the context's length, which each start afresh. `progress` gets the tokens done.
    pub fn perplexity(&mut self, tokens: &[u32], mut progress: impl FnMut(usize)) -> Result<f64> {
        if tokens.len() >= 2 {
            Limits { context: usize::MAX, ..self.limits() }.check(tokens)?;
        }
        let mut perplexity = Perplexity::default();
        perplexity.push(self, tokens, &mut progress)?;
        perplexity.finish(self, &mut progress)
    }
}

/// [`Engine::perplexity`] for tokens that come in pieces. It holds one window at most.
///
/// If the text starts with the model's beginning-of-sequence tokens, so does every window.
#[derive(Debug, Default)]
pub struct Perplexity {
    /// The tokens that have not been fed.
    window: Vec<u32>,
    /// How many at its start only repeat the beginning, so that nothing is predicted from them.
    repeated: usize,
    surprise: f64,
    scored: usize,
}

impl Perplexity {
    /// Takes the next tokens, and scores the windows that they fill. `progress` gets the number of
    /// all tokens scored so far.
    pub fn push(
        &mut self,
        engine: &mut Engine,
        tokens: &[u32],
        progress: &mut dyn FnMut(usize),
    ) -> Result<()> {
        let context = engine.limits().context;
        for &token in tokens {
            self.window.push(token);
            // The last is only predicted.
            if self.window.len() > context {
                self.score(engine, progress)?;
            }
        }
        Ok(())
    }

    /// Scores the last window, and gives the perplexity of the whole.
    pub fn finish(mut self, engine: &mut Engine, progress: &mut dyn FnMut(usize)) -> Result<f64> {
        if self.window.len() > self.repeated + 1 {
            self.score(engine, progress)?;
        } else if self.scored == 0 {
            return Err(Error::TooShort(self.window.len()));
        }
        let mean = Some(self.surprise / self.scored as f64).filter(|mean| mean.is_finite());
        Ok(mean.ok_or(TextError::NotFinite)?.exp())
    }

    fn score(&mut self, engine: &mut Engine, progress: &mut dyn FnMut(usize)) -> Result<()> {
        let limits = engine.limits();
        Limits { context: usize::MAX, ..limits }.check(&self.window)?;
        let fed = self.window.len() - 1;
        let mut targets = self.window[1..].iter().enumerate();
        engine.logits::<Error>(&self.window[..fed], None, |rows| {
            for (row, (at, &target)) in rows.chunks(limits.vocabulary).zip(&mut targets) {
                if at >= self.repeated {
                    self.surprise += surprise(row, target);
                    self.scored += 1;
                }
            }
            progress(self.scored);
            Ok(())
        })?;
        let beginning = engine.files().tokenizer().map_or(&[][..], |it| it.beginning());
        let is_first = self.scored == fed;
        if is_first && self.window.starts_with(beginning) && beginning.len() < limits.context {
            self.repeated = beginning.len();
        }
        self.window.drain(self.repeated.min(fed)..fed);
        Ok(())
    }
}

/// The negative logarithm of the probability that `logits` give `token`.
fn surprise(logits: &[f32], token: u32) -> f64 {
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    sum.ln() - f64::from(logits[token as usize] - max)
}
