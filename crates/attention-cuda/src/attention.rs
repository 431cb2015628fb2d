use std::hash::{DefaultHasher, Hash, Hasher};

use headspan_attention::{
    Accumulator, Attention, CacheShape, Error, Extension, Heads, Operand, Output, Problem, Result,
    Storage,
};
use headspan_cuda::{Cuda, CudaSlice};
use headspan_tensor::{DType, Error as DeviceError, Slice};

use crate::arguments::{self, Source};
use crate::kernels::Variant;
use crate::ladder::{self, Ladder};
use crate::launch::{COPY_THREADS, Call, Launcher};
use crate::{CudaCache, CudaPlan, Rung};

/// Blocks that share the export of one sequence: enough to fill a card.
const EXPORT_BLOCKS: usize = 1024;

/// Attention on a GPU. Each sequence goes to the fastest [`Rung`] that can take it.
#[derive(Debug)]
pub struct CudaAttention {
    launcher: Launcher,
    ladder: Ladder,
    last_rungs: Vec<Rung>,
}

impl CudaAttention {
    /// Kernels on the stream of `device`. Each is compiled when it is first needed.
    pub fn new(device: Cuda) -> Result<Self> {
        headspan_cuda::nvrtc_version()?;
        let (capability, multiprocessors) =
            (device.card().capability, device.card().multiprocessors);
        let ladder = Ladder { capability, multiprocessors, forced: None };
        Ok(Self { launcher: Launcher::new(device)?, ladder, last_rungs: Vec::new() })
    }

    /// Uses only this rung. Fails if the card lacks it, and so does a call that it cannot take.
    ///
    /// A sequence that sees no key may still get its zeros from the plain kernel.
    pub fn with_rung(mut self, rung: Rung) -> Result<Self> {
        let capability = self.ladder.capability;
        if !rung.runs_on(capability) {
            let reason = format!("the {rung} kernel cannot run at compute capability {capability}");
            return Err(DeviceError::Unsupported { reason }.into());
        }
        self.ladder.forced = Some(rung);
        Ok(self)
    }

    /// The rungs that the last call of `attend` or `attend_cached` used, each named once.
    pub fn last_rungs(&self) -> &[Rung] {
        &self.last_rungs
    }

    /// `source` must cover the plan's keys.
    fn attend_source<Q: Storage>(
        &mut self,
        plan: &CudaPlan,
        q: Operand<Cuda, Q>,
        (source, key_type): (Source, DType),
        out: Output<Cuda, Q::Accumulator>,
    ) -> Result<()> {
        plan.problem.check_queries(&q, &out)?;
        let call = Call {
            plan,
            q: arguments::Operand::of(&q),
            query_type: Q::DTYPE,
            source,
            key_type,
            values: out.values.address(),
            log_sum_exp: out.log_sum_exp.map_or(0, |slice| slice.address()),
            order: out.order,
        };
        self.last_rungs.clear();
        if plan.problem.rows() == 0 {
            return Ok(());
        }
        let unmet_need = call.unmet_need();
        if let Some(reason) = self.ladder.refusal(&plan.shapes, unmet_need) {
            return Err(DeviceError::Unsupported { reason }.into());
        }
        for run in self.ladder.runs(plan.problem.heads, &plan.shapes, unmet_need.is_none()) {
            self.launcher.attend(&call, &run)?;
            if !self.last_rungs.contains(&run.rung) {
                self.last_rungs.push(run.rung);
            }
        }
        Ok(())
    }
}

fn check_float(role: &'static str, dtype: DType) -> Result<()> {
    if dtype.is_float() { Ok(()) } else { Err(Error::Type { role, dtype }) }
}

impl Attention<Cuda> for CudaAttention {
    type Plan = CudaPlan;
    type Cache = CudaCache;

    fn device(&self) -> &Cuda {
        &self.launcher.device
    }

    fn extensions(&self) -> &[Extension] {
        Extension::ALL
    }

    fn replan(&mut self, problem: &Problem, plan: &mut CudaPlan) -> Result<()> {
        plan.assign(self.device(), problem)
    }

