//! Each rung equals the reference; split then merge equals unsplit; bits repeat.

use headspan_attention::*;
use headspan_attention_cuda::CudaAttention;
use headspan_tensor::{Device, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Answer, Inputs, assert_close, gpu, random, rungs, widened};

/// The masks that the fast kernels take come first.
const FAST_MASKS: usize = 6;
const MASKS: usize = 13;

fn mask(kind: usize, problem: &Problem, seed: usize) -> Mask {
    let most = |len: fn(&Sequence) -> usize| problem.sequences.iter().map(len).max().unwrap_or(0);
    let (queries, keys) = (most(|each| each.total_queries), most(|each| each.total_keys));
    let (batch, heads) = (problem.sequences.len(), problem.first_head + problem.heads.query);
    let dense = |shape: [usize; 4], values: &dyn Fn(Vec<f64>) -> DenseValues| {
        DenseMask::new(shape, values(random(shape.iter().product(), seed as u64))).unwrap()
    };
    let bias = |x: f64| if x < -1.0 { f64::NEG_INFINITY } else { x };
    let blocks = BlockLayout::empty([1, 5, 16, 64][seed % 4], queries, keys).unwrap();
    let key_lengths = problem.sequences.iter().map(|each| each.total_keys * (seed % 5) / 4);
    match kind {
        0 => Mask::none(),
        1 => Mask::causal(),
        2 => Mask::window(1 + seed % 200),
        3 => Mask::around(seed % 150, seed % 23),
        4 => Mask::causal().with_top_left(),
        5 => Mask::around([usize::MAX, 70][seed % 2], seed % 3).with_key_lengths(key_lengths),
        6 => Mask::none().with_alibi((1..=heads).map(|head| 0.05 / head as f64)),
        7 => Mask::window(1 + seed % 40).with_sinks(seed % 7 * 25),
        8 => Mask::none().with_blocks(blocks.local(1).global(1)),
        9 => Mask::causal().with_blocks(blocks.strided(3)),
        10 => Mask::none().with_dense(dense([batch, heads, queries, keys], &|numbers| {
            DenseValues::Boolean(numbers.iter().map(|&x| x > 0.0).collect())
        })),
        11 => Mask::causal().with_dense(dense([batch, 1, 1, keys], &|numbers| {
            DenseValues::F64(numbers.into_iter().map(bias).collect())
        })),
        _ => Mask::none().with_dense(dense([1, heads, queries, keys], &|numbers| {
            DenseValues::F32(numbers.into_iter().map(|x| bias(x) as f32).collect())
        })),
    }
}

/// Whole, one unbroken part, or a share of an interleaved split.
fn positions(total: usize) -> impl Strategy<Value = Positions> {
    prop_oneof![
        2 => Just(Positions::from(0..total)),
        1 => (0..=total / 2, total / 2..=total).prop_map(|(start, end)| (start..end).into()),
        1 => (1..40_usize, 0..2_usize).prop_map(move |(run, rank)| {
            Positions::interleaved(0..total, 2 * run, rank * run..(rank + 1) * run)
        }),
    ]
}

/// Lengths fall around the edges of warps, tiles and splits.
fn problems(
    dims: impl Strategy<Value = (usize, usize)>,
    masks: usize,
) -> impl Strategy<Value = Problem> {
    let queries = select(&[0, 1, 1, 1, 2, 15, 17, 33, 64, 127, 129, 260][..]);
    let keys = select(&[0, 1, 7, 31, 33, 63, 64, 65, 127, 128, 129, 257, 400][..]);
    let sequence = (queries, keys).prop_flat_map(|(total_queries, total_keys)| {
        (positions(total_queries), positions(total_keys)).prop_map(move |(queries, keys)| {
            Sequence { id: 0, total_queries, total_keys, queries, keys }
        })
    });
    let heads = select(&[(1, 1), (2, 2), (2, 1), (3, 1), (4, 2)][..]);
    (prop::collection::vec(sequence, 1..=3), heads, dims, 0..masks, 0..1000_usize).prop_map(
        move |(sequences, (query, kv), (key_dim, value_dim), kind, seed)| {
            let mut problem = Problem::new(Heads { query, kv, key_dim, value_dim }, []);
            let numbered = sequences.into_iter().enumerate();
            problem.sequences.extend(numbered.map(|(id, sequence)| Sequence { id, ..sequence }));
            problem.first_head = seed % 2;
            problem.mask = mask(kind, &problem, seed);
            problem.softcap = (masks > FAST_MASKS && seed % 3 == 0).then_some(1.5);
            problem
        },
    )
}

