//! The launches of the ladder's rungs.

use std::f64::consts::LOG2_E;

use headspan_attention::{Layout, Order, Result};
use headspan_cuda::{Argument, Cuda, CudaBuffer, Launch, TensorMap};
use headspan_tensor::{DType, Device};

use crate::CudaPlan;
use crate::arguments::{Address, Operand, Results, Rows, Sight, Source};
use crate::kernels::{Kernels, Tile, Variant};
use crate::ladder::{self, QUERY_TILE, Run, Rung};

/// The threads of a block that only copies.
pub(crate) const COPY_THREADS: usize = 256;

/// One call of `attend`, whose operands have been checked against its plan.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) plan: &'a CudaPlan,
    pub(crate) q: Operand,
    pub(crate) query_type: DType,
    pub(crate) source: Source,
    pub(crate) key_type: DType,
    pub(crate) values: Address,
    pub(crate) log_sum_exp: Address,
    pub(crate) order: Order,
}

impl Call<'_> {
    /// What the fast kernels need and this call lacks.
    pub(crate) fn unmet_need(&self) -> Option<&'static str> {
        let Source { k, v, .. } = self.source;
        let is_aligned = (self.query_type == DType::F32 || self.q.is_aligned())
            && (k.is_aligned() && v.is_aligned() && (k.head, k.token) == (v.head, v.token));
        ladder::unmet_need(&self.plan.problem, self.query_type, self.key_type).or((!is_aligned)
            .then_some("rows aligned to 16 bytes, with the same strides in keys and values"))
    }

    fn tile(&self) -> Tile {
        Tile { element: self.key_type, width: self.plan.problem.heads.key_dim }
    }

    /// The f32 rows of a run's queries.
    fn results(&self, run: &Run) -> Results {
        let heads = self.plan.problem.heads;
        let skipped = (run.queries.start * heads.query * size_of::<f32>()) as u64;
        // With one query a sequence, the two orders are the same.
        let by_head = self.order == Order::HeadMajor && run.rung != Rung::Decode;
        let (token, head) = if by_head { (1, run.queries.len()) } else { (heads.query, 1) };
        Results {
            values: self.values + skipped * heads.value_dim as u64,
            log_sum_exp: if self.log_sum_exp == 0 { 0 } else { self.log_sum_exp + skipped },
            token: token as u64,
            head: head as u64,
            split: 0,
        }
    }

    /// The 16-bit keys and values of one sequence that some query sees.
    fn seen_rows(&self, sequence: usize, sight: Sight) -> [Rows; 2] {
        let Source { k, v, slabs, layer } = self.source;
        let starts = if slabs == 0 {
            [k, v].map(|operand| operand.start(sequence, self.plan.first_key(sequence)))
        } else {
            let slab = self.plan.slabs.borrow().entries[sequence];
            [slab.keys, slab.values].map(|start| start + 2 * layer * slab.capacity * k.token)
        };
        starts.map(|start| Rows {
            start: start + 2 * sight.origin as u64 * k.token,
            head: k.head,
            token: k.token as i32,
            tokens: sight.keys,
        })
    }
}

#[derive(Debug)]
pub(crate) struct Launcher {
    pub(crate) device: Cuda,
    kernels: Kernels,
    /// The results of each split, then their log-sum-exps.
    partials: CudaBuffer<f32>,
    rounded_queries: CudaBuffer<u16>,
}

impl Launcher {
    pub(crate) fn new(device: Cuda) -> Result<Self> {
        let (partials, rounded_queries) = (device.zeros(0)?, device.zeros(0)?);
        Ok(Self { device, kernels: Kernels::default(), partials, rounded_queries })
    }

    /// # Safety
    /// As for [`headspan_cuda::Kernel::launch`].
    pub(crate) unsafe fn launch(
        &mut self,
        variant: Variant,
        grid: [usize; 3],
        threads: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        let kernel = self.kernels.get(&self.device, variant)?;
        // SAFETY: passed on to the caller.
        Ok(unsafe { kernel.launch(Launch::new(grid, threads), arguments) }?)
    }

    /// `run` must be one that the ladder gave for `call`.
    pub(crate) fn attend(&mut self, call: &Call, run: &Run) -> Result<()> {
        if run.rung == Rung::Plain {
            return self.plain(call, run);
        }
        let out = call.results(run);
        // The prefill kernels store pairs of floats.
        if run.splits == 1 && out.values.is_multiple_of(8) {
            return self.fast(call, run, out);
        }
        let (heads, width) = (call.plan.problem.heads.query, call.tile().width);
        let rows = run.queries.len() * heads * run.splits;
        let values = self.device.scratch::<f32>(&mut self.partials, rows * (width + 1))?.address();
        let parts = Results {
            values,
            log_sum_exp: values + (rows * width * size_of::<f32>()) as u64,
            token: (heads * run.splits) as u64,
            head: run.splits as u64,
            split: 1,
        };
        self.fast(call, run, parts)?;
        let (grid, splits) = ([run.queries.len(), heads, 1], run.splits as i32);
        // SAFETY: `parts` has been sized for this grid, and `out` checked against the plan.
        unsafe {
            self.launch(Variant::MergeSplits { width }, grid, width, &[&parts, &out, &splits])
        }
    }

