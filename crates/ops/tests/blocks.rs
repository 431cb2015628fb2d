//! The kernels of block weights against the plain decoder, on every instruction set of this CPU.

use std::ops::Range;

use headspan_gguf::block::Block;
use headspan_ops::*;
use headspan_tensor::{Cpu, bf16};
use proptest::prelude::*;
use proptest::sample::select;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

fn quantised() -> impl Iterator<Item = Encoding> {
    Encoding::ALL.iter().copied().filter(|encoding| encoding.is_quantised())
}

fn each_isa(threads: usize, activations: Activations) -> impl Iterator<Item = (Isa, CpuOps)> {
    let cpu = Cpu::new(threads).unwrap();
    Isa::available().into_iter().map(move |isa| {
        (isa, CpuOps::new(cpu.clone()).with_isa(isa).unwrap().with_activations(activations))
    })
}

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    assert!(values.iter().all(|value| value.is_finite()));
    values.iter().map(|value| value.to_bits()).collect()
}

/// A matrix as a file holds it.
struct Stored {
    matrix: EncodedMatrix,
    bytes: Vec<u8>,
}

impl Stored {
    /// Blocks of the bytes that `next` gives, but for those with a weight that is not under 4.
    fn new(matrix: EncodedMatrix, mut next: impl FnMut(&mut [u8])) -> Self {
        let encoding = matrix.encoding;
        let mut bytes = vec![0; matrix.rows * matrix.row_bytes().unwrap()];
        let mut values = vec![0.0; encoding.block_len()];
        for block in bytes.chunks_mut(encoding.block_bytes()) {
            values.fill(f32::NAN);
            while !values.iter().all(|value| value.abs() < 4.0) {
                next(block);
                encoding.decode(block, &mut values).unwrap();
            }
        }
        Self { matrix, bytes }
    }

    fn random(rows: usize, columns: usize, encoding: Encoding, seed: u64) -> Self {
        // `SmallRng` differs between platforms, and one test records its bits.
        let mut state = seed;
        Self::new(EncodedMatrix::new(rows, columns, encoding), |block| {
            block.fill_with(|| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 56) as u8
            });
        })
    }

    fn decoded(&self) -> Vec<f32> {
        let mut values = vec![f32::NAN; self.matrix.rows * self.matrix.columns];
        self.matrix.encoding.decode(&self.bytes, &mut values).unwrap();
        values
    }

    fn load_rows(&self, ops: &mut impl Ops<Weight = CpuWeight>, rows: Range<usize>) -> CpuWeight {
        let EncodedMatrix { columns, encoding, .. } = self.matrix;
        let row_bytes = self.matrix.row_bytes().unwrap();
        let read = |first: usize, to: &mut [u8]| {
            to.copy_from_slice(&self.bytes[(rows.start + first) * row_bytes..][..to.len()]);
            Ok::<_, Error>(())
        };
        ops.encoded_weight(EncodedMatrix::new(rows.len(), columns, encoding), read).unwrap()
    }

    fn load(&self, ops: &mut impl Ops<Weight = CpuWeight>) -> CpuWeight {
        self.load_rows(ops, 0..self.matrix.rows)
    }

    fn product(&self, ops: &mut CpuOps, input: &[f32]) -> Vec<f32> {
        let EncodedMatrix { rows, columns, .. } = self.matrix;
        let (weight, mut out) = (self.load(ops), vec![f32::NAN; input.len() / columns * rows]);
        ops.linear(&weight, 0..rows, input, &mut out).unwrap();
        out
    }

    /// Holds a product to that of the decoded weights and the input's bytes, in f64. A single
    /// product that is wrong by one level is far outside the tolerance.
    #[track_caller]
    fn assert_product(&self, input: &[f32], actual: &[f32]) {
        let EncodedMatrix { rows, columns, encoding, .. } = self.matrix;
        let (weights, input) = (self.decoded(), through_bytes(input, encoding));
        for (index, &actual) in actual.iter().enumerate() {
            let row = &weights[index % rows * columns..][..columns];
            let terms = row.iter().zip(&input[index / rows * columns..]);
            let terms = terms.map(|(&weight, input)| f64::from(weight) * input);
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), t| (sum + t, size + t.abs()));
            let error = (f64::from(actual) - sum).abs();
            assert!(error <= 2e-6 * size, "{encoding}: output {index} is {actual}, not {sum}");
        }
    }
}

