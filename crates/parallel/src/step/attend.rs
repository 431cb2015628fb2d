//! Attention on a KV cache whose keys are spread over the spans.
//!
//! A span holds whole nodes of the tree of [`streams`](headspan_attention::streams). Whoever has
//! the queries gets one partial result for each node and joins them as one rank would, so the
//! result does not depend on the number of spans or on their shares.

use headspan_attention::streams::Node;
use headspan_attention::{
    Attention, CacheShape, ExportedLayer, Layout, Operand, Output, PartialResult, Problem, Storage,
};
use headspan_comm::{Comm, Counts};
use headspan_tensor::{Block, DType, Device, Slice, bf16, f16};

use super::layout::Deal;
use super::new_keys::NewKeys;
use super::tree::Tree;
use crate::ring::Ring;
use crate::wire::Shape;
use crate::{Grid, Partition, Result};

pub(super) struct Attender<D: Device, A: Attention<D>> {
    keys: Keys<D, A>,
    deal: Deal,
    /// Where a plan's problem is put together.
    scratch: Problem,
    new_keys: NewKeys<D>,
    wire: Wire<D>,
    partials: D::Buffer<f32>,
    counts: Vec<usize>,
}

/// The keys of all spans, and the kernel that attends to them.
struct Keys<D: Device, A: Attention<D>> {
    kernel: A,
    /// Of this rank's heads.
    shape: CacheShape,
    span: usize,
    /// By span.
    visits: Vec<Vec<Visit<A::Plan>>>,
    /// For each of this span's nodes: its cache, and the plan that appends to it. A span with no
    /// nodes still has one empty cache.
    caches: Vec<A::Cache>,
    plans: Vec<A::Plan>,
    tree: Tree<D>,
}

/// One node of one span, as it comes round the ring.
struct Visit<Plan> {
    node: Node,
    /// This rank's queries on its keys.
    plan: Plan,
    keys: usize,
}

/// Keys travel as they are cached, so that they give the same bits on every rank.
enum Wire<D: Device> {
    F32(Outbox<D, f32>),
    F16(Outbox<D, f16>),
    Bf16(Outbox<D, bf16>),
    Q8(Outbox<D, i8>),
}

struct Outbox<D: Device, T: Storage> {
    ring: Ring<D, T>,
    rows: D::Buffer<T>,
    scales: D::Buffer<f32>,
}

impl<D: Device, T: Storage> Outbox<D, T> {
    fn new(device: &D) -> Result<Self> {
        Ok(Self { ring: Ring::new(device)?, rows: device.zeros(0)?, scales: device.zeros(0)? })
    }
}

impl<D: Device, A: Attention<D>> Attender<D, A> {
    pub(super) fn new(
        mut kernel: A,
        shape: CacheShape,
        partition: &Partition,
        span: usize,
    ) -> Result<Self> {
        let device = &kernel.device().clone();
        let visit = |node| Visit { node, plan: A::Plan::default(), keys: 0 };
        let visits = (0..partition.shape().spans)
            .map(|span| partition.nodes(span).map(visit).collect())
            .collect();
        // Until a step is planned, the kernel refuses these empty plans.
        let plans: Vec<_> = partition.nodes(span).map(|_| A::Plan::default()).collect();
        let caches = (0..plans.len().max(1)).map(|_| kernel.cache(shape));
        let (caches, tree) = (caches.collect::<Result<_, _>>()?, Tree::new(shape.heads.value_dim));
        Ok(Self {
            keys: Keys { kernel, shape, span, visits, caches, plans, tree },
            deal: Deal::All,
            scratch: Problem::default(),
            new_keys: NewKeys::new(device)?,
            wire: match shape.dtype {
                DType::F16 => Wire::F16(Outbox::new(device)?),
                DType::Bf16 => Wire::Bf16(Outbox::new(device)?),
                DType::I8 => Wire::Q8(Outbox::new(device)?),
                _ => Wire::F32(Outbox::new(device)?),
            },
            partials: device.zeros(0)?,
            counts: Vec::new(),
        })
    }

