//! Attention on a cache whose keys are spread over the spans.

use headspan_attention::{Attention, CacheShape, Heads, Layout, Operand, Output, Problem, Storage};
use headspan_comm::{Comm, Counts, Transfer};
use headspan_tensor::{Block, DType, Device, Slice, bf16, f16};

use super::{StepLayout, wire_type};
use crate::{Grid, Result};

pub(super) struct Attender<D: Device, A: Attention<D>> {
    pub(super) kernel: A,
    pub(super) cache: A::Cache,
    /// For each turn of the ring, this rank's queries on the keys that are here then, and how many
    /// keys those are. At turn 0 they are its own.
    turns: Vec<(A::Plan, usize)>,
    visitor: Problem,
    wire: Wire<D>,
    partials: D::Buffer<f32>,
}

/// The keys and values being computed on, and those arriving meanwhile.
enum Wire<D: Device> {
    F32([D::Buffer<f32>; 2]),
    F16([D::Buffer<f16>; 2]),
    Bf16([D::Buffer<bf16>; 2]),
}

/// One layer's attention for this rank's queries.
struct Layer<'a, D: Device, A: Attention<D>> {
    kernel: &'a mut A,
    cache: &'a A::Cache,
    turns: &'a [(A::Plan, usize)],
    index: usize,
    heads: Heads,
    q: Operand<'a, D, f32>,
    partials: &'a mut D::Buffer<f32>,
    out: &'a mut D::Slice<f32>,
}

impl<D: Device, A: Attention<D>> Attender<D, A> {
    pub(super) fn new(mut kernel: A, shape: CacheShape) -> Result<Self> {
        let device = kernel.device();
        let wire = match wire_type(shape.dtype) {
            DType::F16 => Wire::F16([device.zeros(0)?, device.zeros(0)?]),
            DType::Bf16 => Wire::Bf16([device.zeros(0)?, device.zeros(0)?]),
            _ => Wire::F32([device.zeros(0)?, device.zeros(0)?]),
        };
        let (partials, visitor) = (device.zeros(0)?, Problem::default());
        // Until a step is planned, the kernel refuses this empty plan.
        let turns = vec![Default::default()];
        Ok(Self { cache: kernel.cache(shape)?, kernel, turns, visitor, wire, partials })
    }

    /// Returns the key of [`Attention::reserve`].
    pub(super) fn plan(
        &mut self,
        grid: &Grid<impl Comm<D>>,
        own: &Problem,
        layout: StepLayout,
    ) -> Result<u64> {
        let (span, spans) = (grid.spans.rank(), grid.spans.size());
        self.turns.resize_with(spans, Default::default);
        self.visitor.assign(own);
        let turns = if layout == StepLayout::Tokens { spans } else { 1 };
        for (turn, (plan, keys)) in self.turns.iter_mut().enumerate().take(turns) {
            for sequence in &mut self.visitor.sequences {
                sequence.keys = grid
                    .partition()
                    .positions((span + spans - turn) % spans, 0..sequence.total_keys);
            }
            self.kernel.replan(&self.visitor, plan)?;
            *keys = self.visitor.keys();
        }
        Ok(self.kernel.reserve(&mut self.cache, &self.turns[0].0)?)
    }

    pub(super) fn attend(
        &mut self,
        spans: &impl Comm<D>,
        own: &Problem,
        layout: StepLayout,
        index: usize,
        qkv: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        let Self { kernel, cache, turns, wire, partials, .. } = self;
        let heads @ Heads { query, kv, key_dim, value_dim } = own.heads;
        let part = |start: usize, dim| {
            let layout = Layout {
                sequence: None,
                head: dim,
                token: (query + kv) * key_dim + kv * value_dim,
            };
            Operand::<D, f32>::new(&qkv[start.min(qkv.len())..qkv.len()], layout)
        };
        let (k, v) = (part(query * key_dim, key_dim), part((query + kv) * key_dim, value_dim));
        kernel.append(cache, index, &turns[0].0, k, v)?;

        let q = part(0, key_dim);
        if spans.size() == 1 {
            return Ok(kernel.attend_cached(cache, index, &turns[0].0, q, Output::new(out))?);
        }
        let layer = Layer { kernel, cache, turns, index, heads, q, partials, out };
        match (layout, wire) {
            (StepLayout::Tokens, Wire::F32(wire)) => layer.pass_keys::<f32>(spans, wire),
            (StepLayout::Tokens, Wire::F16(wire)) => layer.pass_keys::<f16>(spans, wire),
            (StepLayout::Tokens, Wire::Bf16(wire)) => layer.pass_keys::<bf16>(spans, wire),
            _ => layer.gather_partials(spans),
        }
    }
}

