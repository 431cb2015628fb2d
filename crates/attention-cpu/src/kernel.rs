use std::fmt;

use bytemuck::cast_slice_mut;
use headspan_attention::{
    Accumulator, Algorithm, Attention, CacheShape, Error, ExportedLayer, Extension, HostCache,
    Operand, Order, Output, PartialResult, Problem, Result, Serial, Storage,
};
use headspan_simd::{Isa, IsaError, Target};
use headspan_tensor::{Cpu, DType, SharedSlice, bf16, f16};

use crate::call::{Call, KeyValues, Masses, Queries};
use crate::decode::{self, Decode};
use crate::flash::Flash;
use crate::partial;
use crate::sight::{self, Dense};
use crate::source::{Any, Cached, Erase, Number, Source, Stored, Strided};
use crate::standard::Standard;

/// The CPU's attention kernels, with their scratch memory.
///
/// [`compute`](Self::compute) takes arrays. The [`Attention`] trait takes slices with strides, and
/// adds the KV cache.
pub struct CpuAttention {
    pub(crate) cpu: Cpu,
    pub(crate) algorithm: Algorithm,
    target: Target,
    bf16_products: bool,
    single: Scratch<f32>,
    double: Scratch<f64>,
}

#[derive(Default)]
struct Scratch<R: Number> {
    flash: Flash<R>,
    decode: Decode<R>,
    standard: Standard<R>,
}

/// An [`Output`] or a [`PartialResult`] whose type is known at run time.
pub(crate) struct AnyOutput<'a> {
    values: &'a mut [u8],
    masses: Masses<&'a mut [u8]>,
    order: Order,
}

impl<'a, A: Accumulator> From<Output<'a, Cpu, A>> for AnyOutput<'a> {
    fn from(out: Output<'a, Cpu, A>) -> Self {
        let Output { values, log_sum_exp, order } = out;
        let masses = log_sum_exp.map_or(Masses::None, Masses::LogSumExp).map(cast_slice_mut);
        Self { values: cast_slice_mut(values), masses, order }
    }
}

impl<'a, A: Accumulator> From<&'a mut PartialResult<'_, Cpu, A>> for AnyOutput<'a> {
    fn from(out: &'a mut PartialResult<Cpu, A>) -> Self {
        let masses = Masses::Partial { max: &mut *out.max, sum: out.sum }.map(cast_slice_mut);
        Self { values: cast_slice_mut(out.values), masses, order: out.order }
    }
}

impl Default for CpuAttention {
    /// The flash kernel, on the best instruction set and the caller's `rayon` pool.
    fn default() -> Self {
        Self::new(Cpu::current_pool())
    }
}

impl fmt::Debug for CpuAttention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "CpuAttention({} on {}, {} threads)",
            self.algorithm,
            self.target.isa(),
            self.cpu.threads()
        )
    }
}

impl CpuAttention {
    /// The flash kernel, on the best instruction set and the threads of `cpu`.
    pub fn new(cpu: Cpu) -> Self {
        let (single, double) = Default::default();
        let (algorithm, target) = (Algorithm::default(), Target::best());
        Self { cpu, algorithm, target, bf16_products: false, single, double }
    }

    /// Replaces the algorithm.
    pub fn with_algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Replaces the instruction set. Fails if this CPU lacks it.
    pub fn with_isa(self, isa: Isa) -> Result<Self, IsaError> {
        Ok(Self { target: Target::new(isa)?, ..self })
    }

    /// Lets the SIMD kernels round queries, keys, weights and values to bf16 before they multiply
    /// them, as GPU kernels do. Sums and the softmax stay f32. That is faster on AMD's CPUs with
    /// AVX-512 BF16, and slower elsewhere. f64 is never rounded. Keys and values that
    /// are not bf16 already must be under 2¹¹¹ in magnitude.
    pub fn with_bf16_products(self, bf16_products: bool) -> Self {
        Self { bf16_products, ..self }
    }

    /// The most scratch memory that the flash kernel has needed on any one thread, in bytes.
    pub fn flash_scratch_bytes(&mut self) -> usize {
        self.single.flash.scratch_bytes()
            + self.single.decode.scratch_bytes()
            + self.double.flash.scratch_bytes()
            + self.double.decode.scratch_bytes()
    }