/// What the kernels make of an input.
fn through_bytes(input: &[f32], encoding: Encoding) -> Vec<f64> {
    let wide = [Encoding::Q8_0, Encoding::IQ4_NL, Encoding::IQ4_XS].contains(&encoding);
    let mut rounded = Vec::new();
    for x in input.chunks(32) {
        let mut bounds = x.to_vec();
        for at in (0..32).step_by(2).filter(|_| wide) {
            let pair = |at: usize| x[at].abs() + x[at + 1].abs();
            bounds.extend([x[at] + x[at + 1], (pair(at) + pair(at ^ 4)) * (127.0 / 252.0)]);
        }
        let scale = (bounds.iter().fold(0.0, |most, x| x.abs().max(most)) / 127.0).max(1e-30);
        let byte = |x: &f32| f64::from((x * scale.recip()).round_ties_even());
        rounded.extend(x.iter().map(|x| byte(x) * f64::from(scale)));
    }
    rounded
}

/// Tokens, rows, blocks of 32 (rounded up to the type's) and a seed.
fn shapes() -> impl Strategy<Value = (usize, usize, usize, u64)> {
    (
        select(&[1, 1, 2, 4, 5, 16, 17, 33, 34, 38][..]),
        select(&[1, 7, 16, 17, 33, 70][..]),
        select(&[1, 3, 8, 9, 17, 33][..]),
        any::<u64>(),
    )
}

fn columns(slices: usize, encoding: Encoding) -> usize {
    (32 * slices).next_multiple_of(encoding.block_len())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_type_multiplies_its_decoded_weights((tokens, rows, slices, seed) in shapes()) {
        for encoding in quantised() {
            let columns = columns(slices, encoding);
            let stored = Stored::random(rows, columns, encoding, seed);
            let input = random(tokens * columns, !seed);
            for (_, mut ops) in each_isa(2, Activations::Auto) {
                stored.assert_product(&input, &stored.product(&mut ops, &input));
            }
        }
    }

    #[test]
    fn unrounded_inputs_get_the_bits_of_the_decoded_matrix((tokens, rows, slices, seed) in shapes()) {
        for encoding in quantised() {
            let columns = columns(slices, encoding);
            let stored = Stored::random(rows, columns, encoding, seed);
            let (decoded, input) = (stored.decoded(), random(tokens * columns, !seed));
            let matrix = EncodedMatrix::new(rows, columns, Encoding::F32);
            let plain = Stored { matrix, bytes: bytemuck::cast_slice(&decoded).to_vec() };
            for (_, mut ops) in each_isa(2, Activations::F32).chain(each_isa(1, Activations::Bf16)) {
                let (actual, expected) = (stored.product(&mut ops, &input), plain.product(&mut ops, &input));
                prop_assert_eq!(bits(&actual), bits(&expected), "{}", encoding);
            }
            for (_, mut ops) in each_isa(2, Activations::Auto) {
                let (table, mut looked_up) = (stored.load(&mut ops), vec![f32::NAN; decoded.len()]);
                ops.embed(&table, 5, &(5..5 + rows as u32).collect::<Vec<_>>(), &mut looked_up).unwrap();
                prop_assert_eq!(&looked_up, &decoded, "{}", encoding);
            }
        }
    }

    #[test]
    fn bits_depend_on_neither_tokens_nor_threads_nor_rows(
        (tokens, rows, slices, seed) in shapes(),
        cut in 0.0..1.0,
    ) {
        let cut = (cut * rows as f64) as usize;
        for encoding in quantised() {
            let columns = columns(slices, encoding);
            let stored = Stored::random(rows, columns, encoding, seed);
            let input = random(tokens * columns, !seed);
            for ((_, mut one), (_, mut three)) in each_isa(1, Activations::Q8).zip(each_isa(3, Activations::Q8)) {
                let (whole, share) = (stored.load(&mut three), stored.load_rows(&mut one, cut..rows));
                let (mut together, mut alone) = (vec![f32::NAN; tokens * (rows - cut)], vec![f32::NAN; rows - cut]);
                three.swiglu(&whole, &whole, cut..rows, &input, &mut together).unwrap();
                for (token, expected) in input.chunks(columns).zip(together.chunks(rows - cut)) {
                    one.swiglu(&share, &share, 0..rows - cut, token, &mut alone).unwrap();
                    prop_assert_eq!(bits(&alone), bits(expected), "{}", encoding);
                }
            }
        }
    }
}

#[test]
fn every_vector_set_gives_the_recorded_bits() {
    let input: Vec<_> =
        (0..7 * 768).map(|index| (index * 7919 % 2003 - 1001) as f32 / 97.0).collect();
    for (isa, mut ops) in each_isa(2, Activations::Q8).filter(|&(isa, _)| isa != Isa::Portable) {
        let mut hash = 0_u64;
        for encoding in quantised() {
            for word in bits(&Stored::random(19, 768, encoding, 1).product(&mut ops, &input)) {
                hash = (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3).rotate_left(5);
            }
        }
        assert_eq!(hash, 12_460_906_372_447_627_756, "{isa}");
    }
}

