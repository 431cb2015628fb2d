//! Attention alone: N ranks equal one, and send what the formulas say.

use std::time::Duration;

use headspan_attention::{
    Attention, BlockLayout, DenseMask, DenseValues, Heads, Layout, Mask, Operand, Order, Output,
    Positions, Problem, Scales, Storage,
};
use headspan_attention_cpu::{Algorithm, CpuAttention};
use headspan_comm::Comm;
use headspan_comm_shm::ShmComm;
use headspan_parallel::{Call, Error, GridShape, Shares, Split, SplitAttention, Strategy};
use headspan_tensor::{Cpu, DType, Element, bf16};
use proptest::prelude::{ProptestConfig, any, prop, prop_compose, prop_oneof, proptest};
use proptest::strategy::{Just, Strategy as _};

fn on_ranks<R: Send>(ranks: usize, work: impl Fn(ShmComm) -> R + Sync) -> Vec<R> {
    headspan_comm_shm::run(ranks, Duration::from_secs(120), work)
}

/// A number in −1..1 that depends on nothing but its coordinates, so that each rank can make its
/// own shard. Multiples of 1/64 are exact in every type.
fn noise(coordinates: [usize; 5]) -> f64 {
    let hash = coordinates.iter().fold(0_u64, |hash, &coordinate| {
        let hash = (hash ^ coordinate as u64).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        hash ^ hash >> 29
    });
    (hash >> 57) as f64 / 64.0 - 1.0
}

/// One of Q, K and V (0, 1 and 2) for a shard, with NaN wherever its layout leaves room.
struct Tensor<T> {
    values: Vec<T>,
    layout: Layout,
    scales: Vec<f32>,
    scales_layout: Layout,
    per_row: usize,
}

impl<T: Storage> Tensor<T> {
    fn new(shard: &Problem, which: usize, order: Order) -> Self {
        let Heads { query, kv, key_dim, value_dim } = shard.heads;
        let (heads, dim) = [(query, key_dim), (kv, key_dim), (kv, value_dim)][which];
        let first_head = shard.first_head / if which == 0 { 1 } else { shard.heads.group().max(1) };
        let parts: Vec<_> = shard
            .placed()
            .map(
                |(part, queries, keys)| {
                    if which == 0 { (part.queries, queries) } else { (part.keys, keys) }
                },
            )
            .collect();
        let longest = parts.iter().map(|(_, rows)| rows.len).max().unwrap_or(0);
        let fill = |width, value: &dyn Fn([usize; 5]) -> f64| {
            let layout = match order {
                Order::TokenMajor => Layout::packed(heads, width),
                Order::HeadMajor => Layout::batched(heads, longest, width),
            };
            let mut values = vec![f64::NAN; parts.len() * heads * longest * width];
            for &(positions, rows) in &parts {
                for (head, token) in pairs(heads, rows.len) {
                    let at = |column| {
                        [which, rows.sequence, first_head + head, positions.at(token), column]
                    };
                    let row = &mut values[layout.offset(rows, head, token)..][..width];
                    row.iter_mut().enumerate().for_each(|(column, to)| *to = value(at(column)));
                }
            }
            (values, layout)
        };
        let (unit, per_row) = match T::DTYPE {
            DType::I8 if dim == 32 => (64.0, 2),
            DType::I8 => (64.0, 1),
            _ => (1.0, 0),
        };
        let (values, layout) = fill(dim, &|at| unit * noise(at));
        let (scales, scales_layout) = fill(per_row, &|at| (2.0 + noise(at)) / 128.0);
        Self {
            values: converted(values),
            layout,
            scales: converted(scales),
            scales_layout,
            per_row,
        }
    }

    fn operand(&self) -> Operand<'_, Cpu, T> {
        let (layout, per_row) = (self.scales_layout, self.per_row);
        let scales = (per_row > 0).then_some(Scales { values: &self.scales[..], layout, per_row });
        Operand { values: &self.values[..], layout: self.layout, scales }
    }
}

fn converted<From: Element, To: Element>(values: Vec<From>) -> Vec<To> {
    values.into_iter().map(|value| To::from_f64(value.to_f64())).collect()
}

