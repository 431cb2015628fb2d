//! One order of sums: the flash kernel's bits depend on no cut, thread count, node or vector width.

use std::ops::Range;

use headspan_attention::streams::{Node, STREAMS, TILE};
use headspan_attention::*;
use headspan_attention_cpu::{CpuAttention, Isa};
use headspan_tensor::{Cpu, DType, Element, bf16, f16};

use crate::{assert_close, kernels, reference};

/// Whole vectors and blocks of scales, then widths that fit nothing, with every count of rows.
const SHAPES: [Heads; 3] = [
    Heads { query: 4, kv: 2, key_dim: 64, value_dim: 96 },
    Heads { query: 3, kv: 1, key_dim: 19, value_dim: 37 },
    Heads { query: 1, kv: 1, key_dim: 8, value_dim: 3 },
];
const TYPES: [DType; 4] = [DType::F32, DType::F16, DType::Bf16, DType::I8];
const ROUND: usize = STREAMS * TILE;

/// The same numbers on every platform, from −2 to 2.
fn noise(indices: Range<usize>, seed: u32) -> Vec<f32> {
    let mix = |x: u32| (x ^ (x >> 15)).wrapping_mul(0x85eb_ca6b);
    indices
        .map(|index| mix(mix(mix(seed) ^ index as u32)) as i32 as f32 / (1 << 30) as f32)
        .collect()
}

fn bits<A: Element>(values: &[A]) -> Vec<u64> {
    assert!(values.iter().all(|value| !value.to_f64().is_nan()));
    values.iter().map(|value| value.to_f64().to_bits()).collect()
}

#[derive(Debug, Clone, Copy)]
struct Format {
    heads: Heads,
    dtype: DType,
    bf16_products: bool,
}

fn formats() -> impl Iterator<Item = Format> {
    let types = |heads| TYPES.into_iter().map(move |dtype| (heads, dtype));
    SHAPES.into_iter().flat_map(types).flat_map(|(heads, dtype)| {
        [false, true].map(|bf16_products| Format { heads, dtype, bf16_products })
    })
}

/// A kernel and its cache of one layer.
struct Session {
    kernel: CpuAttention,
    cache: HostCache,
    mask: Mask,
}

impl Session {
    fn new(format: Format, isa: Isa, threads: usize) -> Self {
        let kernel = CpuAttention::new(Cpu::new(threads).unwrap()).with_isa(isa).unwrap();
        let mut kernel = kernel.with_bf16_products(format.bf16_products);
        let shape = CacheShape { layers: 1, heads: format.heads, dtype: format.dtype };
        Self { cache: kernel.cache(shape).unwrap(), kernel, mask: Mask::causal() }
    }

    /// Each node has a sequence of its own in the cache.
    fn plan(&self, tokens: Range<usize>, node: Node) -> Problem {
        let mut plan = Problem::new(self.cache.shape().heads, [(tokens.len(), tokens.end)]);
        plan.sequences[0].id = node.leaves().start + STREAMS * node.leaves().len();
        plan.sequences[0].keys = node.positions(0..tokens.end);
        plan.with_mask(self.mask.clone())
    }

    fn append(&mut self, tokens: Range<usize>, node: Node) -> Problem {
        let plan = self.plan(tokens.clone(), node);
        let Heads { kv, key_dim, value_dim, .. } = plan.heads;
        let [k, v] = [(key_dim, 1), (value_dim, 2)]
            .map(|(dim, seed)| noise(tokens.start * kv * dim..tokens.end * kv * dim, seed));
        let k = Operand::new(&k[..], Layout::packed(kv, key_dim));
        let v = Operand::new(&v[..], Layout::packed(kv, value_dim));
        self.kernel.reserve(&mut self.cache, &plan).unwrap();
        self.kernel.append(&mut self.cache, 0, &plan, k, v).unwrap();
        plan
    }

    fn queries(&self, tokens: Range<usize>) -> (Vec<f32>, Layout) {
        let Heads { query, key_dim, .. } = self.cache.shape().heads;
        let width = query * key_dim;
        (noise(tokens.start * width..tokens.end * width, 3), Layout::packed(query, key_dim))
    }