#[test]
fn many_tokens_get_the_bits_of_few() {
    let (tokens, rows, columns) = (541, 37, 768);
    let input = random(tokens * columns, 1);
    for (encoding, activations) in [
        (Encoding::Q4_K, Activations::Q8),
        (Encoding::Q8_0, Activations::Q8),
        (Encoding::BF16, Activations::F32),
        (Encoding::BF16, Activations::Bf16),
        (Encoding::F16, Activations::F32),
    ] {
        let (stored, mut ops) = (
            Stored::random(rows, columns, encoding, 2),
            CpuOps::new(Cpu::new(2).unwrap()).with_activations(activations),
        );
        let together = stored.product(&mut ops, &input);
        let apart = input.chunks(13 * columns).flat_map(|few| stored.product(&mut ops, few));
        assert_eq!(bits(&together), bits(&apart.collect::<Vec<_>>()), "{encoding}");
    }
}

/// Blocks whose every code is `code`, found by setting the bits that bring the codes nearer to it.
fn flat(encoding: Encoding, code: u8) -> Stored {
    let scheme = encoding.scheme().unwrap();
    let wrong_bits = |bytes: &[u8]| {
        let mut block = Block::default();
        (scheme.read)(bytes, &mut block);
        block.codes[..scheme.len].iter().map(|found| (found ^ code).count_ones()).sum::<u32>()
    };
    let mut stored = Stored::random(1, 256, encoding, 3);
    for block in stored.bytes.chunks_mut(encoding.block_bytes()) {
        for bit in 0..8 * block.len() {
            let before = wrong_bits(block);
            block[bit / 8] ^= 1 << (bit % 8);
            if wrong_bits(block) >= before {
                block[bit / 8] ^= 1 << (bit % 8);
            }
        }
        assert_eq!(wrong_bits(block), 0);
    }
    stored
}

#[test]
fn extreme_weights_and_inputs_overflow_nothing() {
    let patterns = [[127.0; 4], [-127.0; 4], [127.0, -127.0, 127.0, 0.0], [63.5; 4], [3000.0; 4]];
    let input: Vec<f32> = patterns.iter().flat_map(|pattern| pattern.repeat(64)).collect();
    for encoding in quantised() {
        let scheme = encoding.scheme().unwrap();
        for code in [0, u8::MAX >> (8 - scheme.bits)] {
            let stored = flat(encoding, code);
            for (_, mut ops) in each_isa(1, Activations::Q8) {
                for input in input.chunks(256).chain([&input[..], &input.repeat(7)]) {
                    stored.assert_product(input, &stored.product(&mut ops, input));
                }
            }
        }
    }
}

#[test]
fn levels_that_follow_the_signs_of_the_inputs_overflow_nothing() {
    // Pairs of opposite signs pass the bound on their sum, and four such products add up.
    let block = [&[0, 0x3c][..], &[127, 128].repeat(16)].concat();
    let stored = Stored { matrix: EncodedMatrix::new(1, 32, Encoding::Q8_0), bytes: block };
    for (_, mut ops) in each_isa(1, Activations::Q8) {
        for tokens in [1, 6, 36] {
            for product in stored.product(&mut ops, &[127.0, -127.0].repeat(16 * tokens)) {
                assert!((product / (16.0 * 255.0 * 127.0) - 1.0).abs() < 1e-6, "{product}");
            }
        }
    }
}

#[test]
fn swiglu_takes_any_two_types() {
    let (rows, columns) = (21, 256);
    for (index, &encoding) in Encoding::ALL.iter().enumerate() {
        let other = Encoding::ALL[(index + 2) % Encoding::ALL.len()];
        let [gate, up] = [encoding, other].map(|type_| Stored::random(rows, columns, type_, 4));
        for (tokens, (_, mut ops)) in [19, 1].into_iter().cycle().zip(each_isa(2, Activations::Q8))
        {
            let input = random(tokens * columns, 5);
            let (gates, ups) = (gate.product(&mut ops, &input), up.product(&mut ops, &input));
            let (weights, mut out) =
                ([&gate, &up].map(|m| m.load(&mut ops)), vec![f32::NAN; ups.len()]);
            ops.swiglu(&weights[0], &weights[1], 0..rows, &input, &mut out).unwrap();
            for ((actual, x), up) in out.into_iter().zip(gates).zip(ups) {
                let expected = up * x / (1.0 + (-x).exp());
                assert!((actual - expected).abs() <= 1e-5 * expected.abs() + 1e-30, "{encoding}");
            }
        }
    }
}

