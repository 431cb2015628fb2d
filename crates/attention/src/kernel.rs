use headspan_tensor::{Block, Cpu, DType, Device, Slice};

use crate::{
    Accumulator, ExportedLayer, Extension, Heads, Operand, Output, PartialResult, Problem, Result,
    Storage,
};

/// What a KV cache holds for each token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheShape {
    /// The number of layers.
    pub layers: usize,
    /// The heads of each layer.
    pub heads: Heads,
    /// f32, f16, bf16, or i8 with scales.
    pub dtype: DType,
}

impl CacheShape {
    /// The values that share a scale in an i8 cache, where a row divides into such blocks.
    const BLOCK: usize = 32;

    /// The scales on a row of `dim`: none unless the cache is i8.
    pub fn scales_per_row(self, dim: usize) -> usize {
        match self.dtype {
            DType::I8 if dim.is_multiple_of(Self::BLOCK) => dim / Self::BLOCK,
            DType::I8 => 1,
            _ => 0,
        }
    }

    /// The bytes that one token takes, over all layers.
    pub fn bytes_per_token(self) -> usize {
        let row = |dim| dim * self.dtype.size() + self.scales_per_row(dim) * size_of::<f32>();
        self.layers * self.heads.kv * (row(self.heads.key_dim) + row(self.heads.value_dim))
    }
}

/// An attention kernel on a device. The crate's front page states what it must compute.
///
/// A step is planned once and run once per layer. With a cache, the order of calls is
/// [`replan`](Self::replan) and [`reserve`](Self::reserve), then for each layer
/// [`append`](Self::append) and [`attend_cached`](Self::attend_cached). The calls for a layer only
/// queue work, so that a GPU can record them.
///
/// Keys can be shared out: each holder computes a [`PartialResult`], and those are joined and
/// finished. Where the parts are nodes of the tree in [`streams`](crate::streams) and are joined as
/// it says, the CPU's flash kernel gives bit for bit its result on all the keys. The provided
/// methods go through the log-sum-exp, and agree to rounding.
pub trait Attention<D: Device = Cpu> {
    /// A checked [`Problem`], in whatever form the kernel wants it.
    type Plan: Default;

    /// The keys and values of earlier tokens, for each layer and each [sequence id](crate::Sequence::id).
    type Cache;

    /// The device that it runs on.
    fn device(&self) -> &D;

    /// Checks `problem` and turns `plan` into its plan, reusing that plan's memory.
    fn replan(&mut self, problem: &Problem, plan: &mut Self::Plan) -> Result<()>;

