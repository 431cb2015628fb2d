//! Checking results against the serial reference.

use headspan_attention::{Attention, Operand, Order, Output, Positions, Problem, Serial, Storage};
use headspan_tensor::{Cpu, Device, Element, Error as DeviceError};

use super::case::{Typed, with_types};
use super::{Case, Data, Result, Shape};

/// The sample has about this many KV groups, and this many queries of each of their heads. The
/// reference widens all of a group's keys to f64, so groups are the dearer.
const SAMPLED_GROUPS: usize = 4;
const SAMPLED_QUERIES: usize = 16;

impl Case {
    /// The whole result, summed in f64 on one thread: `[batch, heads, queries, value_dim]`.
    pub fn reference(&self) -> Result<Vec<f64>> {
        with_types!(self, |typed| serial(&self.problem(), typed.operands()))
    }

    /// The largest absolute error of `result` on a fixed sample of rows. It is NaN if any of them
    /// holds NaN.
    pub fn sampled_error(&self, result: &[f64]) -> Result<f64> {
        let Shape { batch, heads, kv_heads, queries, value_dim, .. } = self.shape;
        DeviceError::check_len("the result", result.len(), batch * heads * queries * value_dim)?;
        let (groups, tokens) =
            (spread(batch * kv_heads, SAMPLED_GROUPS), spread(queries, SAMPLED_QUERIES));
        let heads_of_group = heads / kv_heads;
        let mut worst: f64 = 0.0;
        for group in each(groups).filter(|_| queries > 0) {
            let expected = with_types!(self, |typed| self.sample(&typed, group, tokens))?;
            let heads = group * heads_of_group..(group + 1) * heads_of_group;
            let rows = heads.flat_map(|head| each(tokens).map(move |token| head * queries + token));
            let actual = rows.flat_map(|row| &result[row * value_dim..][..value_dim]);
            // With the sign cleared, NaN is the largest in the total order.
            let errors = actual.zip(expected).map(|(actual, expected)| (actual - expected).abs());
            worst = errors.chain([worst]).max_by(f64::total_cmp).unwrap_or(worst);
        }
        Ok(worst)
    }

    /// The reference for some evenly spaced queries of one KV group, counted over the whole batch.
    fn sample<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &self,
        typed: &Typed<'_, Cpu, Q, K>,
        group: usize,
        tokens: Positions,
    ) -> Result<Vec<f64>> {
        let (sequence, kv_head) = (group / self.shape.kv_heads, group % self.shape.kv_heads);
        let mut problem = self.problem();
        (problem.heads.query, problem.heads.kv) = (problem.heads.group(), 1);
        problem.first_head = kv_head * problem.heads.query;
        problem.sequences = vec![problem.sequences[sequence]];
        problem.sequences[0].queries = tokens;

        let (mut q, k, v) = typed.operands();
        let first = group * problem.heads.query * q.layout.head + tokens.at(0) * q.layout.token;
        q.values = &q.values[first..];
        q.layout.token *= tokens.at(1) - tokens.at(0);
        let [k, v] = [k, v].map(|mut operand| {
            operand.values = &operand.values[group * operand.layout.head..];
            if let Some(scales) = &mut operand.scales {
                scales.values = &scales.values[group * scales.layout.head..];
            }
            operand
        });
        serial(&problem, (q, k, v))
    }
}

/// Up to `count` evenly spaced positions below `len`, ending with the last.
fn spread(len: usize, count: usize) -> Positions {
    let period = len.div_ceil(count).max(1);
    let first = len.saturating_sub(1) % period;
    Positions::interleaved(0..len, period, first..first + 1)
}

fn each(positions: Positions) -> impl Iterator<Item = usize> {
    (0..positions.len()).map(move |index| positions.at(index))
}

fn serial<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
    problem: &Problem,
    (q, k, v): (Operand<Cpu, Q>, Operand<Cpu, K>, Operand<Cpu, K>),
) -> Result<Vec<f64>> {
    let len = problem.rows().saturating_mul(problem.heads.value_dim);
    let mut values = Cpu::single_threaded().zeros::<Q::Accumulator>(len)?;
    let out = Output::<Cpu, _>::new(&mut values[..]).in_order(Order::HeadMajor);
    Serial::default().attend(problem, q, k, v, out)?;
    Ok(values.into_iter().map(Element::to_f64).collect())
}

#[cfg(test)]
mod tests {
    use super::super::{Mask, Precision};
    use super::*;

    #[test]
    fn the_sample_agrees_with_the_whole_and_notices_a_wrong_last_row() {
        let shape = Shape {
            batch: 3,
            heads: 6,
            kv_heads: 3,
            queries: 37,
            keys: 41,
            key_dim: 8,
            value_dim: 5,
        };
        for precision in Precision::ALL {
            let case = Case::random(shape, precision, 1).unwrap().with_mask(Mask::causal());
            let mut result = case.reference().unwrap();
            assert_eq!(case.sampled_error(&result).unwrap(), 0.0);
            *result.last_mut().unwrap() += 0.5;
            assert!((case.sampled_error(&result).unwrap() - 0.5).abs() < 1e-12);
            *result.last_mut().unwrap() = f64::NAN;
            assert!(case.sampled_error(&result).unwrap().is_nan());
        }
    }
}