    fn feed(&mut self, tokens: Range<usize>) -> Vec<u64> {
        let (plan, (q, layout)) = (self.append(tokens.clone(), Node::ROOT), self.queries(tokens));
        let mut values = vec![f32::NAN; plan.rows() * plan.heads.value_dim];
        let (q, out) = (Operand::new(&q[..], layout), Output::new(&mut values[..]));
        self.kernel.attend_cached(&self.cache, 0, &plan, q, out).unwrap();
        bits(&values)
    }

    /// A node's partial result, which must be the same on the cache and on what it exports.
    fn partial<T: Storage<Accumulator = f32>>(
        &mut self,
        tokens: Range<usize>,
        node: Node,
    ) -> Vec<f32> {
        self.append(0..tokens.end, node);
        let (plan, (q, layout)) = (self.plan(tokens.clone(), node), self.queries(tokens));
        let (shape, q) = (self.cache.shape(), Operand::new(&q[..], layout));
        let mut rows = vec![T::default(); shape.exported_len(plan.keys())];
        let mut scales = vec![f32::NAN; shape.exported_scales(plan.keys())];
        let layer = ExportedLayer::<Cpu, T>::within(shape, &mut rows, &mut scales).unwrap();
        self.kernel.export_stored(&self.cache, 0, &plan, layer).unwrap();
        let [k, v] = shape.exported::<Cpu, T>(&rows, &scales).unwrap();

        let dim = shape.heads.value_dim;
        let [mut cached, mut sent] =
            [(); 2].map(|()| vec![f32::NAN; partial_len(plan.rows(), dim)]);
        let out = &mut PartialResult::within(&mut cached[..], dim);
        self.kernel.attend_cached_partial(&self.cache, 0, &plan, q, out).unwrap();
        let out = &mut PartialResult::within(&mut sent[..], dim);
        self.kernel.attend_partial(&plan, q, k, v, out).unwrap();
        assert_eq!(bits(&cached), bits(&sent));
        cached
    }
}

#[test]
fn any_cut_into_feeds_on_any_threads_gives_the_bits_of_one_prefill() {
    for (format, isa) in
        formats().flat_map(|format| Isa::available().into_iter().map(move |isa| (format, isa)))
    {
        for (past, mask) in [
            (0, Mask::causal()),
            (ROUND - 30, Mask::causal()),
            (2 * ROUND + 41, Mask::window(333).with_sinks(5)),
        ] {
            let [mut whole, mut cut] = [1, 3].map(|threads| Session::new(format, isa, threads));
            for session in [&mut whole, &mut cut] {
                session.mask = mask.clone();
                session.append(0..past, Node::ROOT);
            }
            let (mut end, mut actual) = (past, Vec::new());
            for tokens in [1, 2, 17, 3, 5, 1, 1, 1, 16, 9, 7, 1, 1, 4] {
                end += tokens;
                actual.extend(cut.feed(end - tokens..end));
            }
            assert!(actual == whole.feed(past..end), "{format:?} on {isa} after {past}");
        }
    }
}

#[test]
fn nodes_joined_up_the_tree_give_the_bits_of_all_the_keys() {
    for (index, format) in formats().enumerate() {
        let mut session = Session::new(format, Isa::best(), 2);
        // Some nodes hold no keys, and some hold none that the first queries see.
        for tokens in [2 * TILE - 9..2 * TILE + 9, 2 * ROUND + 99..2 * ROUND + 100] {
            let mut partial = |node| match format.dtype {
                DType::F16 => session.partial::<f16>(tokens.clone(), node),
                DType::Bf16 => session.partial::<bf16>(tokens.clone(), node),
                DType::I8 => session.partial::<i8>(tokens.clone(), node),
                _ => session.partial::<f32>(tokens.clone(), node),
            };
            let (dim, cut) = (format.heads.value_dim, 1 + index % (STREAMS - 1));
            let (mut kernel, mut stack) = (CpuAttention::default(), Vec::<(Node, Vec<f32>)>::new());
            for mut node in Node::cover(0..cut).chain(Node::cover(cut..STREAMS)) {
                let mut right = partial(node);
                while let Some(parent) = stack.last().and_then(|(left, _)| left.joined(node)) {
                    let (_, mut left) = stack.pop().unwrap();
                    let [left, mut joined] = [&mut left, &mut right]
                        .map(|side| PartialResult::<Cpu, f32>::within(side, dim));
                    kernel.join_partials(&mut joined, &left).unwrap();
                    node = parent;
                }
                stack.push((node, right));
            }
            let (_, mut root) = stack.pop().unwrap();
            assert!(bits(&root) == bits(&partial(Node::ROOT)), "{format:?} on {tokens:?}");

            let root = PartialResult::<Cpu, f32>::within(&mut root, dim);
            let mut values = vec![f32::NAN; root.values.len()];
            kernel.finish_partial(&root, Output::new(&mut values[..])).unwrap();
            assert!(bits(&values) == session.feed(tokens), "{format:?}");
        }
    }
}