    /// Computes attention.
    fn attend<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        plan: &Self::Plan,
        q: Operand<D, Q>,
        k: Operand<D, K>,
        v: Operand<D, K>,
        out: Output<D, Q::Accumulator>,
    ) -> Result<()>;

    /// Does what [`merge`](crate::merge()) does, on the device.
    fn merge<A: Accumulator>(
        &mut self,
        values: &mut D::Slice<A>,
        log_sum_exp: &mut D::Slice<A>,
        other_values: &D::Slice<A>,
        other_log_sum_exp: &D::Slice<A>,
    ) -> Result<()>;

    /// Makes an empty cache, which takes memory only as it fills.
    fn cache(&mut self, shape: CacheShape) -> Result<Self::Cache>;

    /// Makes room for the plan's keys. Each sequence must already hold those from before its
    /// [past](crate::Sequence::past) ends, and forgets any later ones.
    ///
    /// Returns a key for [`Device::step`]: while it stays the same, so do the launches and
    /// addresses of this plan's calls on this cache.
    fn reserve(&mut self, cache: &mut Self::Cache, plan: &Self::Plan) -> Result<u64>;

    /// Stores one layer's new keys and values. They have a row for each of the plan's *queries*,
    /// and a row is kept if its position is among the plan's keys.
    fn append(
        &mut self,
        cache: &mut Self::Cache,
        layer: usize,
        plan: &Self::Plan,
        k: Operand<D, f32>,
        v: Operand<D, f32>,
    ) -> Result<()>;

    /// Computes attention on one layer of the cache, to which the plan's keys have been appended.
    fn attend_cached(
        &mut self,
        cache: &Self::Cache,
        layer: usize,
        plan: &Self::Plan,
        q: Operand<D, f32>,
        out: Output<D, f32>,
    ) -> Result<()>;

    /// Copies the plan's keys and values out of one layer, [packed](crate::Layout::packed) and
    /// rounded to the floating-point type `T`, to be sent to another rank.
    fn export<T: Storage<Accumulator = f32>>(
        &mut self,
        cache: &Self::Cache,
        layer: usize,
        plan: &Self::Plan,
        k: &mut D::Slice<T>,
        v: &mut D::Slice<T>,
    ) -> Result<()>;

    /// Keeps at most the first `keys` that a sequence holds here, and frees what it can.
    fn truncate(&mut self, cache: &mut Self::Cache, id: usize, keys: usize);

    /// The extensions that it computes itself.
    fn extensions(&self) -> &[Extension] {
        &[]
    }

    /// Checks `problem` and plans it, [lowered](Problem::lowered) to the kernel's extensions.
    fn plan(&mut self, problem: &Problem) -> Result<Self::Plan> {
        let mut plan = Self::Plan::default();
        self.replan(&*problem.lowered(self.extensions())?, &mut plan)?;
        Ok(plan)
    }

    /// Like [`attend`](Self::attend), but stops before the softmax's division.
    fn attend_partial<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        plan: &Self::Plan,
        q: Operand<D, Q>,
        k: Operand<D, K>,
        v: Operand<D, K>,
        out: &mut PartialResult<D, Q::Accumulator>,
    ) -> Result<()> {
        self.attend(plan, q, k, v, out.as_output()?)
    }

    /// Like [`attend_cached`](Self::attend_cached), but stops before the softmax's division.
    fn attend_cached_partial(
        &mut self,
        cache: &Self::Cache,
        layer: usize,
        plan: &Self::Plan,
        q: Operand<D, f32>,
        out: &mut PartialResult<D, f32>,
    ) -> Result<()> {
        self.attend_cached(cache, layer, plan, q, out.as_output()?)
    }

    /// Joins the same queries' partial result on other keys into `partial`. Where one side of a
    /// row saw no key, the row is exactly the other side's.
    fn join_partials<A: Accumulator>(
        &mut self,
        partial: &mut PartialResult<D, A>,
        other: &PartialResult<D, A>,
    ) -> Result<()> {
        partial.check_joined(other)?;
        self.merge::<A>(partial.values, partial.max, other.values, other.max)
    }

    /// Divides a partial result by its sums, into an output of the same order.
    fn finish_partial<A: Accumulator>(
        &mut self,
        partial: &PartialResult<D, A>,
        out: Output<D, A>,
    ) -> Result<()> {
        partial.check_finished(&out)?;
        self.device().copy::<A>(partial.values, out.values, Block::run(partial.values.len()))?;
        if let Some(log_sum_exp) = out.log_sum_exp {
            self.device().copy::<A>(partial.max, log_sum_exp, Block::run(partial.max.len()))?;
        }
        Ok(())
    }

    /// Copies the plan's keys and values out of one layer as the cache stores them, i8 with its
    /// scales. [`CacheShape::exported`] makes operands of the copy, on which
    /// [`attend_partial`](Self::attend_partial) gives what
    /// [`attend_cached_partial`](Self::attend_cached_partial) gives on the cache.
    fn export_stored<T: Storage<Accumulator = f32>>(
        &mut self,
        cache: &Self::Cache,
        layer: usize,
        plan: &Self::Plan,
        to: ExportedLayer<D, T>,
    ) -> Result<()> {
        if T::DTYPE.is_float() {
            let [k, v] = to.rows;
            return self.export::<T>(cache, layer, plan, k, v);
        }
        let [k, v] = to.rows.each_ref().map(|rows| self.device().zeros::<f32>(rows.len()));
        let (mut k, mut v) = (k?, v?);
        self.export::<f32>(cache, layer, plan, &mut k, &mut v)?;
        to.quantise(self.device(), [&k, &v])
    }

    /// Replaces sequence `to` by at most the first `keys` that `from` holds here, without copying
    /// them. Later changes to either leave the other as it was.
    ///
    /// Returns the keys that `to` now holds, and the caller computes the rest. The provided method
    /// shares none.
    fn fork(&mut self, cache: &mut Self::Cache, from: usize, to: usize, keys: usize) -> usize {
        let _ = (from, keys);
        self.truncate(cache, to, 0);
        0
    }
}