impl<D: Device, A: Attention<D>> Layer<'_, D, A> {
    /// Each span's keys and values visit every other, and travel while the last ones are used.
    fn pass_keys<T: Storage<Accumulator = f32>>(
        self,
        ring: &impl Comm<D>,
        wire: &mut [D::Buffer<T>; 2],
    ) -> Result<()> {
        let Self { kernel, cache, turns, index, heads, q, partials, out } = self;
        let (device, Heads { kv, key_dim, value_dim, .. }) = (&kernel.device().clone(), heads);
        let (to, from) =
            ((ring.rank() + 1) % ring.size(), (ring.rank() + ring.size() - 1) % ring.size());
        let rows = out.len() / value_dim;
        let (log_sum_exp, part) =
            device.scratch::<f32>(partials, 2 * rows + out.len())?.split_at_mut(rows);
        let (part_log_sum_exp, part) = part.split_at_mut(rows);
        let wire_len = |keys: usize| keys * kv * (key_dim + value_dim);

        let (own_plan, own_keys) = &turns[0];
        let (k, v) = device
            .scratch::<T>(&mut wire[0], wire_len(*own_keys))?
            .split_at_mut(own_keys * kv * key_dim);
        kernel.export::<T>(cache, index, own_plan, k, v)?;
        for (turn, (plan, keys)) in turns.iter().enumerate() {
            let [present, arriving] = wire;
            let present = &present[0..wire_len(*keys)];
            let mut compute = || {
                if turn == 0 {
                    return kernel.attend_cached(
                        cache,
                        index,
                        plan,
                        q,
                        Output::partial(out, log_sum_exp),
                    );
                }
                let middle = keys * kv * key_dim;
                let k = Operand::new(&present[0..middle], Layout::packed(kv, key_dim));
                let v =
                    Operand::new(&present[middle..present.len()], Layout::packed(kv, value_dim));
                kernel.attend::<f32, T>(plan, q, k, v, Output::partial(part, part_log_sum_exp))?;
                kernel.merge::<f32>(out, log_sum_exp, part, part_log_sum_exp)
            };
            let Some((_, next_keys)) = turns.get(turn + 1) else { return Ok(compute()?) };
            let data = device.scratch::<T>(arriving, wire_len(*next_keys))?;
            let mut transfers =
                [Transfer::Send { data: present, to }, Transfer::Receive { data, from }];
            ring.overlap::<T, _>(&mut transfers, |poll| device.polling(poll, compute))??;
            wire.swap(0, 1);
        }
        Ok(())
    }

    /// Every span attends to its own keys, and merges all the partial results in span order.
    fn gather_partials(self, spans: &impl Comm<D>) -> Result<()> {
        let Self { kernel, cache, turns, index, heads, q, partials, out } = self;
        let (device, values) = (&kernel.device().clone(), out.len());
        let len = values + values / heads.value_dim;
        let all = device.scratch::<f32>(partials, spans.size() * len)?;

        let (own, own_log_sum_exp) =
            all[spans.rank() * len..(spans.rank() + 1) * len].split_at_mut(values);
        kernel.attend_cached(
            cache,
            index,
            &turns[0].0,
            q,
            Output::partial(own, own_log_sum_exp),
        )?;
        spans.all_gather::<f32>(None, all, Counts::Equal)?;

        let (first, others) = all.split_at_mut(len);
        let (first, log_sum_exp) = first.split_at_mut(values);
        device.copy::<f32>(first, out, Block::run(values))?;
        for start in (1..spans.size()).map(|span| (span - 1) * len) {
            let (other, other_log_sum_exp) =
                (&others[start..start + values], &others[start + values..start + len]);
            kernel.merge::<f32>(out, log_sum_exp, other, other_log_sum_exp)?;
        }
        Ok(())
    }
}