    fn attend<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        plan: &CudaPlan,
        q: Operand<Cuda, Q>,
        k: Operand<Cuda, K>,
        v: Operand<Cuda, K>,
        out: Output<Cuda, Q::Accumulator>,
    ) -> Result<()> {
        check_float("keys and values on CUDA", K::DTYPE)?;
        plan.problem.check_keys(&k, &v)?;
        let [k, v] = [&k, &v].map(arguments::Operand::of);
        self.attend_source(plan, q, (Source { k, v, ..Source::default() }, K::DTYPE), out)
    }

    fn merge<A: Accumulator>(
        &mut self,
        values: &mut CudaSlice<A>,
        log_sum_exp: &mut CudaSlice<A>,
        other_values: &CudaSlice<A>,
        other_log_sum_exp: &CudaSlice<A>,
    ) -> Result<()> {
        let rows = log_sum_exp.len();
        let width = values.len().checked_div(rows).unwrap_or(1).max(1);
        DeviceError::check_len("a partial result", values.len(), width * rows)?;
        DeviceError::check_len("the other partial result", other_values.len(), values.len())?;
        DeviceError::check_len("the other log-sum-exp", other_log_sum_exp.len(), rows)?;
        let [a, b, c, d] =
            [values, log_sum_exp, other_values, other_log_sum_exp].map(CudaSlice::address);
        let (variant, threads) =
            (Variant::Merge(A::DTYPE), width.next_multiple_of(32).min(COPY_THREADS));
        // SAFETY: these are the parameters of `merge`, and the lengths agree.
        unsafe {
            self.launcher.launch(variant, [rows, 1, 1], threads, &[&a, &b, &c, &d, &(width as u64)])
        }
    }

    fn cache(&mut self, shape: CacheShape) -> Result<CudaCache> {
        CudaCache::new(self.device().clone(), shape)
    }

    fn reserve(&mut self, cache: &mut CudaCache, plan: &CudaPlan) -> Result<u64> {
        let (problem, dtype) = (&plan.problem, cache.shape().dtype);
        cache.reserve(problem)?;
        let (source, mut key) = (cache.bind(plan)?, DefaultHasher::new());
        (plan.argument(), plan.refinements, source, dtype).hash(&mut key);
        (problem.scale.to_bits(), problem.sequences.len()).hash(&mut key);
        let fast = ladder::unmet_need(problem, DType::F32, dtype).is_none();
        for run in self.ladder.runs(problem.heads, &plan.shapes, fast) {
            // Only a prefill has its slab among its arguments.
            let slab = run.sight.map(|_| plan.slabs.borrow().entries[run.sequences.start]);
            (run, slab).hash(&mut key);
        }
        let key = key.finish();
        cache.vouch(plan, key);
        Ok(key)
    }

    fn append(
        &mut self,
        cache: &mut CudaCache,
        layer: usize,
        plan: &CudaPlan,
        k: Operand<Cuda, f32>,
        v: Operand<Cuda, f32>,
    ) -> Result<()> {
        let to = cache.layer(self.device(), layer, plan)?;
        plan.problem.check_appended(&k, &v)?;
        let [k, v] = [&k, &v].map(arguments::Operand::of);
        let (variant, grid) =
            (Variant::Append { to: cache.shape().dtype }, [plan.problem.queries(), 2, 1]);
        // SAFETY: these are the parameters of `append`, and both sides have been checked.
        unsafe {
            self.launcher.launch(variant, grid, COPY_THREADS, &[&plan.argument(), &k, &v, &to])
        }
    }

    fn attend_cached(
        &mut self,
        cache: &CudaCache,
        layer: usize,
        plan: &CudaPlan,
        q: Operand<Cuda, f32>,
        out: Output<Cuda, f32>,
    ) -> Result<()> {
        let source = cache.layer(self.device(), layer, plan)?;
        self.attend_source(plan, q, (source, cache.shape().dtype), out)
    }

    fn export<T: Storage<Accumulator = f32>>(
        &mut self,
        cache: &CudaCache,
        layer: usize,
        plan: &CudaPlan,
        k: &mut CudaSlice<T>,
        v: &mut CudaSlice<T>,
    ) -> Result<()> {
        let from = cache.layer(self.device(), layer, plan)?;
        check_float("exported keys and values", T::DTYPE)?;
        let (Heads { kv, key_dim, value_dim, .. }, keys) =
            (plan.problem.heads, plan.problem.keys());
        DeviceError::check_len("the exported keys", k.len(), keys * kv * key_dim)?;
        DeviceError::check_len("the exported values", v.len(), keys * kv * value_dim)?;
        let variant = Variant::Export { from: cache.shape().dtype, to: T::DTYPE };
        let (grid, k, v) =
            ([plan.problem.sequences.len(), EXPORT_BLOCKS, 1], k.address(), v.address());
        // SAFETY: these are the parameters of `export_keys`, and both sides have been checked.
        unsafe {
            self.launcher.launch(variant, grid, COPY_THREADS, &[&plan.argument(), &from, &k, &v])
        }
    }

    fn truncate(&mut self, cache: &mut CudaCache, id: usize, keys: usize) {
        cache.truncate(id, keys);
    }
}
