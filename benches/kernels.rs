//! Times the CPU kernels on two threads, each in turn with the ceiling that bounds it.
//!
//! `cargo bench -p headspan-benches -- [WORD]...` runs the cases whose names have every word.
//! A word may list choices, as in `Q4_K,Q6_K`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use headspan_attention_cpu::{CpuAttention, Mask, Options, Stored};
use headspan_ops::{Activations, CpuOps, EncodedMatrix, Encoding, Error, Ops, WeightFormat};
use headspan_simd::{Real, Simd, Target, Vector, dispatch};
use headspan_tensor::{Cpu, DType, Element, bf16};
use ndarray::Array3;

const THREADS: usize = 2;
/// Each case repeats for this long, and at least [`ROUNDS`] times.
const BUDGET: Duration = Duration::from_millis(700);
const ROUNDS: usize = 3;
/// Far more than any last cache, so that reads come from memory.
const COLD_BYTES: usize = 512 << 20;

/// What bounds a case, and how much of it one run does.
#[derive(Clone, Copy)]
enum Bound {
    Flops(DType, f64),
    Bytes(f64),
}

/// The number formats of a linear layer.
struct Mode {
    label: String,
    encoding: Encoding,
    format: WeightFormat,
    activations: Activations,
}

fn modes() -> Vec<Mode> {
    let mode = |label: &str, encoding, activations| Mode {
        label: label.to_owned(),
        encoding,
        format: WeightFormat::Native,
        activations,
    };
    let mut modes = vec![
        mode("bf16", Encoding::BF16, Activations::F32),
        mode("bf16-rounded", Encoding::BF16, Activations::Bf16),
        Mode { format: WeightFormat::Q8, ..mode("q8", Encoding::BF16, Activations::F32) },
        mode("Q4_K-exact", Encoding::Q4_K, Activations::F32),
    ];
    let blocks = Encoding::ALL.iter().filter(|encoding| encoding.is_quantised());
    modes.extend(blocks.map(|&encoding| mode(encoding.name(), encoding, Activations::Q8)));
    modes
}

struct Bench {
    cpu: Cpu,
    target: Target,
    words: Vec<String>,
    cold: Vec<f32>,
}

fn noise<T: Element>(index: usize) -> T {
    T::from_f64(
        (index as u32).wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b) as f64
            / 2f64.powi(31)
            - 1.0,
    )
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Twelve independent chains, which cover an FMA's latency and still fit sixteen registers.
#[inline(always)]
fn multiply_add<R: Real, S: Simd>(simd: S, rounds: usize) -> f64 {
    let half = R::Vector::<S>::splat(simd, Real::from_f64(black_box(0.5)));
    let mut chains = black_box([half; 12]);
    for _ in 0..rounds {
        for chain in &mut chains {
            *chain = chain.mul_add(half, half);
        }
    }
    black_box(chains);
    (2 * R::Vector::<S>::LANES * chains.len() * rounds) as f64
}

/// Reads eight far-apart streams, as the decode kernels do.
#[inline(always)]
fn read<S: Simd>(simd: S, values: &[f32]) {
    let (mut sum, stride) = (S::F32::splat(simd, 0.0), values.len() / 8);
    for at in (0..stride).step_by(16) {
        for stream in 0..8 {
            sum = sum.max(S::F32::load(simd, &values[stream * stride + at..]));
        }
    }
    black_box(sum);
}

impl Bench {
    fn wants(&self, name: &str) -> bool {
        let name = format!("{} {name}", self.target.isa());
        self.words.iter().all(|word| word.split(',').any(|choice| name.contains(choice)))
    }

    /// The ceiling now, per second.
    fn ceiling(&self, bound: Bound) -> f64 {
        let (target, pieces) = (self.target, 16 * THREADS);
        let run = |rounds| match bound {
            Bound::Flops(DType::F64, _) => {
                dispatch!(target, |simd| multiply_add::<f64, _>(simd, rounds))
            }
            _ => dispatch!(target, |simd| multiply_add::<f32, _>(simd, rounds)),
        };
        if let Bound::Flops(..) = bound {
            let rounds = 200_000;
            return run(1) * (rounds * pieces) as f64
                / seconds(|| self.cpu.for_each(pieces, |_| _ = run(rounds)));
        }
        let piece = |index: usize| {
            &self.cold[index * (self.cold.len() / pieces)..][..self.cold.len() / pieces]
        };
        let all = || {
            self.cpu.for_each(pieces, |index| dispatch!(target, |simd| read(simd, piece(index))))
        };
        COLD_BYTES as f64 / seconds(all)
    }

    fn report(&self, name: &str, bound: Bound, mut work: impl FnMut()) {
        let (amount, unit) = match bound {
            Bound::Flops(_, flops) => (flops, "GFLOP/s"),
            Bound::Bytes(bytes) => (bytes, "GB/s"),
        };
        work();
        let (start, mut times, mut ceilings) = (Instant::now(), Vec::new(), Vec::new());
        while times.len() < ROUNDS || start.elapsed() < BUDGET {
            self.cpu.with_team(|| {
                ceilings.push(self.ceiling(bound));
                times.push(seconds(&mut work));
            });
        }
        let (time, ceiling) = (median(times), median(ceilings));
        let (isa, rate) = (self.target.isa(), amount / time);
        println!(
            "{isa:<8} {name:<36} {:>9.2} ms {:>7.1} {unit:<7} {:>4.0}% of {:.0}",
            time * 1e3,
            rate / 1e9,
            100.0 * rate / ceiling,
            ceiling / 1e9
        );
    }

