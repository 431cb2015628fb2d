//! Fast equals serial; split then merge equals unsplit; bits do not depend on threads or neighbours.

use headspan_attention_cpu::*;
use headspan_tensor::Element;
use ndarray::{Array4, Ix4, s};
use proptest::prelude::*;
use proptest::sample::select;

use crate::{assert_close, kernels, random, reference, rounding_kernels};

#[derive(Debug, Clone)]
struct Case {
    /// Each sequence's queries and keys.
    lengths: Vec<(usize, usize)>,
    kv_heads: usize,
    group: usize,
    dims: (usize, usize),
    mask: usize,
    seed: u64,
}

const MASKS: usize = 12;

/// CI repeats these tests on an emulated Arm CPU, where the largest case would take minutes.
const MAYBE_EMULATED: bool = !cfg!(target_arch = "x86_64");

impl Case {
    fn tokens(&self) -> (usize, usize) {
        self.lengths.iter().fold((0, 0), |most, &(q, k)| (most.0.max(q), most.1.max(k)))
    }

    fn products(&self) -> usize {
        let scores: usize = self.lengths.iter().map(|(queries, keys)| queries * keys).sum();
        scores * self.kv_heads * self.group * (self.dims.0 + self.dims.1)
    }

    fn options(&self) -> Options {
        let ((queries, keys), seed) = (self.tokens(), self.seed as usize % 1000);
        let blocks = BlockLayout::empty([1, 5, 16, 64][seed % 4], queries, keys).unwrap();
        let dense = |shape: [usize; 4], values: &dyn Fn(Vec<f64>) -> DenseValues| {
            let numbers = random::<f64, _>(shape, self.seed).into_raw_vec_and_offset().0;
            DenseMask::new(shape, values(numbers)).unwrap()
        };
        let boolean =
            |numbers: Vec<f64>| DenseValues::Boolean(numbers.iter().map(|&x| x > 0.0).collect());
        let additive = |numbers: Vec<f64>| {
            DenseValues::F32(
                numbers
                    .iter()
                    .map(|&x| if x < -1.0 { f32::NEG_INFINITY } else { x as f32 })
                    .collect(),
            )
        };
        let (batch, heads) = (self.lengths.len(), self.kv_heads * self.group);
        let slopes = (1..=heads).map(|head| 0.1 / head as f64);
        let key_lengths = self.lengths.iter().map(|&(_, keys)| keys - keys * (seed % 5) / 4);
        let mask = match self.mask {
            0 => Mask::none(),
            1 => Mask::causal(),
            2 => Mask::window(1 + seed % 200),
            3 => Mask::window(1 + seed % 40).with_sinks(seed % 7 * 25),
            4 => Mask::none().with_blocks(blocks.local(1).global(1)),
            5 => Mask::causal().with_blocks(blocks.strided(3)),
            6 => Mask::none().with_dense(dense([batch, heads, queries, keys], &boolean)),
            7 => Mask::causal().with_dense(dense([batch, 1, 1, keys], &boolean)),
            8 => Mask::none().with_dense(dense([1, heads, queries, keys], &additive)),
            9 => Mask::around(seed % 150, seed % 23).with_sinks(seed % 2).with_alibi(slopes),
            10 => Mask::causal().with_top_left().with_dense(dense([batch, 1, 1, keys], &additive)),
            _ => Mask::around([usize::MAX, 70][seed % 2], seed % 3).with_key_lengths(key_lengths),
        };
        let mut options = Options::new(mask).with_lengths(self.lengths.clone());
        options.softcap = (self.mask >= 10).then_some([0.5, 3.0, 5e4][seed % 3]);
        options
    }

    /// Q, K and V, with NaN past each sequence's end.
    fn arrays<T: Element>(&self) -> [Array4<T>; 3] {
        let (batch, (queries, keys)) = (self.lengths.len(), self.tokens());
        let mut q = random((batch, self.kv_heads * self.group, queries, self.dims.0), self.seed);
        let mut k = random((batch, self.kv_heads, keys, self.dims.0), self.seed ^ 1);
        let mut v = random((batch, self.kv_heads, keys, self.dims.1), self.seed ^ 2);
        for (index, &(queries, keys)) in self.lengths.iter().enumerate() {
            for (array, used) in [(&mut q, queries), (&mut k, keys), (&mut v, keys)] {
                array.slice_mut(s![index, .., used.., ..]).fill(T::from_f64(f64::NAN));
            }
        }
        [q, k, v]
    }
}

/// Lengths fall around the edges of lanes, stripes, tiles and splits.
fn cases() -> impl Strategy<Value = Case> {
    let queries =
        select(&[0, 1, 1, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 23, 24, 25, 47, 48, 49, 97][..]);
    let keys =
        select(&[0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 127, 128, 129, 257, 513, 1023, 1024, 1025][..]);
    let dim = || select(&[1, 3, 4, 8, 15, 16, 17, 32, 64, 72, 128, 130][..]);
    let lengths = prop::collection::vec((queries, keys), 1..=2);
    (lengths, 1..=2_usize, select(&[1, 1, 2, 2, 3, 4, 7][..]), (dim(), dim()), any::<u64>())
        .prop_map(|(lengths, kv_heads, group, dims, seed)| Case {
            lengths,
            kv_heads,
            group,
            dims,
            mask: 0,
            seed,
        })
        .prop_filter("too slow to emulate", |case| !MAYBE_EMULATED || case.products() < 3 << 20)
}