    pub(crate) fn serial(&self) -> Serial {
        Serial::new(self.cpu.clone())
    }

    /// Runs a SIMD kernel on a problem that has been checked against its sources and its output.
    pub(crate) fn run(
        &mut self,
        problem: &Problem,
        q: Any<1>,
        data: Any<2>,
        out: AnyOutput,
    ) -> Result<()> {
        self.run_masked(problem, Dense::of(problem), q, data, out)
    }

    /// Like [`run`](Self::run), with this dense mask.
    pub(crate) fn run_masked(
        &mut self,
        problem: &Problem,
        dense: Option<Dense>,
        q: Any<1>,
        data: Any<2>,
        out: AnyOutput,
    ) -> Result<()> {
        let Self { ref cpu, algorithm, target, bf16_products, ref mut single, ref mut double } =
            *self;
        let job = Job { cpu, algorithm, target, bf16_products, problem, dense, out };
        if let (Any::F64([q]), Any::F64(data)) = (q, data) {
            job.run(double, &q, data);
            return Ok(());
        }
        let refused = |role, dtype| Err(Error::Type { role, dtype });
        let q: &dyn Queries<f32> = match &q {
            Any::F32([q]) => q,
            Any::F16([q]) => q,
            Any::Bf16([q]) => q,
            Any::F64(_) => return refused("queries", DType::F64),
            Any::I8(_) => return refused("queries", DType::I8),
        };
        match data {
            Any::F32(data) => job.run(single, q, data),
            Any::F16(data) => job.run(single, q, data),
            Any::Bf16(data) => job.run(single, q, data),
            Any::I8(data) => job.run(single, q, data),
            Any::F64(_) => return refused("keys", DType::F64),
        }
        Ok(())
    }
}

struct Job<'a> {
    cpu: &'a Cpu,
    algorithm: Algorithm,
    target: Target,
    bf16_products: bool,
    problem: &'a Problem,
    dense: Option<Dense<'a>>,
    out: AnyOutput<'a>,
}

impl Job<'_> {
    fn run<E: Stored>(
        self,
        scratch: &mut Scratch<E::Real>,
        queries: &dyn Queries<E::Real>,
        [keys, values]: [&dyn Source<E>; 2],
    ) {
        let Self { cpu, algorithm, target, bf16_products, problem, dense, out } = self;
        let data = KeyValues { keys, values };
        let mut call = Call {
            cpu,
            target,
            lanes: target.lanes::<E::Real>(),
            paired: bf16_products && E::DTYPE != DType::F64,
            problem,
            dense,
            queries,
            order: out.order,
            values: SharedSlice::new(cast_slice_mut(out.values)),
            masses: out.masses.map(cast_slice_mut).map(SharedSlice::new),
        };
        sight::find_floor(&mut call, &data);
        if algorithm == Algorithm::Standard {
            return cpu.with_team(|| scratch.standard.run(&call, &data));
        }
        scratch.flash.run(&call, &data, |sequence| !decode::suits(problem, sequence));
        // SAFETY: nothing else is running on this call.
        unsafe { scratch.decode.run(&call, &data) };
    }
}

/// Evaluates an expression with a name for the [`Stored`] type of a `DType`.
macro_rules! with_type {
    ($dtype:expr, |$name:ident| $body:expr) => {
        with_type!($dtype, $name, $body, F64: f64, F32: f32, F16: f16, Bf16: bf16, I8: i8)
    };
    ($dtype:expr, $name:ident, $body:expr, $($variant:ident: $type:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $name = $type;
                $body
            })*
            dtype => Err(Error::Type { role: "an operand", dtype }),
        }
    };
}

