use headspan_tensor::{Cpu, Device, Element};

use crate::{
    Accumulator, Attention, CacheShape, ExportedLayer, Extension, Heads, HostCache, Layout, Mass,
    Operand, Order, Output, PartialResult, Problem, Result, Storage,
};

/// The reference: the definition, one row at a time on one thread, with every sum in f64.
#[derive(Debug, Clone, Default)]
pub struct Serial {
    cpu: Cpu,
}

impl Serial {
    /// The reference, for callers whose other work runs on `cpu`.
    pub const fn new(cpu: Cpu) -> Self {
        Self { cpu }
    }

    /// Calls `write` with each row's index, result and mass. The queries have been checked.
    fn each_row<Q: Storage, K: Storage>(
        &self,
        problem: &Problem,
        q: Operand<Cpu, Q>,
        [k, v]: [Operand<Cpu, K>; 2],
        order: Order,
        mut write: impl FnMut(usize, &[f64], Mass),
    ) -> Result<()> {
        problem.check_keys(&k, &v)?;
        let Heads { query: heads, key_dim, value_dim, .. } = problem.heads;
        for (sequence, queries, keys) in problem.placed().filter(|(_, queries, _)| queries.len > 0)
        {
            let mut head_data = Head::new(&self.cpu, problem.heads, keys.len)?;
            for head in 0..heads {
                if head.is_multiple_of(problem.heads.group()) {
                    let kv_head = head / problem.heads.group();
                    for key in 0..keys.len {
                        k.read(keys, kv_head, key, &mut head_data.keys[key * key_dim..][..key_dim]);
                        v.read(
                            keys,
                            kv_head,
                            key,
                            &mut head_data.values[key * value_dim..][..value_dim],
                        );
                    }
                }
                for token in 0..queries.len {
                    q.read(queries, head, token, &mut head_data.query);
                    let (global_head, query) =
                        (problem.first_head + head, sequence.queries.at(token));
                    let bias = |key| {
                        problem.mask.bias(sequence, global_head, query, sequence.keys.at(key))
                    };
                    let mass = head_data.attend(problem, &bias);

                    write(order.row(queries, heads, head, token), &head_data.result, mass);
                }
            }
        }
        Ok(())
    }

    /// Calls `work` with one layer's keys and values, widened.
    fn on_layer(
        &mut self,
        cache: &HostCache,
        layer: usize,
        plan: &Problem,
        work: impl FnOnce(&mut Self, Operand<Cpu, f32>, Operand<Cpu, f32>) -> Result<()>,
    ) -> Result<()> {
        let Heads { kv, key_dim, value_dim, .. } = plan.heads;
        let mut k = self.cpu.zeros::<f32>(plan.keys() * kv * key_dim)?;
        let mut v = self.cpu.zeros::<f32>(plan.keys() * kv * value_dim)?;
        cache.export(layer, plan, &mut k, &mut v)?;
        let k = Operand::<Cpu, f32>::new(&k, Layout::packed(kv, key_dim));
        let v = Operand::<Cpu, f32>::new(&v, Layout::packed(kv, value_dim));
        work(self, k, v)
    }
}

impl Attention for Serial {
    type Plan = Problem;
    type Cache = HostCache;

    fn device(&self) -> &Cpu {
        &self.cpu
    }

    fn extensions(&self) -> &[Extension] {
        Extension::ALL
    }

    fn replan(&mut self, problem: &Problem, plan: &mut Problem) -> Result<()> {
        problem.validate_with(Extension::ALL)?;
        plan.assign(problem);
        Ok(())
    }