    pub(super) const fn caches(&self) -> &[A::Cache] {
        self.keys.caches.as_slice()
    }

    /// Plans for this rank's queries in `own`. Returns the key of [`Attention::reserve`].
    pub(super) fn plan(&mut self, own: &Problem, deal: Deal) -> Result<u64> {
        let (Keys { kernel, span, visits, caches, plans, .. }, problem) =
            (&mut self.keys, &mut self.scratch);
        let take_keys = |problem: &mut Problem, node: Node| {
            for sequence in &mut problem.sequences {
                sequence.keys = node.positions(0..sequence.total_keys);
            }
        };
        self.deal = deal;
        problem.assign(own);
        if deal != Deal::All {
            for visit in visits.iter_mut().flatten() {
                take_keys(problem, visit.node);
                kernel.replan(problem, &mut visit.plan)?;
                visit.keys = problem.keys();
            }
        }
        if deal == Deal::Turns {
            // Every span is given all the new keys, and keeps those of its nodes.
            for sequence in &mut problem.sequences {
                sequence.queries = (0..sequence.total_queries).into();
            }
        }
        let mut key = 0;
        for ((visit, cache), plan) in visits[*span].iter().zip(caches).zip(plans) {
            take_keys(problem, visit.node);
            kernel.replan(problem, plan)?;
            key = kernel.reserve(cache, plan)?;
        }
        Ok(key)
    }

    /// Appends the keys and values in `qkv` to one layer, and attends to it with the queries.
    pub(super) fn attend(
        &mut self,
        grid: &Grid<impl Comm<D>>,
        own: &Problem,
        layer: usize,
        qkv: &D::Slice<f32>,
        out: &mut D::Slice<f32>,
    ) -> Result<()> {
        let (keys, spans, heads) = (&mut self.keys, &grid.spans, own.heads);
        let [q_width, k_width] = [heads.query, heads.kv].map(|count| count * heads.key_dim);
        let kv_width = k_width + heads.kv * heads.value_dim;
        let (new, start, width) = match self.deal {
            Deal::Turns => (self.new_keys.gather(grid, own, qkv)?, 0, kv_width),
            Deal::Tiles | Deal::All => (qkv, q_width, q_width + kv_width),
        };
        let k = columns::<D>(new, start, heads.key_dim, width);
        let v = columns::<D>(new, start + k_width, heads.value_dim, width);
        for (cache, plan) in keys.caches.iter_mut().zip(&keys.plans) {
            keys.kernel.append(cache, layer, plan, k, v)?;
        }

        let q = columns::<D>(qkv, 0, heads.key_dim, q_width + kv_width);
        if spans.size() == 1 {
            let (cache, plan) = (&keys.caches[0], &keys.plans[0]);
            return Ok(keys.kernel.attend_cached(cache, layer, plan, q, Output::new(out))?);
        }
        let len = keys.tree.start(own.rows());
        match (self.deal, &mut self.wire) {
            (Deal::All, _) => self.gather_partials(spans, layer, q, len),
            (_, Wire::F32(outbox)) => keys.pass_round(spans, layer, q, outbox),
            (_, Wire::F16(outbox)) => keys.pass_round(spans, layer, q, outbox),
            (_, Wire::Bf16(outbox)) => keys.pass_round(spans, layer, q, outbox),
            (_, Wire::Q8(outbox)) => keys.pass_round(spans, layer, q, outbox),
        }?;
        self.keys.tree.finish(&mut self.keys.kernel, out)
    }