/// The problem, its queries and its output have been checked.
impl CpuAttention {
    fn run_on_operands<Q: Storage, K: Storage>(
        &mut self,
        plan: &Problem,
        q: Operand<Cpu, Q>,
        k: Operand<Cpu, K>,
        v: Operand<Cpu, K>,
        out: AnyOutput,
    ) -> Result<()> {
        plan.check_keys(&k, &v)?;
        let (key_dim, value_dim) = (plan.heads.key_dim, plan.heads.value_dim);
        let run = |q: Any<1>| {
            with_type!(K::DTYPE, |T| {
                let (k, v) = (Strided::<T>::new(k, key_dim), Strided::<T>::new(v, value_dim));
                self.run(plan, q, T::erase([&k, &v]), out)
            })
        };
        with_type!(Q::DTYPE, |T| run(T::erase([&Strided::<T>::new(q, key_dim)])))
    }

    fn run_on_cache(
        &mut self,
        cache: &HostCache,
        layer: usize,
        plan: &Problem,
        q: Operand<Cpu, f32>,
        out: AnyOutput,
    ) -> Result<()> {
        cache.check_stored(layer, plan)?;
        let q = Strided::<f32>::new(q, plan.heads.key_dim);
        let [k, v] = [false, true].map(|values| Cached { cache, problem: plan, layer, values });
        with_type!(cache.shape().dtype, |T| self.run(
            plan,
            f32::erase([&q]),
            T::erase([&k, &v]),
            out
        ))
    }
}

impl Attention for CpuAttention {
    type Plan = Problem;
    type Cache = HostCache;

    fn device(&self) -> &Cpu {
        &self.cpu
    }

    fn extensions(&self) -> &[Extension] {
        Extension::ALL
    }

    fn replan(&mut self, problem: &Problem, plan: &mut Problem) -> Result<()> {
        self.serial().replan(problem, plan)
    }

    fn attend<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        plan: &Problem,
        q: Operand<Cpu, Q>,
        k: Operand<Cpu, K>,
        v: Operand<Cpu, K>,
        out: Output<Cpu, Q::Accumulator>,
    ) -> Result<()> {
        if self.algorithm == Algorithm::Serial {
            return self.serial().attend(plan, q, k, v, out);
        }
        plan.validate_with(Extension::ALL)?;
        plan.check_queries(&q, &out)?;
        self.run_on_operands(plan, q, k, v, out.into())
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

    fn cache(&mut self, shape: CacheShape) -> Result<HostCache> {
        self.serial().cache(shape)
    }

    fn reserve(&mut self, cache: &mut HostCache, plan: &Problem) -> Result<u64> {
        self.serial().reserve(cache, plan)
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
        if self.algorithm == Algorithm::Serial {
            return self.serial().attend_cached(cache, layer, plan, q, out);
        }
        plan.validate_with(Extension::ALL)?;
        plan.check_queries(&q, &out)?;
        self.run_on_cache(cache, layer, plan, q, out.into())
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
        plan: &Problem,
        q: Operand<Cpu, Q>,
        k: Operand<Cpu, K>,
        v: Operand<Cpu, K>,
        out: &mut PartialResult<Cpu, Q::Accumulator>,
    ) -> Result<()> {
        if self.algorithm == Algorithm::Serial {
            return self.serial().attend_partial(plan, q, k, v, out);
        }
        plan.validate_with(Extension::ALL)?;
        plan.check_queries(&q, &out.as_output()?)?;
        self.run_on_operands(plan, q, k, v, out.into())
    }

    fn attend_cached_partial(
        &mut self,
        cache: &HostCache,
        layer: usize,
        plan: &Problem,
        q: Operand<Cpu, f32>,
        out: &mut PartialResult<Cpu, f32>,
    ) -> Result<()> {
        if self.algorithm == Algorithm::Serial {
            return self.serial().attend_cached_partial(cache, layer, plan, q, out);
        }
        plan.validate_with(Extension::ALL)?;
        plan.check_queries(&q, &out.as_output()?)?;
        self.run_on_cache(cache, layer, plan, q, out.into())
    }

    fn join_partials<A: Accumulator>(
        &mut self,
        partial: &mut PartialResult<Cpu, A>,
        other: &PartialResult<Cpu, A>,
    ) -> Result<()> {
        partial::join(&self.cpu, self.target, partial, other)
    }

    fn finish_partial<A: Accumulator>(
        &mut self,
        partial: &PartialResult<Cpu, A>,
        out: Output<Cpu, A>,
    ) -> Result<()> {
        partial::finish(&self.cpu, partial, out)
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