fn pairs(first: usize, second: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..first).flat_map(move |a| (0..second).map(move |b| (a, b)))
}

/// Makes a shard's operands, lets `compute` fill a result, and returns its rows in the order of
/// sequence, head and token, each with its log-sum-exp last.
fn rows<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
    shard: &Problem,
    order: Order,
    compute: impl FnOnce(Call<'_, Cpu, Q, K>),
) -> Vec<Vec<f64>> {
    let (q, [k, v]) =
        (Tensor::new(shard, 0, order), [1, 2].map(|which| Tensor::new(shard, which, order)));
    let (heads, dim) = (shard.heads.query, shard.heads.value_dim);
    let [mut values, mut logs] =
        [dim, 1].map(|width| converted(vec![f64::NAN; shard.rows() * width]));
    let out = Output::partial(&mut values[..], &mut logs[..]).in_order(order);
    compute(Call { q: q.operand(), k: k.operand(), v: v.operand(), out });
    let rows = shard.placed().flat_map(|(_, queries, _)| {
        pairs(heads, queries.len).map(move |(head, token)| order.row(queries, heads, head, token))
    });
    rows.map(|row| converted([&values[row * dim..][..dim], &logs[row..=row]].concat())).collect()
}

#[derive(Debug, Clone)]
struct Setup {
    problem: Problem,
    ranks: usize,
    split: Split,
    algorithm: Algorithm,
    order: Order,
}

impl Setup {
    fn new(problem: Problem, ranks: usize, strategy: Strategy) -> Self {
        let (algorithm, order) = Default::default();
        Self { problem, ranks, split: Split::new(strategy), algorithm, order }
    }

    fn kernel(&self) -> CpuAttention {
        CpuAttention::new(Cpu::single_threaded()).with_algorithm(self.algorithm)
    }

    fn plan<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &self,
        comm: &ShmComm,
    ) -> SplitAttention<Cpu, CpuAttention, ShmComm, Q, K> {
        SplitAttention::new(self.kernel(), comm, &self.problem, &self.split).unwrap()
    }

    /// The kernel alone.
    fn unsplit<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(&self) -> Vec<Vec<f64>> {
        rows::<Q, K>(&self.problem, self.order, |Call { q, k, v, out }| {
            self.kernel().attend(&self.problem, q, k, v, out).unwrap();
        })
    }

    /// The rows on the root, and none elsewhere.
    fn rooted<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &self,
        comm: &ShmComm,
        attention: &mut SplitAttention<Cpu, CpuAttention, ShmComm, Q, K>,
    ) -> Vec<Vec<f64>> {
        if comm.rank() == 0 {
            return rows(&self.problem, self.order, |call| {
                attention.attend_from_root(Some(call)).unwrap()
            });
        }
        attention.attend_from_root(None).unwrap();
        Vec::new()
    }

    /// From the root twice, and from shards, all with the same bits; and those are the bits of one
    /// rank, or within `tolerance` of them where spans are merged.
    fn check<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(&self, tolerance: f64) {
        let results = on_ranks(self.ranks, |comm| {
            let mut attention = self.plan::<Q, K>(&comm);
            let gathered = self.rooted(&comm, &mut attention);
            let shard = attention.shard().clone();
            let own = rows(&shard, self.order, |call| attention.attend_sharded(call).unwrap());
            assert_eq!(gathered, self.rooted(&comm, &mut attention));
            (gathered, shard, own, attention.partition().shape().spans)
        });
        let (gathered, .., spans) = &results[0];
        let tolerance = if *spans == 1 { 0.0 } else { tolerance };
        let expected = self.unsplit::<Q, K>();
        assert_eq!(gathered.len(), expected.len());
        for (&actual, &expected) in gathered.iter().flatten().zip(expected.iter().flatten()) {
            assert!(
                actual == expected || (actual - expected).abs() <= tolerance,
                "{actual} is not {expected}"
            );
        }

        let mut put_together = vec![Vec::<f64>::new(); gathered.len()];
        for (_, shard, own, _) in &results {
            let places = shard.sequences.iter().zip(self.problem.placed()).flat_map(
                |(part, (_, queries, _))| {
                    pairs(shard.heads.query, part.queries.len()).map(move |(head, token)| {
                        let (head, token) = (shard.first_head + head, part.queries.at(token));
                        Order::HeadMajor.row(queries, self.problem.heads.query, head, token)
                    })
                },
            );
            places.zip(own).for_each(|(place, row)| put_together[place].extend(row));
        }
        assert_eq!(&put_together, gathered);
    }

    fn check_in_four_types(&self) {
        self.check::<f64, f64>(1e-12);
        self.check::<f32, f32>(1e-5);
        self.check::<bf16, bf16>(1e-5);
        self.check::<f32, i8>(1e-5);
    }

    /// The bytes that all ranks together send in f32, from shards and from the root.
    fn traffic(&self) -> [usize; 2] {
        let sent = on_ranks(self.ranks, |comm| {
            let mut attention = self.plan::<f32, f32>(&comm);
            let (shard, before) = (attention.shard().clone(), comm.bytes_sent());
            rows(&shard, self.order, |call| attention.attend_sharded(call).unwrap());
            let between = comm.bytes_sent();
            self.rooted(&comm, &mut attention);
            [between - before, comm.bytes_sent() - between]
        });
        [0, 1].map(|which| sent.iter().map(|bytes| bytes[which] as usize).sum())
    }
}