/// Recorded on AVX2. The test also runs on NEON, and on AVX-512 where the CPU has it.
#[test]
fn every_vector_set_gives_the_recorded_bits() {
    for isa in Isa::available().into_iter().filter(|&isa| isa != Isa::Portable) {
        let results = formats().flat_map(|format| {
            let mut session = Session::new(format, isa, 2);
            session.append(0..ROUND + 99, Node::ROOT);
            [99..119, 119..120].map(|new| session.feed(ROUND + new.start..ROUND + new.end)).concat()
        });
        let hash = results
            .fold(0_u64, |hash, bits| (hash.rotate_left(5) ^ bits).wrapping_mul(0x100_0000_01b3));
        assert_eq!(hash, 0x36c4_8723_87f6_d43c, "{isa}");
    }
}

/// Equal keys with the values 0 to 199, under a mask that adds the same to every score.
fn mean_of_three_parts<A: Accumulator>(kernel: &mut CpuAttention, bias: f32) -> [A; 2] {
    let dense = DenseMask::new([1, 1, 1, 200], DenseValues::F32(vec![bias; 200])).unwrap();
    let mut plan =
        Problem::new(Heads::new(1, 1, 1), [(1, 200)]).with_mask(Mask::none().with_dense(dense));
    let (ones, values) = ([A::from_f64(1.0); 200], (0..200).map(|key| A::from_f64(key.into())));
    let values: Vec<_> = values.collect();
    let mut buffers = [[A::from_f64(f64::NAN); 3]; 4];
    let mut parts = buffers.each_mut().map(|buffer| PartialResult::<Cpu, A>::within(buffer, 1));
    for (keys, part) in [0..0, 0..10, 10..70, 70..200].into_iter().zip(&mut parts) {
        plan.sequences[0].keys = keys.clone().into();
        let [q, k, v] =
            [&ones[..], &ones, &values[keys]].map(|rows| Operand::new(rows, Layout::packed(1, 1)));
        kernel.attend_partial::<A, A>(&plan, q, k, v, part).unwrap();
    }
    let [mut all, others @ ..] = parts;
    others.iter().for_each(|other| kernel.join_partials(&mut all, other).unwrap());
    let [mut mean, mut log_sum_exp] = [[A::from_f64(f64::NAN)]; 2];
    kernel.finish_partial(&all, Output::partial(&mut mean[..], &mut log_sum_exp[..])).unwrap();
    [mean[0], log_sum_exp[0]]
}

#[test]
fn partial_results_keep_their_sums_under_a_huge_finite_mask() {
    for mut kernel in kernels(1).into_iter().chain([reference()]) {
        for bias in [0.0, -1e9, f32::MIN] {
            let expected = [99.5, f64::from(bias) + 1.0 + 200_f64.ln()];
            let single = mean_of_three_parts::<f32>(&mut kernel, bias);
            assert_close(&single, &expected.map(|value| value as f32), 1e-5, &kernel);
            assert_close(&mean_of_three_parts::<f64>(&mut kernel, bias), &expected, 1e-12, &kernel);
        }
    }
}

#[test]
fn attending_to_keys_that_were_never_appended_is_an_error() {
    for mut kernel in kernels(1).into_iter().chain([reference()]) {
        let plan = Problem::new(Heads::new(1, 1, 1), [(2, 2)]);
        let shape = CacheShape { layers: 1, heads: plan.heads, dtype: DType::F32 };
        let mut cache = kernel.cache(shape).unwrap();
        kernel.reserve(&mut cache, &plan).unwrap();
        let (q, out) = (Operand::new(&[1.0; 2][..], Layout::packed(1, 1)), &mut [0.0; 2][..]);
        let error = kernel.attend_cached(&cache, 0, &plan, q, Output::new(out)).unwrap_err();
        assert!(error.to_string().contains("keys appended to this layer is 0"), "{error}");
    }
}
