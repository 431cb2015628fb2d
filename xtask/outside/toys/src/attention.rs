//! Attention straight from its definition, with a cache of plain vectors.

use std::collections::HashMap;

use headspan_attention::{
    Accumulator, Attention, CacheShape, Error, Heads, Layout, Operand, Output, Problem, Result,
    Rows, Storage,
};
use headspan_tensor::{Cpu, DType, Element};

pub struct ToyAttention(pub Cpu);

/// For each sequence id and layer, its tokens in order.
pub type ToyCache = HashMap<(usize, usize), Vec<Token>>;

/// A token's keys and values, head after head.
pub struct Token {
    k: Vec<f32>,
    v: Vec<f32>,
}

impl Attention for ToyAttention {
    type Plan = Problem;
    type Cache = ToyCache;

    fn device(&self) -> &Cpu {
        &self.0
    }

    fn replan(&mut self, problem: &Problem, plan: &mut Problem) -> Result<()> {
        plan.clone_from(problem);
        problem.validate()
    }

    fn attend<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        plan: &Problem,
        q: Operand<Cpu, Q>,
        k: Operand<Cpu, K>,
        v: Operand<Cpu, K>,
        mut out: Output<Cpu, Q::Accumulator>,
    ) -> Result<()> {
        plan.check_queries(&q, &out)?;
        plan.check_keys(&k, &v)?;
        if K::DTYPE == DType::I8 {
            return Err(Error::Type { role: "keys", dtype: K::DTYPE });
        }
        let Heads { query: heads, key_dim, value_dim, .. } = plan.heads;
        for (sequence, queries, keys) in plan.placed() {
            for (head, token) in (0..heads).flat_map(|h| (0..queries.len).map(move |t| (h, t))) {
                let (kv_head, position) = (head / plan.heads.group(), sequence.queries.at(token));
                let score = |key| {
                    let (head_there, key_there) = (plan.first_head + head, sequence.keys.at(key));
                    let bias = plan.mask.bias(sequence, head_there, position, key_there)?;
                    let query = row(q, queries, head, token, key_dim);
                    let terms = query.zip(row(k, keys, kv_head, key, key_dim)).map(|(q, k)| q * k);
                    Some((key, plan.scale * terms.sum::<f64>() + bias))
                };
                let scores: Vec<_> = (0..keys.len).filter_map(score).collect();
                let max = scores.iter().map(|seen| seen.1).fold(f64::NEG_INFINITY, f64::max);
                let log_sum =
                    max + scores.iter().map(|seen| (seen.1 - max).exp()).sum::<f64>().ln();

                let mut result = vec![0.0; value_dim];
                for (key, score) in scores {
                    let terms = result.iter_mut().zip(row(v, keys, kv_head, key, value_dim));
                    terms.for_each(|(sum, value)| *sum += (score - log_sum).exp() * value);
                }
                let index = out.order.row(queries, heads, head, token);
                store(&mut out.values[index * value_dim..], result);
                if let Some(log_sum_exp) = &mut out.log_sum_exp {
                    log_sum_exp[index] = Element::from_f64(log_sum);
                }
            }
        }
        Ok(())
    }

    fn merge<A: Accumulator>(
        &mut self,
        values: &mut [A],
        log_sum_exp: &mut [A],
        other_values: &[A],
        other_log_sum_exp: &[A],
    ) -> Result<()> {
        headspan_attention::merge(values, log_sum_exp, other_values, other_log_sum_exp)
    }

    fn cache(&mut self, shape: CacheShape) -> Result<ToyCache> {
        match shape.dtype {
            DType::F32 => Ok(ToyCache::new()),
            dtype => Err(Error::Type { role: "a KV cache", dtype }),
        }
    }

    fn reserve(&mut self, cache: &mut ToyCache, plan: &Problem) -> Result<u64> {
        for sequence in &plan.sequences {
            self.truncate(cache, sequence.id, sequence.keys.count_below(sequence.past()));
        }
        Ok(0)
    }

    fn append(
        &mut self,
        cache: &mut ToyCache,
        layer: usize,
        plan: &Problem,
        k: Operand<Cpu, f32>,
        v: Operand<Cpu, f32>,
    ) -> Result<()> {
        plan.check_appended(&k, &v)?;
        for (sequence, queries, _) in plan.placed() {
            // Queries count from the first new token, and keys from the first of all.
            let is_ours = |&token: &usize| {
                sequence.keys.index_of(sequence.past() + sequence.queries.at(token)).is_some()
            };
            let read = |from, token, dim| {
                let heads = (0..plan.heads.kv).flat_map(|h| row(from, queries, h, token, dim));
                heads.map(|value| value as f32).collect()
            };
            let new = (0..queries.len).filter(is_ours).map(|token| Token {
                k: read(k, token, plan.heads.key_dim),
                v: read(v, token, plan.heads.value_dim),
            });
            cache.entry((sequence.id, layer)).or_default().extend(new);
        }
        Ok(())
    }

    fn attend_cached(
        &mut self,
        cache: &ToyCache,
        layer: usize,
        plan: &Problem,
        q: Operand<Cpu, f32>,
        out: Output<Cpu, f32>,
    ) -> Result<()> {
        let Heads { kv, key_dim, value_dim, .. } = plan.heads;
        let [mut k, mut v] = [key_dim, value_dim].map(|dim| vec![0.0_f32; plan.keys() * kv * dim]);
        self.export(cache, layer, plan, &mut k[..], &mut v[..])?;
        let k = Operand::<Cpu, f32>::new(&k, Layout::packed(kv, key_dim));
        let v = Operand::<Cpu, f32>::new(&v, Layout::packed(kv, value_dim));
        self.attend(plan, q, k, v, out)
    }

    fn export<T: Storage<Accumulator = f32>>(
        &mut self,
        cache: &ToyCache,
        layer: usize,
        plan: &Problem,
        k: &mut [T],
        v: &mut [T],
    ) -> Result<()> {
        let tokens = plan.sequences.iter().flat_map(|sequence| {
            cache.get(&(sequence.id, layer)).into_iter().flatten().take(sequence.keys.len())
        });
        store(k, tokens.clone().flat_map(|token| &token.k).map(|&value| value.into()));
        store(v, tokens.flat_map(|token| &token.v).map(|&value| value.into()));
        Ok(())
    }

    fn truncate(&mut self, cache: &mut ToyCache, id: usize, keys: usize) {
        let layers = cache.iter_mut().filter(|((owner, _), _)| *owner == id);
        layers.for_each(|(_, tokens)| tokens.truncate(keys));
    }
}

fn row<T: Storage>(
    operand: Operand<'_, Cpu, T>,
    rows: Rows,
    head: usize,
    token: usize,
    dim: usize,
) -> impl Iterator<Item = f64> {
    operand.values[operand.layout.offset(rows, head, token)..][..dim].iter().map(|x| x.to_f64())
}

fn store<T: Element>(to: &mut [T], values: impl IntoIterator<Item = f64>) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to = T::from_f64(value));
}
