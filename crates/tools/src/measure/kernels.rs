//! The speed of the real kernels on one thread, each on a problem that one ceiling bounds.

use headspan_attention::{Attention, Heads, Layout, Operand, Output, Problem, Storage};
use headspan_attention_cpu::{Algorithm, CpuAttention};
use headspan_ops::{Activations, CpuOps, Matrix, Ops, WeightFormat};
use headspan_parallel::cost::{Efficiency, Weights};
use headspan_simd::Isa;
use headspan_tensor::{Cpu, DType, Element, bf16, f16};

use super::error::Result;
use super::rounds::median_rate;

/// A matrix of a small model, and a step of prefill.
const COLUMNS: usize = 1024;
const ROWS: usize = 3072;
const TOKENS: usize = 512;
/// A matrix, and a cache, that are larger than a CPU's caches.
const STREAMED_ROWS: usize = 160 << 10;
const STREAMED_KEYS: usize = 48 << 10;
const HEAD_DIM: usize = 128;

/// `flops` and `bytes` are one thread's ceilings, for a second.
pub(super) fn efficiency(isa: Isa, flops: f64, bytes: f64) -> Result<Efficiency> {
    let weights_per_s = |format, activations, rows, tokens| {
        let ops = CpuOps::new(Cpu::single_threaded()).with_isa(isa)?;
        linear(ops.with_weights(format).with_activations(activations), rows, tokens)
    };
    let multiplying = |format, activations| -> Result<f64> {
        Ok(2.0 * TOKENS as f64 * weights_per_s(format, activations, ROWS, TOKENS)? / flops)
    };
    let reading = |format, weights: Weights| -> Result<f64> {
        Ok(weights.bytes() * weights_per_s(format, Activations::Auto, STREAMED_ROWS, 1)? / bytes)
    };
    let kernel = |algorithm| -> Result<_> {
        Ok(CpuAttention::new(Cpu::single_threaded()).with_isa(isa)?.with_algorithm(algorithm))
    };
    let attending = |kernel, queries: usize, keys: usize| -> Result<f64> {
        let heads = Heads::new(2, 1, HEAD_DIM);
        let operations = 4 * heads.query * queries * keys * HEAD_DIM;
        Ok(operations as f64 * attention::<f32>(kernel, heads, queries, keys)? / flops)
    };
    let heads = Heads::new(16, 8, HEAD_DIM);
    let cache_bytes = 2 * heads.kv * STREAMED_KEYS * HEAD_DIM * size_of::<f16>();
    let decodes = attention::<f16>(kernel(Algorithm::OnlineSoftmax)?, heads, 1, STREAMED_KEYS)?;

    let mut efficiency = Efficiency::default();
    efficiency.linear_bf16 = multiplying(WeightFormat::Native, Activations::Auto)?;
    efficiency.linear_f32 = multiplying(WeightFormat::Native, Activations::F32)?;
    efficiency.linear_q8 = multiplying(WeightFormat::Q8, Activations::Auto)?;
    efficiency.online_softmax = attending(kernel(Algorithm::OnlineSoftmax)?, 512, 2048)?;
    efficiency.standard = attending(kernel(Algorithm::Standard)?, 512, 2048)?;
    efficiency.serial = attending(kernel(Algorithm::Serial)?, 32, 512)?;
    if Activations::Auto.resolve(isa).rounds(DType::Bf16) {
        let rounding = kernel(Algorithm::OnlineSoftmax)?.with_bf16_products(true);
        efficiency.bf16_attention_gain =
            attending(rounding, 512, 2048)? / efficiency.online_softmax;
    }
    efficiency.read_weights = reading(WeightFormat::Native, Weights::Bf16)?;
    efficiency.read_q8_weights = reading(WeightFormat::Q8, Weights::Q8)?;
    efficiency.read_cache = cache_bytes as f64 * decodes / bytes;
    Ok(efficiency)
}

/// The weights that it multiplies by all the `tokens` in a second.
fn linear(mut ops: CpuOps, rows: usize, tokens: usize) -> Result<f64> {
    let row = wave::<bf16>(COLUMNS);
    let row: &[u8] = bytemuck::cast_slice(&row);
    let weight =
        ops.weight(Matrix { rows, columns: COLUMNS, dtype: DType::Bf16 }, |_, bytes| {
            bytes.chunks_exact_mut(row.len()).for_each(|each| each.copy_from_slice(row));
            Ok::<_, headspan_ops::Error>(())
        })?;
    let (input, mut out) = (wave(tokens * COLUMNS), vec![0.0; tokens * rows]);
    let calls = median_rate(|| ops.linear(&weight, 0..rows, &input, &mut out))?;
    Ok(calls * (rows * COLUMNS) as f64)
}

/// The calls that it makes in a second.
fn attention<K: Storage<Accumulator = f32>>(
    mut kernel: CpuAttention,
    heads: Heads,
    queries: usize,
    keys: usize,
) -> Result<f64> {
    let plan = kernel.plan(&Problem::new(heads, [(queries, keys)]))?;
    let q = wave::<f32>(heads.query * queries * HEAD_DIM);
    let [k, v] = [(); 2].map(|()| wave::<K>(heads.kv * keys * HEAD_DIM));
    let mut out = vec![0.0; q.len()];
    median_rate(|| {
        let q = Operand::<Cpu, _>::new(&q, Layout::batched(heads.query, queries, HEAD_DIM));
        let layout = Layout::batched(heads.kv, keys, HEAD_DIM);
        let [k, v] = [&k, &v].map(|rows| Operand::<Cpu, K>::new(rows, layout));
        Ok(kernel.attend::<f32, K>(&plan, q, k, v, Output::new(&mut out[..]))?)
    })
}

/// Values between −1 and 1, whose period is no multiple of a row.
fn wave<T: Element>(len: usize) -> Vec<T> {
    const PERIOD: usize = 1021;
    let period: Vec<_> = (0..PERIOD).map(|index| T::from_f64((index as f64).sin())).collect();
    let mut values = period.repeat(len.div_ceil(PERIOD));
    values.truncate(len);
    values
}