const MOST_TOKENS: usize = 150;

fn mask(kind: usize, problem: &Problem) -> Mask {
    let dense = |[batch, heads]: [usize; 2], values: &dyn Fn(Vec<f64>) -> DenseValues| {
        let shape = [batch, heads, MOST_TOKENS, MOST_TOKENS];
        let draws = (0..shape.iter().product()).map(|index| noise([3, 0, 0, 0, index]));
        DenseMask::new(shape, values(draws.collect())).unwrap()
    };
    let blocks = BlockLayout::empty(24, MOST_TOKENS, MOST_TOKENS).unwrap();
    match kind {
        0 => Mask::none(),
        1 => Mask::causal(),
        2 => Mask::window(21),
        3 => Mask::window(5).with_sinks(3),
        4 => Mask::none().with_blocks(blocks.strided(3)),
        5 => Mask::causal().with_dense(dense([problem.sequences.len(), 1], &|draws| {
            DenseValues::Boolean(draws.into_iter().map(|draw| draw > 0.0).collect())
        })),
        _ => Mask::none().with_dense(dense([1, problem.heads.query], &DenseValues::F64)),
    }
}

fn tokens() -> impl proptest::strategy::Strategy<Value = usize> {
    prop_oneof![0..4_usize, 15..18_usize, 0..=MOST_TOKENS]
}

prop_compose! {
    fn problems()(
        (kv, group) in (1..=4_usize, 1..=3_usize),
        (key_dim, value_dim) in prop_oneof![(1..20_usize, 1..20_usize), Just((32, 5)), Just((3, 32))],
        lengths in prop::collection::vec((tokens(), tokens()), 1..=3),
        mask_kind in 0..7_usize,
    ) -> Problem {
        let problem = Problem::new(Heads { query: kv * group, kv, key_dim, value_dim }, lengths);
        let mask = mask(mask_kind, &problem);
        problem.with_mask(mask)
    }
}