fn assert_equals_reference<'a, Q: Stored, K: Stored<Accumulator = Q::Accumulator>>(
    q: &'a Array4<Q>,
    [k, v]: [Input<'a, K, Ix4>; 2],
    options: &Options,
    tolerance: f64,
) -> Array4<Q::Accumulator> {
    let expected = reference().compute_partial(q, k.clone(), v.clone(), options).unwrap();
    for mut kernel in kernels(2) {
        let actual = kernel.compute_partial(q, k.clone(), v.clone(), options).unwrap();
        assert_close(&actual.values, &expected.values, tolerance, &kernel);
        assert_close(&actual.log_sum_exp, &expected.log_sum_exp, tolerance, &kernel);
    }
    expected.values
}

fn check_floats<T: Stored>(case: &Case, tolerance: f64) -> Array4<T::Accumulator> {
    let [q, k, v] = case.arrays::<T>();
    assert_equals_reference(&q, [(&k).into(), (&v).into()], &case.options(), tolerance)
}

/// Few cases, since each runs every mask.
fn config() -> ProptestConfig {
    let cases = if MAYBE_EMULATED { 5 } else { 24 };
    ProptestConfig { cases, max_shrink_iters: 50, failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn f64_equals_the_reference(case in cases()) {
        (0..MASKS).for_each(|mask| _ = check_floats::<f64>(&Case { mask, ..case.clone() }, 1e-12));
    }

    /// On the values as stored, every narrow type is as accurate as f32. The second bound is what
    /// rounding inputs of unit scale to that type costs.
    #[test]
    fn f32_and_narrow_types_equal_the_reference(case in cases()) {
        for case in (0..MASKS).map(|mask| Case { mask, ..case.clone() }) {
            let exact = check_floats::<f32>(&case, 1e-5);
            assert_close(&check_floats::<f16>(&case, 1e-5), &exact, 4e-3, &"f16");
            assert_close(&check_floats::<bf16>(&case, 1e-5), &exact, 3e-2, &"bf16");

            let [q, k, v] = case.arrays::<f32>();
            let quantised = [quantise(k.view()), quantise(v.view())];
            let data = quantised.each_ref().map(|(bytes, scales)| Input::int8(bytes.view(), scales.view()));
            assert_close(&assert_equals_reference(&q, data, &case.options(), 1e-5), &exact, 5e-2, &"int8");
        }
    }

    /// With inputs that are bf16 already, and a scale that keeps them so, only the weights are
    /// rounded: each by at most 2⁻⁸ of itself, beside values under 1.74.
    #[test]
    fn bf16_products_round_only_their_factors(case in cases()) {
        for case in (0..MASKS).map(|mask| Case { mask, ..case.clone() }) {
            let ([q, k, v], options) = (case.arrays::<bf16>(), case.options().with_scale(0.125));
            let expected = reference().compute_partial(&q, &k, &v, &options).unwrap();
            for mut kernel in rounding_kernels(2) {
                let actual = kernel.compute_partial(&q, &k, &v, &options).unwrap();
                assert_close(&actual.values, &expected.values, 1.74 / 256.0, &kernel);
                assert_close(&actual.log_sum_exp, &expected.log_sum_exp, 1e-5, &kernel);
            }
        }
    }

    #[test]
    fn split_then_merge_equals_unsplit(case in cases(), mask in 0..MASKS, cut in 0.0..=1.0) {
        let case = Case { mask, lengths: case.lengths[..1].to_vec(), ..case };
        let ([q, k, v], (queries, keys)) = (case.arrays::<f32>(), case.tokens());
        let cut = (cut * keys as f64) as usize;
        for mut kernel in kernels(1) {
            let mut on = |part: std::ops::Range<usize>| {
                let options = case.options().with_key_part(part.start, keys).with_lengths([(queries, part.len())]);
                let part = s![.., .., part, ..];
                kernel.compute_partial(&q, k.slice(part), v.slice(part), &options).unwrap()
            };
            let (mut merged, whole) = (on(0..cut), on(0..keys));
            merged.merge(&on(cut..keys)).unwrap();
            assert_close(&merged.values, &whole.values, 1e-5, &kernel);
            assert_close(&merged.log_sum_exp, &whole.log_sum_exp, 1e-5, &kernel);
        }
    }

    #[test]
    fn bits_do_not_depend_on_the_thread_count(case in cases(), mask in 0..MASKS, threads in 2..8_usize) {
        let case = Case { mask, ..case };
        let [q, k, v] = case.arrays::<f32>();
        let all = |threads| kernels(threads).into_iter().chain(rounding_kernels(threads));
        for (one, many) in all(1).zip(all(threads)) {
            let [one, many] = [one, many].map(|mut kernel| {
                let result = kernel.compute_partial(&q, &k, &v, &case.options()).unwrap();
                (result.values.mapv(f32::to_bits), result.log_sum_exp.mapv(f32::to_bits))
            });
            prop_assert_eq!(one, many);
        }
    }
}