    fn attention<T: Stored>(
        &self,
        [heads, kv_heads, queries, keys, dim]: [usize; 5],
        mask: (&str, Mask),
    ) {
        let name = format!("attention {} {} {queries}x{keys}", T::DTYPE, mask.0);
        if !self.wants(&name) {
            return;
        }
        let array = |shape: (usize, usize, usize), seed| {
            Array3::from_shape_fn(shape, |(h, t, d)| noise::<T>(seed + (h * shape.1 + t) * dim + d))
        };
        let (q, k, v) = (
            array((heads, queries, dim), 0),
            array((kv_heads, keys, dim), 1 << 30),
            array((kv_heads, keys, dim), 1 << 31),
        );
        let seen = match (mask.1.window, mask.1.causal) {
            (Some(window), _) => window,
            (None, true) => keys / 2,
            (None, false) => keys,
        };
        let bound = match queries {
            1 => Bound::Bytes((2 * k.len() * size_of::<T>()) as f64),
            _ => Bound::Flops(T::DTYPE, (4 * heads * queries * seen * dim) as f64),
        };
        let mut kernel = CpuAttention::new(self.cpu.clone()).with_isa(self.target.isa()).unwrap();
        let options = Options::new(mask.1);
        self.report(&name, bound, || {
            drop(black_box(kernel.compute(&q, &k, &v, &options).unwrap()))
        });
    }

    /// Goes through many matrices, so that each is as cold as in a model.
    fn linear(&self, mode: &Mode, tokens: usize) {
        let name = format!("linear {} tokens={tokens} ", mode.label);
        if !self.wants(&name) {
            return;
        }
        let ops = CpuOps::new(self.cpu.clone()).with_isa(self.target.isa()).unwrap();
        let mut ops = ops.with_weights(mode.format).with_activations(mode.activations);
        let shapes = [(4096, 1024), (1024, 2048), (3072, 1024), (3072, 1024), (1024, 3072)];
        let shapes = shapes.repeat(if tokens > 8 { 2 } else { 16 });
        let matrices: Vec<_> = shapes
            .into_iter()
            .map(|(rows, columns)| EncodedMatrix::new(rows, columns, mode.encoding))
            .collect();
        // Any two of these bytes are a normal number near 1, as an f16 factor or as a bf16.
        let pattern: Vec<u8> =
            (0..8198).map(|index| 0x3c | noise::<f32>(index).to_bits() as u8 & 0x83).collect();
        let fill = |_, bytes: &mut [u8]| {
            bytes.chunks_mut(pattern.len()).for_each(|to| to.copy_from_slice(&pattern[..to.len()]));
            Ok::<_, Error>(())
        };
        let weights: Vec<_> =
            matrices.iter().map(|&matrix| ops.encoded_weight(matrix, fill).unwrap()).collect();
        let bound = match tokens {
            ..=8 => Bound::Bytes(
                matrices.iter().map(|&matrix| ops.encoded_weight_bytes(matrix) as f64).sum(),
            ),
            _ => Bound::Flops(
                DType::F32,
                matrices.iter().map(|m| (2 * tokens * m.rows * m.columns) as f64).sum(),
            ),
        };
        let (input, mut out): (Vec<f32>, _) =
            ((0..tokens * 3072).map(noise).collect(), vec![0.0; tokens * 4096]);
        self.report(&name, bound, || {
            for (weight, EncodedMatrix { rows, columns, .. }) in weights.iter().zip(&matrices) {
                ops.linear(weight, 0..*rows, &input[..tokens * columns], &mut out[..tokens * rows])
                    .unwrap();
            }
        });
    }
}

fn main() {
    let mut bench = Bench {
        cpu: Cpu::new(THREADS).unwrap(),
        target: Target::best(),
        words: std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect(),
        cold: vec![1.0; COLD_BYTES / size_of::<f32>()],
    };
    for target in Target::available() {
        bench.target = target;
        bench.attention::<f64>([1, 1, 1024, 1024, 64], ("unmasked", Mask::none()));
        for tokens in [512, 2048, 8192] {
            bench.attention::<f32>([16, 8, tokens, tokens, 128], ("causal", Mask::causal()));
        }
        bench.attention::<f32>([16, 8, 2048, 2048, 128], ("unmasked", Mask::none()));
        bench.attention::<f32>([2, 1, 32768, 32768, 128], ("window", Mask::window(512)));
        bench.attention::<bf16>([16, 8, 1, 32768, 128], ("decode", Mask::none()));
        for mode in modes() {
            for tokens in [1, 4, 8, 512] {
                bench.linear(&mode, tokens);
            }
        }
    }
}