    /// Every span has every query. It attends to its own nodes, and gathers the others' results,
    /// which have `len` elements each.
    fn gather_partials(
        &mut self,
        spans: &impl Comm<D>,
        layer: usize,
        q: Operand<D, f32>,
        len: usize,
    ) -> Result<()> {
        let Keys { kernel, shape, span, visits, caches, plans, tree } = &mut self.keys;
        let device = kernel.device().clone();
        self.counts.clear();
        self.counts.extend(visits.iter().map(|nodes| nodes.len() * len));
        let all = device.scratch::<f32>(&mut self.partials, self.counts.iter().sum())?;

        let mut start: usize = self.counts[..*span].iter().sum();
        for (cache, plan) in caches.iter().zip(plans) {
            let mut partial =
                PartialResult::within(&mut all[start..start + len], shape.heads.value_dim);
            kernel.attend_cached_partial(cache, layer, plan, q, &mut partial)?;
            start += len;
        }
        spans.all_gather::<f32>(None, all, Counts::PerRank(&self.counts))?;

        for (index, visit) in visits.iter().flatten().enumerate() {
            let partial = &all[index * len..(index + 1) * len];
            let copy =
                |_: &mut A, to: &mut _| Ok(device.copy::<f32>(partial, to, Block::run(len))?);
            tree.add(kernel, visit.node, copy)?;
        }
        Ok(())
    }

    /// Forgets all but the first `len` tokens of a sequence.
    pub(super) fn truncate(&mut self, id: usize, len: usize) {
        let Keys { kernel, span, visits, caches, .. } = &mut self.keys;
        for (visit, cache) in visits[*span].iter().zip(caches) {
            kernel.truncate(cache, id, visit.node.positions(0..len).len());
        }
    }

    /// Whether `to` now shares all that this rank holds of the first `len` tokens of `from`.
    pub(super) fn fork(&mut self, from: usize, to: usize, len: usize) -> bool {
        let Keys { kernel, span, visits, caches, .. } = &mut self.keys;
        visits[*span].iter().zip(caches).all(|(visit, cache)| {
            let held = visit.node.positions(0..len).len();
            kernel.fork(cache, from, to, held) == held
        })
    }
}

impl<D: Device, A: Attention<D>> Keys<D, A> {
    /// Every span has its own queries. All spans' first nodes go round the ring, then their second
    /// ones, and so on.
    fn pass_round<T: Storage<Accumulator = f32>>(
        &mut self,
        spans: &impl Comm<D>,
        layer: usize,
        q: Operand<D, f32>,
        Outbox { ring, rows, scales }: &mut Outbox<D, T>,
    ) -> Result<()> {
        let Self { kernel, shape, span, visits, caches, plans, tree } = self;
        let (device, heads) = (kernel.device().clone(), shape.heads);
        for index in 0..visits.iter().map(Vec::len).max().unwrap_or(0) {
            let keys_of = |span: usize| visits[span].get(index).map_or(0, |visit| visit.keys);
            let rows = device.scratch::<T>(rows, shape.exported_len(keys_of(*span)))?;
            let scales = device.scratch::<f32>(scales, shape.exported_scales(keys_of(*span)))?;
            if let Some((cache, plan)) = caches.get(index).zip(plans.get(index)) {
                let to = ExportedLayer::within(*shape, rows, scales)?;
                kernel.export_stored::<T>(cache, layer, plan, to)?;
            }
            let shapes_of = |span| {
                [heads.key_dim, heads.value_dim]
                    .map(|dim| Shape::packed(heads.kv, keys_of(span), dim))
            };
            ring.pass(spans, shape.exported::<D, T>(rows, scales)?, shapes_of, |span, [k, v]| {
                let Some(Visit { node, plan, .. }) = visits[span].get(index) else { return Ok(()) };
                tree.add(kernel, *node, |kernel, buffer| {
                    let mut partial = PartialResult::within(buffer, heads.value_dim);
                    Ok(kernel.attend_partial::<f32, T>(plan, q, k, v, &mut partial)?)
                })
            })?;
        }
        Ok(())
    }
}

/// The heads of width `dim` from column `start` on, in rows of `width`.
fn columns<D: Device>(
    rows: &D::Slice<f32>,
    start: usize,
    dim: usize,
    width: usize,
) -> Operand<'_, D, f32> {
    let layout = Layout { sequence: None, head: dim, token: width };
    Operand::new(&rows[start.min(rows.len())..rows.len()], layout)
}