fn any_problem() -> impl Strategy<Value = Problem> {
    let dim = || select(&[1, 3, 8, 17, 32, 33, 130][..]);
    problems((dim(), dim()), MASKS)
}

fn fast_problem() -> impl Strategy<Value = Problem> {
    problems(select(&[(64, 64), (128, 128)][..]), FAST_MASKS)
}

fn orders() -> impl Strategy<Value = Order> {
    select(&[Order::TokenMajor, Order::HeadMajor][..])
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(24, |cases| cases.parse().unwrap()),
        max_shrink_iters: 20,
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    #[ignore = "needs a GPU"]
    fn any_type_width_and_mask_equals_the_reference(
        problem in any_problem(), order in orders(), types in 0..4, seed in 0..1000_u64,
    ) {
        match types {
            0 => Inputs::<f64, f64>::new(&problem, order, seed).check(0),
            1 => Inputs::<f32, f32>::new(&problem, order, seed).check(1),
            2 => Inputs::<f16, f16>::new(&problem, order, seed).check(0),
            _ => Inputs::<f32, bf16>::new(&problem, order, seed).check(0),
        };
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn each_fast_rung_equals_the_reference(
        problem in fast_problem(), order in orders(), types in 0..3, seed in 0..1000_u64,
    ) {
        match types {
            0 => Inputs::<bf16, bf16>::new(&problem, order, seed).check(0),
            1 => Inputs::<f16, f16>::new(&problem, order, seed).check(0),
            _ => Inputs::<f32, bf16>::new(&problem, order, seed).check(seed as usize % 2),
        };
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn merging_on_the_device_equals_merging_on_the_host(
        rows in 0..9_usize, width in select(&[1, 33, 128, 300][..]), seed in 0..1000_u64,
    ) {
        let side = |seed| {
            let (mut values, mut logs) = (random::<f32>(rows * width, seed), random::<f32>(rows, !seed));
            for (row, log) in values.chunks_mut(width).zip(&mut logs) {
                *log *= 30.0;
                if row[0] > 0.5 {
                    *log = f32::NEG_INFINITY;
                    row.fill(0.0);
                }
            }
            [values, logs]
        };
        let ([mut values, mut logs], others, gpu) = (side(seed), side(seed + 1), gpu());
        let [mut a, mut b, c, d] = [&values, &logs, &others[0], &others[1]].map(|x| gpu.buffer(x).unwrap());
        CudaAttention::new(gpu.clone()).unwrap().merge::<f32>(&mut a, &mut b, &c, &d).unwrap();
        merge(&mut values, &mut logs, &others[0], &others[1]).unwrap();
        for (actual, expected) in [(a, values), (b, logs)] {
            assert_close(&widened(&gpu.to_vec::<f32>(&actual).unwrap()), &widened(&expected), 1e-5, &seed);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn results_repeat_bit_for_bit() {
    let problem =
        Problem::new(Heads::new(2, 1, 64), [(1, 700), (40, 1100)]).with_mask(Mask::causal());
    let inputs = Inputs::<bf16, bf16>::new(&problem, Order::TokenMajor, 0);
    for (rung, mut kernel) in rungs() {
        let [first, second]: [Answer; 2] = [(); 2].map(|()| inputs.answer(&mut kernel));
        assert!(first == second && kernel.last_rungs().contains(&rung), "{rung}");
    }
}
