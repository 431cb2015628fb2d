//! Routing a step's tokens to the experts of a mixture.

use std::ops::Range;

use headspan_tensor::Device;

use crate::{Error, Ops, Result, top_k_order};

/// The experts that each token of a step goes to.
///
/// A *visit* is one token at one expert. Visits are numbered by expert and then by token, so that
/// each expert's rows of an activation are neighbours.
///
/// ```
/// use headspan_ops::Routes;
///
/// // Two tokens each choose two of three experts.
/// let mut routes = Routes::new(3, 2, true)?;
/// routes.choose(&[0.0, 0.0, -9.0, -9.0, 0.0, 0.0])?;
/// assert_eq!(routes.visitors(), [0, 0, 1, 1]);
/// assert_eq!(routes.of_token(1), [(2, 0.5), (3, 0.5)]);
/// # Ok::<(), headspan_ops::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Routes {
    experts: usize,
    active: usize,
    normalises: bool,
    /// `[tokens, active]`: a visit and its weight, in the order of the experts.
    choices: Vec<(usize, f32)>,
    /// The token of each visit.
    visitors: Vec<usize>,
    /// Where each expert's visits end.
    ends: Vec<usize>,
    ranked: Vec<(u32, f32)>,
}

impl Routes {
    /// Each token goes to `active` of the `experts`. Their weights are a softmax over those alone
    /// if it `normalises`, and else over all.
    pub fn new(experts: usize, active: usize, normalises: bool) -> Result<Self> {
        if !(1..=experts).contains(&active) {
            return Err(Error::Shape("a token must go to at least one expert, and at most to all"));
        }
        let (choices, visitors, ranked) = Default::default();
        Ok(Self { experts, active, normalises, choices, visitors, ends: vec![0; experts], ranked })
    }

    /// Routes tokens by the router's `logits`, `[tokens, experts]`. Among equals the lower expert
    /// wins, and the weights are the same on every platform.
    pub fn choose(&mut self, logits: &[f32]) -> Result<()> {
        if !logits.len().is_multiple_of(self.experts) {
            return Err(Error::Shape("a router must give one logit for each expert"));
        }
        self.choices.clear();
        logits.chunks(self.experts).for_each(|logits| self.push_token(logits));

        // A counting sort turns each choice's expert into its visit.
        self.ends.fill(0);
        self.choices.iter().for_each(|&(expert, _)| self.ends[expert] += 1);
        let mut start = 0;
        for next in &mut self.ends {
            start += std::mem::replace(next, start);
        }
        self.visitors.resize(self.choices.len(), 0);
        for (index, (choice, _)) in self.choices.iter_mut().enumerate() {
            let next = &mut self.ends[*choice];
            (*choice, self.visitors[*next]) = (*next, index / self.active);
            *next += 1;
        }
        Ok(())
    }

    fn push_token(&mut self, logits: &[f32]) {
        self.ranked.clear();
        self.ranked.extend((0..).zip(logits.iter().copied()));
        self.ranked.select_nth_unstable_by(self.active - 1, top_k_order);
        let chosen = &mut self.ranked[..self.active];
        chosen.sort_unstable_by_key(|&(expert, _)| expert);

        let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weight = |logit: f32| libm::expf(logit - max);
        let sum: f32 = match self.normalises {
            true => chosen.iter().map(|&(_, logit)| weight(logit)).sum(),
            false => logits.iter().copied().map(weight).sum(),
        };
        let choice = |&(expert, logit): &(u32, f32)| (expert as usize, weight(logit) / sum);
        self.choices.extend(chosen.iter().map(choice));
    }

    /// The tokens that were routed.
    pub const fn tokens(&self) -> usize {
        self.choices.len() / self.active
    }

    /// The token of each visit.
    pub fn visitors(&self) -> &[usize] {
        &self.visitors
    }

    /// Each expert that has visits, with those visits.
    pub fn groups(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        let all = starts.zip(&self.ends).map(|(start, &end)| start..end).enumerate();
        all.filter(|(_, visits)| !visits.is_empty())
    }