    fn plain(&mut self, call: &Call, run: &Run) -> Result<()> {
        let Call { plan, q, source, values, log_sum_exp, .. } = call;
        let (heads, first, count) = (plan.problem.heads, run.queries.start, run.queries.len());
        let grid = [(count * heads.query).div_ceil(4), heads.value_dim.div_ceil(128), 1];
        let arguments: &[&dyn Argument] = &[
            &plan.argument(),
            &(first as i32),
            &(count as i32),
            q,
            source,
            &plan.refinements,
            values,
            log_sum_exp,
            &i32::from(call.order == Order::HeadMajor),
            &plan.problem.scale,
        ];
        let variant = Variant::Plain { query: call.query_type, key: call.key_type };
        // SAFETY: these are the parameters of `plain`, and the call has been checked.
        unsafe { self.launch(variant, grid, 128, arguments) }
    }

    fn fast(&mut self, call: &Call, run: &Run, out: Results) -> Result<()> {
        match run.sight {
            Some(sight) => self.prefill(call, run, sight, out),
            None => self.decode(call, run, out),
        }
    }

    fn decode(&mut self, call: &Call, run: &Run, out: Results) -> Result<()> {
        let Call { plan, q, source, .. } = call;
        let grid = [ladder::decode_passes(plan.problem.heads), run.splits, run.sequences.len()];
        let (sequence, query) = (run.sequences.start as i32, run.queries.start as i32);
        let (plan, scale) = (plan.argument(), plan.problem.scale as f32);
        let variant = Variant::Decode { tile: call.tile(), query: call.query_type };
        // SAFETY: these are the parameters of `decode`, and the call suits the fast kernels.
        unsafe {
            self.launch(variant, grid, 256, &[&plan, &sequence, &query, q, source, &out, &scale])
        }
    }

    fn prefill(&mut self, call: &Call, run: &Run, sight: Sight, out: Results) -> Result<()> {
        let (q, [k, v]) = (self.query_rows(call, run)?, call.seen_rows(run.sequences.start, sight));
        let (tile, heads) = (call.tile(), call.plan.argument().heads);
        let (splits, scale) = (run.splits as i32, (call.plan.problem.scale * LOG2_E) as f32);
        let grid = [heads.query as usize, run.queries.len().div_ceil(QUERY_TILE), run.splits];
        if run.rung == Rung::Flash {
            let arguments: &[&dyn Argument] = &[&q, &k, &v.start, &out, &sight, &heads, &scale];
            // SAFETY: these are the parameters of `prefill_sm80`, and the call suits it.
            return unsafe { self.launch(Variant::Flash(tile), grid, 128, arguments) };
        }
        let map = |rows, heads| tensor_map(&self.device, rows, heads, tile.width);
        let (q, k, v) = (map(q, heads.query)?, map(k, heads.kv)?, map(v, heads.kv)?);
        let blocks = self.device.card().multiprocessors.min(grid.iter().product());
        let arguments: &[&dyn Argument] = &[&q, &k, &v, &out, &sight, &heads, &splits, &scale];
        // SAFETY: these are the parameters of `prefill_sm90`, and the call suits it.
        unsafe { self.launch(Variant::Hopper(tile), [blocks, 1, 1], 384, arguments) }
    }

    /// One sequence's queries in the type of the keys.
    fn query_rows(&mut self, call: &Call, run: &Run) -> Result<Rows> {
        let (heads, first, tokens) =
            (call.plan.problem.heads, run.queries.start, run.queries.len());
        let (q, start) = if call.query_type == call.key_type {
            (call.q, call.q.start(run.sequences.start, first))
        } else {
            let packed = Layout::packed(heads.query, heads.key_dim);
            let to =
                self.device.scratch::<u16>(&mut self.rounded_queries, tokens * packed.token)?;
            let (to, variant) = (to.address(), Variant::PackQueries { to: call.key_type });
            let arguments: &[&dyn Argument] =
                &[&call.plan.argument(), &(first as i32), &call.q, &to];
            // SAFETY: these are the parameters of `pack_queries`, and `to` has room for the run.
            unsafe { self.launch(variant, [tokens, 1, 1], COPY_THREADS, arguments) }?;
            (Operand::new(to, packed), to)
        };
        Ok(Rows { start, head: q.head, token: q.token as i32, tokens: tokens as i32 })
    }
}

/// The extent is the number of rows in use, never a cache's capacity: only TMA's zero fill past
/// the extent keeps a stale NaN out of P V.
fn tensor_map(device: &Cuda, rows: Rows, heads: i32, width: usize) -> Result<TensorMap> {
    let extents = [width as u64, heads as u64, rows.tokens as u64];
    let byte_strides = [2 * rows.head, 2 * rows.token as u64];
    Ok(device.tensor_map(rows.start, extents, byte_strides, [64, 1, 128])?)
}
