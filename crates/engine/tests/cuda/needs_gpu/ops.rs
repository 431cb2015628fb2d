//! `CudaOps` against `CpuOps`. Outputs start as NaN.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use headspan_cuda::{Cuda, CudaBuffer, CudaOps};
use headspan_ops::{
    Activations, CpuOps, EncodedMatrix, Encoding, Error, Matrix, Norm, Ops, Rotation,
};
use headspan_tensor::{Block, Cpu, DType, Device, Element, bf16, f16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::error;

fn random(len: usize, seed: usize) -> Vec<f32> {
    let mut generator = SmallRng::seed_from_u64(seed as u64);
    (0..len).map(|_| generator.random_range(-1.0..1.0)).collect()
}

fn stored(values: &[f32], dtype: DType) -> Vec<u8> {
    fn bytes<T: Element>(values: &[f32]) -> Vec<u8> {
        bytemuck::cast_slice(&values.iter().map(|&x| T::from_f64(x.into())).collect::<Vec<_>>())
            .into()
    }
    match dtype {
        DType::Bf16 => bytes::<bf16>(values),
        DType::F16 => bytes::<f16>(values),
        _ => bytes::<f32>(values),
    }
}

fn load<D: Device, O: Ops<D>>(ops: &mut O, matrix: Matrix, bytes: &[u8]) -> O::Weight {
    let read = |first: usize, out: &mut [u8]| {
        out.copy_from_slice(&bytes[first * matrix.columns * matrix.dtype.size()..][..out.len()]);
        Ok::<_, Error>(())
    };
    ops.weight(matrix, read).unwrap()
}

fn poisoned<D: Device>(device: &D, len: usize) -> D::Buffer<f32> {
    device.buffer(&vec![f32::NAN; len]).unwrap()
}

fn both(activations: Activations) -> (CudaOps, CpuOps) {
    let gpu = CudaOps::new(Cuda::new(0).unwrap()).unwrap().with_host(Cpu::new(2).unwrap());
    let cpu = CpuOps::new(Cpu::single_threaded());
    (gpu.with_activations(activations), cpu.with_activations(activations))
}

/// A linear layer's and a SwiGLU's results for all but the first row, at each count of `tokens`.
/// The input starts `offset` elements into its buffer.
fn products<D: Device>(
    ops: &mut impl Ops<D>,
    matrix: Matrix,
    tokens: &[usize],
    offset: usize,
) -> Vec<f32> {
    let (device, Matrix { rows, columns, dtype }) = (ops.device().clone(), matrix);
    let scaled = |x| x / (columns as f32).sqrt();
    let [gate, up] = [1, 2].map(|seed| {
        let values: Vec<f32> = random(rows * columns, seed).into_iter().map(scaled).collect();
        load(ops, matrix, &stored(&values, dtype))
    });
    let mut results = Vec::new();
    for tokens in tokens {
        let end = offset + tokens * columns;
        let input = device.buffer(&random(end, 3)).unwrap();
        let [mut plain, mut gated] = [0; 2].map(|_| poisoned(&device, tokens * (rows - 1)));
        ops.linear(&up, 1..rows, &input[offset..end], &mut plain).unwrap();
        ops.swiglu(&gate, &up, 1..rows, &input[offset..end], &mut gated).unwrap();
        results.extend([plain, gated].iter().flat_map(|out| device.to_vec::<f32>(out).unwrap()));
    }
    results
}

#[test]
#[ignore = "needs a GPU"]
fn products_match_in_every_type_rounding_and_path() {
    for activations in [Activations::F32, Activations::Native, Activations::Bf16] {
        let (mut gpu, mut cpu) = both(activations);
        for dtype in [DType::Bf16, DType::F16, DType::F32] {
            for (rows, columns, offset) in
                [(1, 8, 0), (8, 64, 0), (10, 2056, 4), (7, 33, 0), (6, 64, 1)]
            {
                let (matrix, tokens) = (Matrix { rows, columns, dtype }, [0, 1, 2, 3, 19]);
                let actual = products(&mut gpu, matrix, &tokens, offset);
                let error = error(&actual, &products(&mut cpu, matrix, &tokens, offset));
                assert!(error < 1e-5, "{error} for {matrix:?} with {activations} activations");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_matrix_of_several_pieces_and_bands_matches() {
    let (mut gpu, mut cpu) = both(Activations::F32);
    let matrix = Matrix { rows: 1030, columns: 4096, dtype: DType::Bf16 };
    assert!(
        error(&products(&mut gpu, matrix, &[3], 0), &products(&mut cpu, matrix, &[3], 0)) < 1e-5
    );

    let unreadable = gpu
        .weight(matrix, |first, _| if first > 0 { Err(Error::Shape("cut off")) } else { Ok(()) });
    assert_eq!(unreadable.unwrap_err(), Error::Shape("cut off"));
    let vast = gpu.weight(Matrix { rows: 1 << 30, ..matrix }, |_, _| Ok::<_, Error>(()));
    let message = vast.unwrap_err().to_string();
    assert!(message.contains("8796093022208 bytes were needed and"), "{message}");
}

#[test]
#[ignore = "needs a GPU"]
fn every_16_bit_value_is_looked_up_exactly_and_other_tokens_give_zeros() {
    let (mut ops, _) = both(Activations::F32);
    let (gpu, bits) = (ops.device().clone(), Vec::from_iter(0..=u16::MAX));
    let widen: [fn(u16) -> f32; 2] =
        [|bits| f16::from_bits(bits).into(), |bits| bf16::from_bits(bits).into()];
    for (dtype, widen) in [DType::F16, DType::Bf16].into_iter().zip(widen) {
        let columns = 1 << 15;
        let table = load(&mut ops, Matrix { rows: 2, columns, dtype }, bytemuck::cast_slice(&bits));
        let mut out = poisoned(&gpu, 4 * columns);
        ops.embed(&table, 5, &gpu.buffer(&[5_u32, 6, 4, 7]).unwrap(), &mut out).unwrap();
        let expected = bits.iter().map(|&bits| widen(bits)).chain(std::iter::repeat(0.0));
        for (actual, expected) in gpu.to_vec::<f32>(&out).unwrap().into_iter().zip(expected) {
            assert!(
                actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan())
            );
        }
    }
}

fn norms_and_rotations<D: Device>(ops: &mut impl Ops<D>) -> Vec<f32> {
    let (device, mut results) = (ops.device().clone(), Vec::new());
    let buffer = |len, seed| device.buffer(&random(len, seed)).unwrap();
    for (tokens, width, updates) in [(0, 4, true), (1, 1, true), (3, 33, false), (2, 5120, true)] {
        let (mut residual, update, gains) =
            (buffer(tokens * width, 1), buffer(tokens * width, 2), buffer(width, 3));
        let (mut out, norm) =
            (poisoned(&device, tokens * width), Norm::<D> { weight: &gains, epsilon: 0.01 });
        ops.rms_norm(&mut residual, updates.then_some(&*update), norm, &mut out).unwrap();
        results.extend([residual, out].iter().flat_map(|out| device.to_vec::<f32>(out).unwrap()));
    }
    for (tokens, query_heads, kv_heads, dim, is_normed) in
        [(2, 0, 0, 8, true), (1, 1, 1, 2, true), (3, 7, 1, 128, true), (5, 4, 2, 70, false)]
    {
        let mut qkv = buffer(tokens * (query_heads + 2 * kv_heads) * dim, 4);
        let (angles, gains) = (&*buffer(tokens * dim, 5), [buffer(dim, 6), buffer(dim, 7)]);
        let norms = is_normed
            .then(|| [0, 1].map(|at| Norm::<D> { weight: &gains[at], epsilon: [0.01, 0.2][at] }));
        ops.rope(&mut qkv, Rotation { query_heads, kv_heads, dim, angles, norms }).unwrap();
        results.extend(device.to_vec::<f32>(&qkv).unwrap());
    }
    results
}

#[test]
#[ignore = "needs a GPU"]
fn norms_and_rotations_match() {
    let (mut gpu, mut cpu) = both(Activations::F32);
    assert!(error(&norms_and_rotations(&mut gpu), &norms_and_rotations(&mut cpu)) < 1e-5);
}

#[test]
#[ignore = "needs a GPU"]
fn head_counts_whose_sum_wraps_are_refused() {
    let (mut ops, _) = both(Activations::F32);
    let [mut qkv, angles] = [0; 2].map(|_| poisoned(ops.device(), 2));
    let (query_heads, kv_heads) = (1, usize::MAX / 2 + 1);
    let rotation = Rotation { query_heads, kv_heads, dim: 2, angles: &*angles, norms: None };
    let refusal = ops.rope(&mut qkv, rotation).unwrap_err().to_string();
    assert!(refusal.starts_with("the heads to turn holds 2 elements"), "{refusal}");
}

#[test]
#[ignore = "needs a GPU"]
fn the_top_logits_match_with_ties_and_nan() {
    let (mut ops, mut cpu) = both(Activations::F32);
    let gpu = ops.device().clone();
    for (tokens, width, k) in
        [(1, 1, 1), (3, 100, 100), (2, 2049, 20), (1, 9000, 1), (1, 5000, 2500)]
    {
        let mut logits: Vec<f32> =
            random(tokens * width, k).iter().map(|x| (x * 50.0).round()).collect();
        let special = [f32::NEG_INFINITY, -0.0, f32::NAN, f32::INFINITY, -f32::NAN];
        logits.iter_mut().step_by(997).zip(special).for_each(|(logit, value)| *logit = value);

        let mut expected = (vec![0.0; tokens * k], vec![0; tokens * k]);
        cpu.top_k(&logits, width, &mut expected.0, &mut expected.1).unwrap();
        let (mut values, mut columns): (_, CudaBuffer<u32>) =
            (poisoned(&gpu, tokens * k), gpu.zeros(tokens * k).unwrap());
        ops.top_k(&gpu.buffer(&logits).unwrap(), width, &mut values, &mut columns).unwrap();
        assert_eq!(gpu.to_vec::<u32>(&columns).unwrap(), expected.1);
        let bits = |values: Vec<f32>| Vec::from_iter(values.into_iter().map(f32::to_bits));
        assert_eq!(bits(gpu.to_vec::<f32>(&values).unwrap()), bits(expected.0));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_of_every_type_are_held_as_their_values_in_bf16() {
    const POOLS: &[u8] = include_bytes!("../../../../qwen3/tests/fixtures/gguf/blocks.safetensors");
    let (pools, (rows, columns)) =
        (safetensors::SafeTensors::deserialize(POOLS).unwrap(), (5, 512));
    let (mut gpu, mut cpu) = both(Activations::F32);
    for &encoding in Encoding::ALL.iter().filter(|encoding| encoding.is_quantised()) {
        let pool = pools.tensor(&format!("blocks.{}", encoding.name())).unwrap().data();
        let row_bytes = encoding.row_bytes(columns).unwrap();
        let blocks: Vec<_> = pool.iter().copied().cycle().take(rows * row_bytes).collect();
        let read = |first: usize, out: &mut [u8]| {
            out.copy_from_slice(&blocks[first * row_bytes..][..out.len()]);
            Ok::<_, Error>(())
        };
        let weight = gpu.encoded_weight(EncodedMatrix::new(rows, columns, encoding), read).unwrap();

        let mut values = vec![f32::NAN; rows * columns];
        encoding.decode(&blocks, &mut values).unwrap();
        let matrix = Matrix { rows, columns, dtype: DType::Bf16 };
        let decoded = load(&mut cpu, matrix, &stored(&values, DType::Bf16));
        for tokens in [1, 3] {
            let (device, input) = (gpu.device().clone(), random(tokens * columns, 0));
            let mut expected = vec![f32::NAN; tokens * rows];
            cpu.linear(&decoded, 0..rows, &input, &mut expected).unwrap();
            let mut out = poisoned(&device, tokens * rows);
            gpu.linear(&weight, 0..rows, &device.buffer(&input).unwrap(), &mut out).unwrap();
            let error = error(&device.to_vec::<f32>(&out).unwrap(), &expected);
            assert!(error < 1e-5, "{error} for {encoding:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ending_cublas_spares_the_recording_of_another_thread() {
    let (ready, is_recording) = (Barrier::new(2), Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ops = CudaOps::new(Cuda::new(0).unwrap()).unwrap();
            ready.wait();
            is_recording.wait();
        });
        let gpu = Cuda::new(0).unwrap();
        let (from, mut to) = (gpu.buffer(&[7_u32]).unwrap(), gpu.zeros::<u32>(1).unwrap());
        ready.wait();
        for is_recorded in [false, true] {
            let step = || {
                if is_recorded {
                    is_recording.wait();
                    thread::sleep(Duration::from_millis(300));
                }
                gpu.copy::<u32>(&from, &mut to, Block::run(1))
            };
            gpu.step(Some(1), step).unwrap();
        }
        assert_eq!(gpu.to_vec::<u32>(&to).unwrap(), [7]);
    });
}