    /// A token's visits with their weights, in the order of the experts.
    ///
    /// # Panics
    ///
    /// If there is no such token.
    pub fn of_token(&self, token: usize) -> &[(usize, f32)] {
        &self.choices[token * self.active..][..self.active]
    }

    /// The width of `results`, one row for each visit, which are to be mixed into `out` elements.
    pub(crate) fn mixed_width(&self, results: usize, out: usize) -> Result<usize> {
        let width = out.checked_div(self.tokens()).unwrap_or(0);
        let fits = out == self.tokens() * width && results == self.visitors.len() * width;
        fits.then_some(width).ok_or(Error::Shape("the experts' results do not match their routes"))
    }

    /// Writes one token's weighted sum of `results`.
    pub(crate) fn mix(&self, token: usize, results: &[f32], out: &mut [f32]) {
        out.fill(0.0);
        for &(visit, weight) in self.of_token(token) {
            let result = &results[visit * out.len()..][..out.len()];
            out.iter_mut().zip(result).for_each(|(sum, value)| *sum += weight * value);
        }
    }
}

/// One matrix product of all the experts of a mixture, for [`Ops::experts`](crate::Ops::experts).
#[derive(Debug)]
#[non_exhaustive]
pub struct ExpertProduct<'a, Weight> {
    /// The rows of every expert, one expert after another.
    pub weight: &'a Weight,
    /// With a gate of the same shape, the product is [`swiglu`](crate::Ops::swiglu).
    pub gate: Option<&'a Weight>,
    /// The rows that each expert has there.
    pub stride: usize,
    /// Which of those to multiply by.
    pub rows: Range<usize>,
    /// Whether the input is [rounded](crate::Ops::round_input), which it cannot be beside a gate.
    pub is_rounded: bool,
}

impl<'a, Weight> ExpertProduct<'a, Weight> {
    /// A product with no gate.
    pub const fn new(weight: &'a Weight, stride: usize, rows: Range<usize>) -> Self {
        Self { weight, gate: None, stride, rows, is_rounded: false }
    }

    /// Sets [`gate`](Self::gate).
    pub fn gated(self, gate: &'a Weight) -> Self {
        Self { gate: Some(gate), ..self }
    }

    /// The width of the input. Fails if the lengths disagree.
    pub(crate) fn columns(&self, routes: &Routes, input: usize, out: usize) -> Result<usize> {
        let visits = routes.visitors.len();
        if self.rows.start > self.rows.end || self.rows.end > self.stride {
            return Err(Error::Rows { wanted: self.rows.clone(), rows: self.stride });
        }
        let columns = input.checked_div(visits).unwrap_or(0);
        let fits = input == visits * columns && out == visits.saturating_mul(self.rows.len());
        fits.then_some(columns).ok_or(Error::Shape("an expert needs one row for each visit"))
    }

    /// Multiplies `input` by `rows`, counted from the start of [`rows`](Self::rows), of one expert.
    pub(crate) fn run<D: Device, O: Ops<D, Weight = Weight> + ?Sized>(
        &self,
        ops: &mut O,
        expert: usize,
        rows: Range<usize>,
        input: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        let first = expert.saturating_mul(self.stride).saturating_add(self.rows.start);
        let rows = first.saturating_add(rows.start)..first.saturating_add(rows.end);
        match (self.gate, self.is_rounded) {
            (Some(_), true) => Err(Error::Shape("a gated product takes no rounded input")),
            (Some(gate), false) => ops.swiglu(gate, self.weight, rows, input, out),
            (None, true) => ops.linear_rounded(self.weight, rows, input, out),
            (None, false) => ops.linear(self.weight, rows, input, out),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Routes;

    #[test]
    fn equal_logits_choose_the_lowest_experts_once_each() {
        let mut routes = Routes::new(4, 2, false).unwrap();
        routes.choose(&[1.5; 4]).unwrap();
        assert_eq!(Vec::from_iter(routes.groups()), [(0, 0..1), (1, 1..2)]);
        assert_eq!(routes.of_token(0), [(0, 0.25), (1, 0.25)]);
    }
}