#[test]
fn a_packed_matrix_is_as_large_as_its_file_and_whole_blocks() {
    for (_, mut ops) in each_isa(1, Activations::Q8) {
        ops = ops.with_weights(WeightFormat::Q8);
        for encoding in quantised() {
            let matrix = EncodedMatrix::new(64, 512, encoding);
            let padding = if encoding == Encoding::IQ4_XS { 2 * 2 } else { 0 };
            assert_eq!(
                ops.encoded_weight_bytes(matrix),
                64 * (matrix.row_bytes().unwrap() + padding)
            );
        }
        let matrix = EncodedMatrix::new(1, 288, Encoding::Q4_K);
        let error = ops.encoded_weight(matrix, |_, _| Ok::<_, Error>(())).unwrap_err();
        assert_eq!(error.to_string(), "a row of 288 is not whole Q4_K blocks of 256");
    }
}

/// A back end with only the required methods, of which loading needs two.
struct Plain(CpuOps);

impl Ops for Plain {
    type Weight = CpuWeight;

    fn device(&self) -> &Cpu {
        self.0.device()
    }

    fn weight<E: From<Error> + Send>(
        &mut self,
        matrix: Matrix,
        read: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<CpuWeight, E> {
        self.0.weight(matrix, read)
    }

    fn weight_bytes(&self, matrix: Matrix) -> usize {
        self.0.weight_bytes(matrix)
    }

    fn embed(
        &mut self,
        table: &CpuWeight,
        first: usize,
        ids: &[u32],
        out: &mut [f32],
    ) -> Result<()> {
        self.0.embed(table, first, ids, out)
    }

    fn linear(&mut self, _: &CpuWeight, _: Range<usize>, _: &[f32], _: &mut [f32]) -> Result<()> {
        unreachable!()
    }

    fn swiglu(
        &mut self,
        _: &CpuWeight,
        _: &CpuWeight,
        _: Range<usize>,
        _: &[f32],
        _: &mut [f32],
    ) -> Result<()> {
        unreachable!()
    }

    fn rms_norm(
        &mut self,
        _: &mut [f32],
        _: Option<&[f32]>,
        _: Norm<Cpu>,
        _: &mut [f32],
    ) -> Result<()> {
        unreachable!()
    }

    fn rope(&mut self, _: &mut [f32], _: Rotation<Cpu>) -> Result<()> {
        unreachable!()
    }

    fn top_k(&mut self, _: &[f32], _: usize, _: &mut [f32], _: &mut [u32]) -> Result<()> {
        unreachable!()
    }
}

#[test]
fn other_back_ends_get_blocks_as_bf16_and_floats_as_they_are() {
    let mut ops = Plain(CpuOps::new(Cpu::single_threaded()));
    for &encoding in Encoding::ALL {
        let stored = Stored::random(16, 256, encoding, 6);
        let mut expected = stored.decoded();
        if encoding.is_quantised() {
            expected.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
            assert_eq!(ops.encoded_weight_bytes(stored.matrix), 2 * expected.len());
        }
        let (table, mut actual) = (stored.load(&mut ops), vec![f32::NAN; expected.len()]);
        ops.embed(&table, 0, &(0..16).collect::<Vec<_>>(), &mut actual).unwrap();
        assert_eq!(actual, expected, "{encoding}");
    }
}

#[test]
fn an_input_rounded_in_parts_gives_the_bits_of_the_plain_one() {
    let (rows, columns, first_part) = (19, 256, 96);
    for (encoding, activations) in quantised()
        .map(|encoding| (encoding, Activations::Q8))
        .chain([(Encoding::Q4_K, Activations::Bf16)])
    {
        let stored = Stored::random(rows, columns, encoding, 1);
        for ((isa, mut ops), tokens) in each_isa(2, activations).zip([1, 5, 40].iter().cycle()) {
            let (weight, input) = (stored.load(&mut ops), random(tokens * columns, 2));
            let mut rounded = Vec::new();
            for token in input.chunks(columns) {
                for part in [&token[..first_part], &token[first_part..]] {
                    let mut words = vec![f32::NAN; ops.rounded_len(&weight, part.len()).unwrap()];
                    ops.round_input(&weight, part, &mut words).unwrap();
                    rounded.extend(words);
                }
            }
            assert!(2 * rounded.len() <= input.len());
            let mut out = vec![f32::NAN; tokens * rows];
            ops.linear_rounded(&weight, 0..rows, &rounded, &mut out).unwrap();
            assert_eq!(bits(&out), bits(&stored.product(&mut ops, &input)), "{encoding} on {isa}");
            assert_eq!(ops.rounded_len(&weight, 33), None);
        }
    }
}