prop_compose! {
    fn setups(strategy: Strategy)(ranks in 1..=8_usize)(
        problem in problems(),
        ranks in Just(ranks),
        weights in prop::option::of(prop::collection::vec(0..4_u8, ranks)),
        spans in prop::sample::select(Vec::from_iter((1..=ranks).filter(|spans| ranks % spans == 0))),
        algorithm in prop::sample::select(Algorithm::ALL),
        order in any::<bool>().prop_map(|by_head| if by_head { Order::HeadMajor } else { Order::TokenMajor }),
    ) -> Setup {
        let mut split = Split::new(strategy);
        split.grid = (strategy == Strategy::Hybrid).then_some(GridShape { heads: ranks / spans, spans });
        split.shares = weights.and_then(|weights| Shares::new(converted::<u8, f64>(weights)).ok());
        Setup { problem, ranks, split, algorithm, order }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn rows_has_the_bits_of_one_rank(setup in setups(Strategy::Rows)) {
        setup.check_in_four_types();
    }

    #[test]
    fn headwise_has_the_bits_of_one_rank(setup in setups(Strategy::Headwise)) {
        setup.check_in_four_types();
    }

    #[test]
    fn sequence_agrees_with_one_rank(setup in setups(Strategy::Sequence)) {
        setup.check_in_four_types();
    }

    #[test]
    fn hybrid_agrees_with_one_rank(setup in setups(Strategy::Hybrid)) {
        setup.check_in_four_types();
    }
}

const STRATEGIES: [Strategy; 5] =
    [Strategy::Auto, Strategy::Rows, Strategy::Headwise, Strategy::Sequence, Strategy::Hybrid];

#[test]
fn counts_that_divide_by_nothing_equal_one_rank() {
    for (heads, kv, lengths, ranks) in [
        (2, 1, (7, 7), 2),
        (2, 1, (2, 2), 4),
        (2, 1, (1, 3), 4),
        (16, 8, (40, 40), 3),
        (16, 8, (40, 40), 5),
        (8, 2, (40, 40), 4),
        // Long enough for a kernel to split the keys of a decode step.
        (7, 1, (3, 5000), 3),
    ] {
        let problem = Problem::new(Heads::new(heads, kv, 8), [lengths]).with_mask(Mask::causal());
        for strategy in STRATEGIES {
            Setup::new(problem.clone(), ranks, strategy).check::<f32, f32>(1e-5);
        }
    }
}

#[test]
fn one_communicator_serves_three_heads_and_then_five() {
    for strategy in STRATEGIES {
        let setups = [3, 5].map(|heads| {
            Setup::new(Problem::new(Heads::new(heads, heads, 4), [(9, 9)]), 4, strategy)
        });
        let results = on_ranks(4, |comm| {
            setups.each_ref().map(|setup| setup.rooted(&comm, &mut setup.plan::<f64, f64>(&comm)))
        });
        for (setup, result) in setups.iter().zip(&results[0]) {
            // Nine tokens all fall to the first span, so nothing is rounded.
            assert_eq!(*result, setup.unsplit::<f64, f64>());
        }
    }
}

#[test]
fn the_error_against_f64_does_not_grow_with_the_ranks() {
    // The first passes keys round the ring, and the second sends its queries.
    for (queries, strategy) in
        [(512, Strategy::Sequence), (16, Strategy::Sequence), (512, Strategy::Hybrid)]
    {
        let problem =
            Problem::new(Heads::new(4, 2, 16), [(queries, 512)]).with_mask(Mask::causal());
        let exact = Setup::new(problem.clone(), 1, strategy).unsplit::<f64, f64>();
        let error = |ranks| {
            let setup = Setup::new(problem.clone(), ranks, strategy);
            let result =
                on_ranks(ranks, |comm| setup.rooted(&comm, &mut setup.plan::<f32, f32>(&comm)));
            let values =
                result[0].iter().zip(&exact).flat_map(|(row, exact)| row.iter().zip(&exact[..16]));
            values.map(|(actual, exact)| (actual - exact).powi(2)).sum::<f64>().sqrt()
        };
        let errors = Vec::from_iter((1..=8).map(error));
        assert!(errors.iter().all(|&error| error < 1.5 * errors[0]), "{strategy}: {errors:?}");
    }
}

#[test]
fn traffic_follows_the_formulas() {
    const RANKS: usize = 4;
    let heads = Heads { query: 8, kv: 4, key_dim: 6, value_dim: 10 };
    let traffic = |strategy, queries, keys| {
        Setup::new(Problem::new(heads, [(queries, keys)]), RANKS, strategy).traffic()
    };
    // In bytes: Q, K with V, and the result with its log-sum-exp.
    let q = |queries: usize| 4 * queries * heads.query * heads.key_dim;
    let kv = |keys: usize| 4 * keys * heads.kv * (heads.key_dim + heads.value_dim);
    let result = |queries: usize| 4 * queries * heads.query * (heads.value_dim + 1);
    let off_root = |bytes: usize| bytes * (RANKS - 1) / RANKS;

    let rows = (RANKS - 1) * kv(128) + off_root(q(128) + result(128));
    assert_eq!(traffic(Strategy::Rows, 128, 128), [0, rows]);
    let shards = off_root(q(128) + kv(128) + result(128));
    for (strategy, spans) in
        [(Strategy::Headwise, 1), (Strategy::Hybrid, 2), (Strategy::Sequence, 4)]
    {
        let ring = (spans - 1) * kv(128);
        assert_eq!(traffic(strategy, 128, 128), [ring, ring + shards], "{strategy}");
        for keys in [100, 1000] {
            // A partial result has a maximum and a sum in place of the log-sum-exp.
            let decode = (spans - 1) * (q(1) + result(1) + 4 * heads.query);
            assert_eq!(traffic(strategy, 1, keys)[0], decode, "{strategy}");
        }
    }
}

#[test]
fn causal_work_follows_the_shares() {
    let problem = Problem::new(Heads::new(1, 1, 1), [(4096, 4096)]).with_mask(Mask::causal());
    let keys_seen =
        |queries: Positions| (0..queries.len()).map(|index| queries.at(index) + 1).sum::<usize>();
    for strategy in [Strategy::Rows, Strategy::Sequence] {
        let mut setup = Setup::new(problem.clone(), 3, strategy);
        setup.split.shares = "2,1,1".parse().ok();
        let work = on_ranks(3, |comm| {
            keys_seen(setup.plan::<f32, f32>(&comm).shard().sequences[0].queries)
        });
        for (work, share) in work.into_iter().zip([0.5, 0.25, 0.25]) {
            let actual = work as f64 / keys_seen((0..4096).into()) as f64;
            assert!((actual - share).abs() < 0.01, "{strategy}: {actual} for {share}");
        }
    }
}

#[test]
fn a_wrong_call_is_an_error_on_every_rank() {
    let setup = Setup::new(Problem::new(Heads::new(2, 2, 4), [(40, 40)]), 3, Strategy::Rows);
    let errors =
        on_ranks(3, |comm| setup.plan::<f32, f32>(&comm).attend_from_root(None).unwrap_err());
    assert!(
        matches!(errors[..], [Error::NotOnRoot { rank: 0 }, Error::Comm(_), Error::Comm(_)]),
        "{errors:?}"
    );

    let short = Problem::new(setup.problem.heads, [(40, 39)]);
    on_ranks(1, |comm| {
        rows::<f32, f32>(&short, Order::TokenMajor, |call| {
            let error = setup.plan(&comm).attend_from_root(Some(call)).unwrap_err();
            assert_eq!(error.to_string(), "k holds 312 elements, but 320 are needed");
        })
    });
}

#[test]
fn a_huge_finite_mask_on_every_key_changes_nothing() {
    const KEYS: usize = 200;
    for bias in [-1e9, f32::MIN] {
        let values = DenseValues::F32(vec![bias; KEYS]);
        let mask = Mask::none().with_dense(DenseMask::new([1, 1, 1, KEYS], values).unwrap());
        let problem = Problem::new(Heads::new(1, 1, 1), [(1, KEYS)]).with_mask(mask);
        let (q, k, v) = ([1.0], [1.0; KEYS], Vec::from_iter((0..KEYS).map(|key| key as f32)));
        let means = on_ranks(3, |comm| {
            let mut mean = [f32::NAN];
            let [q, k, v] = [&q[..], &k, &v].map(|rows| Operand::new(rows, Layout::packed(1, 1)));
            let call =
                (comm.rank() == 0).then(|| Call { q, k, v, out: Output::new(&mut mean[..]) });
            let setup = Setup::new(problem.clone(), 3, Strategy::Sequence);
            setup.plan::<f32, f32>(&comm).attend_from_root(call).unwrap();
            mean[0]
        });
        assert_eq!(means[0], 99.5, "{bias}");
    }
}