    fn attend<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        problem: &Problem,
        q: Operand<Cpu, Q>,
        k: Operand<Cpu, K>,
        v: Operand<Cpu, K>,
        mut out: Output<Cpu, Q::Accumulator>,
    ) -> Result<()> {
        problem.validate_with(Extension::ALL)?;
        problem.check_queries(&q, &out)?;
        self.each_row(problem, q, [k, v], out.order, |row, result, mass| {
            let to = out.values[row * result.len()..].iter_mut();
            to.zip(result).for_each(|(to, &value)| *to = Element::from_f64(value));
            if let Some(log_sum_exp) = &mut out.log_sum_exp {
                log_sum_exp[row] = Element::from_f64(mass.log());
            }
        })
    }

    fn merge<A: Accumulator>(
        &mut self,
        values: &mut [A],
        log_sum_exp: &mut [A],
        other_values: &[A],
        other_log_sum_exp: &[A],
    ) -> Result<()> {
        crate::merge(values, log_sum_exp, other_values, other_log_sum_exp)
    }

    fn cache(&mut self, shape: CacheShape) -> Result<HostCache> {
        HostCache::new(self.cpu.clone(), shape)
    }

    fn reserve(&mut self, cache: &mut HostCache, plan: &Problem) -> Result<u64> {
        cache.reserve(plan).map(|()| 0)
    }

    fn append(
        &mut self,
        cache: &mut HostCache,
        layer: usize,
        plan: &Problem,
        k: Operand<Cpu, f32>,
        v: Operand<Cpu, f32>,
    ) -> Result<()> {
        cache.append(layer, plan, k, v)
    }

    fn attend_cached(
        &mut self,
        cache: &HostCache,
        layer: usize,
        plan: &Problem,
        q: Operand<Cpu, f32>,
        out: Output<Cpu, f32>,
    ) -> Result<()> {
        self.on_layer(cache, layer, plan, |serial, k, v| serial.attend(plan, q, k, v, out))
    }

    fn export<T: Storage<Accumulator = f32>>(
        &mut self,
        cache: &HostCache,
        layer: usize,
        plan: &Problem,
        k: &mut [T],
        v: &mut [T],
    ) -> Result<()> {
        cache.export(layer, plan, k, v)
    }

    fn truncate(&mut self, cache: &mut HostCache, id: usize, keys: usize) {
        cache.truncate(id, keys);
    }

    fn attend_partial<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        problem: &Problem,
        q: Operand<Cpu, Q>,
        k: Operand<Cpu, K>,
        v: Operand<Cpu, K>,
        out: &mut PartialResult<Cpu, Q::Accumulator>,
    ) -> Result<()> {
        /// Keeps what rounding the maximum leaves over from overflowing the sum.
        const MOST_LEFT_OVER: f64 = 32.0;
        problem.validate_with(Extension::ALL)?;
        problem.check_queries(&q, &out.as_output()?)?;
        self.each_row(problem, q, [k, v], out.order, |row, result, mass| {
            out.max[row] = Element::from_f64(mass.max);
            let left_over =
                (mass.max - out.max[row].to_f64()).clamp(-MOST_LEFT_OVER, MOST_LEFT_OVER);
            let sum = if mass.sum == 0.0 { 0.0 } else { mass.sum * left_over.exp() };
            out.sum[row] = Element::from_f64(sum);
            let to = out.values[row * result.len()..].iter_mut();
            to.zip(result).for_each(|(to, &value)| *to = Element::from_f64(value * sum));
        })
    }

    fn attend_cached_partial(
        &mut self,
        cache: &HostCache,
        layer: usize,
        plan: &Problem,
        q: Operand<Cpu, f32>,
        out: &mut PartialResult<Cpu, f32>,
    ) -> Result<()> {
        self.on_layer(cache, layer, plan, |serial, k, v| serial.attend_partial(plan, q, k, v, out))
    }

    fn join_partials<A: Accumulator>(
        &mut self,
        partial: &mut PartialResult<Cpu, A>,
        other: &PartialResult<Cpu, A>,
    ) -> Result<()> {
        let dim = partial.check_joined(other)?;
        let rows = partial.values.chunks_mut(dim).zip(other.values.chunks(dim)).enumerate();
        for (row, (ours, theirs)) in rows.filter(|(row, _)| other.sum[*row].to_f64() != 0.0) {
            let maxima = [partial.max[row], other.max[row]].map(A::to_f64);
            let max = maxima[0].max(maxima[1]);
            let [our_factor, their_factor] = maxima.map(|side| (side - max).exp());
            let join = |ours: &mut A, theirs: &A| {
                *ours = A::from_f64(ours.to_f64() * our_factor + theirs.to_f64() * their_factor);
            };
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| join(ours, theirs));
            join(&mut partial.sum[row], &other.sum[row]);
            partial.max[row] = A::from_f64(max);
        }
        Ok(())
    }

    fn finish_partial<A: Accumulator>(
        &mut self,
        partial: &PartialResult<Cpu, A>,
        mut out: Output<Cpu, A>,
    ) -> Result<()> {
        let dim = partial.check_finished(&out)?;
        let rows = out.values.chunks_mut(dim).zip(partial.values.chunks(dim));
        for (row, (to, from)) in rows.enumerate() {
            let mass = Mass { max: partial.max[row].to_f64(), sum: partial.sum[row].to_f64() };
            for (to, from) in to.iter_mut().zip(from) {
                *to = A::from_f64(if mass.sum == 0.0 { 0.0 } else { from.to_f64() / mass.sum });
            }
            if let Some(log_sum_exp) = &mut out.log_sum_exp {
                log_sum_exp[row] = A::from_f64(mass.log());
            }
        }
        Ok(())
    }

    fn export_stored<T: Storage<Accumulator = f32>>(
        &mut self,
        cache: &HostCache,
        layer: usize,
        plan: &Problem,
        to: ExportedLayer<Cpu, T>,
    ) -> Result<()> {
        cache.export_stored(layer, plan, to)
    }

    fn fork(&mut self, cache: &mut HostCache, from: usize, to: usize, keys: usize) -> usize {
        cache.fork(from, to, keys)
    }
}

/// One query and one head's keys and values, widened.
struct Head {
    query: Vec<f64>,
    keys: Vec<f64>,
    values: Vec<f64>,
    result: Vec<f64>,
    /// Each visible key's index and score.
    scores: Vec<(usize, f64)>,
}

impl Head {
    fn new(cpu: &Cpu, heads: Heads, keys: usize) -> Result<Self> {
        Ok(Self {
            query: cpu.zeros(heads.key_dim)?,
            keys: cpu.zeros(keys.saturating_mul(heads.key_dim))?,
            values: cpu.zeros(keys.saturating_mul(heads.value_dim))?,
            result: cpu.zeros(heads.value_dim)?,
            scores: Vec::new(),
        })
    }

    fn attend(&mut self, problem: &Problem, bias: &dyn Fn(usize) -> Option<f64>) -> Mass {
        self.scores.clear();
        for (index, key) in self.keys.chunks(self.query.len()).enumerate() {
            if let Some(bias) = bias(index) {
                let dot: f64 = self.query.iter().zip(key).map(|(q, k)| q * k).sum();
                let score = problem.scale * dot;
                let capped = problem.softcap.map_or(score, |cap| cap * (score / cap).tanh());
                self.scores.push((index, capped + bias));
            }
        }
        let max = self.scores.iter().fold(f64::NEG_INFINITY, |max, &(_, score)| max.max(score));
        let sum = self.scores.iter().fold(0.0, |sum, (_, score)| sum + (score - max).exp());

        self.result.fill(0.0);
        for &(index, score) in &self.scores {
            let weight = (score - max).exp() / sum;
            let value = &self.values[index * self.result.len()..];
            self.result.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
        Mass { max, sum }
    }
}
