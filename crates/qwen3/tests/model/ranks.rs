//! N ranks equal one, and send and hold what the strategies page says.

use headspan_attention::HostCache;
use headspan_attention_cpu::Algorithm;
use headspan_comm::Comm;
use headspan_ops::{Activations, CpuOps, WeightFormat};
use headspan_parallel::{Partition, Shares, Split, Strategy, Work};
use headspan_qwen3::{Checkpoint, Config, Feed, Prediction, Readout, weight_bytes};
use headspan_tensor::{Cpu, DType};
use proptest::prelude::*;
use proptest::sample::select;

use crate::{Fixture, Model, Setup, all_logits, assert_close};

fn on(ranks: usize, strategy: Strategy) -> Setup {
    Setup { ranks, split: Split::new(strategy), ..Setup::exact() }
}

/// A ragged batch, decode steps, a rewind with a short follow-up, and the best candidates.
fn conversation(model: &mut Model, prompts: &[usize]) -> Vec<f32> {
    let vocabulary = model.config().vocabulary;
    let text: Vec<u32> =
        (0..400).map(|index| (index * index * 31 + index) % vocabulary as u32).collect();
    let batch: Vec<_> =
        prompts.iter().enumerate().map(|(start, &len)| &text[start..][..len]).collect();
    let mut seen = all_logits(model, &batch).concat();
    for token in text[..2].chunks(1) {
        seen.extend(all_logits(model, &vec![token; prompts.len()]).concat());
    }
    model.truncate(0, prompts[0] / 2);
    seen.extend(all_logits(model, &[&text[7..12]]).concat());

    let feeds: Vec<_> =
        (0..prompts.len()).map(|sequence| Feed { sequence, tokens: &text[3..5] }).collect();
    let (mut last, mut top) = (vec![Vec::new(); feeds.len()], vec![Vec::new(); feeds.len()]);
    for readout in [Readout::Last, Readout::Top { k: 20, below: vocabulary - 9 }] {
        let deliver = |feed: usize, _, prediction: Prediction| match prediction {
            Prediction::Logits(logits) => last[feed] = logits.to_vec(),
            Prediction::Top(candidates) => top[feed] = candidates.to_vec(),
            other => panic!("{other:?} was not asked for"),
        };
        model.feed(&feeds, readout, deliver).unwrap();
        (0..feeds.len()).for_each(|sequence| model.truncate(sequence, model.len(sequence) - 2));
    }
    for (logits, top) in last.iter().zip(top) {
        let mut best: Vec<_> = (0..).zip(logits.iter().copied()).take(vocabulary - 9).collect();
        best.sort_by(|a, b| b.1.total_cmp(&a.1));
        assert_eq!(top, best[..best.len().min(20)]);
    }
    seen.extend(last.concat());
    seen
}

fn converse(setup: &Setup, checkpoint: &Checkpoint, prompts: &[usize]) -> Vec<f32> {
    setup.run(checkpoint, |model| conversation(model, prompts)).remove(0)
}

fn bits(logits: &[f32]) -> Vec<u32> {
    assert!(!logits.is_empty() && logits.iter().all(|logit| logit.is_finite()));
    logits.iter().map(|logit| logit.to_bits()).collect()
}

const PRECISIONS: [(WeightFormat, Activations, DType); 4] = [
    (WeightFormat::Native, Activations::F32, DType::F32),
    (WeightFormat::Native, Activations::Auto, DType::F16),
    (WeightFormat::Native, Activations::Bf16, DType::Bf16),
    (WeightFormat::Q8, Activations::Auto, DType::I8),
];

#[test]
fn every_strategy_gives_the_bits_of_one_rank_in_every_precision() {
    let checkpoint = Fixture::open("qwen3-16-heads").checkpoint;
    for (weights, activations, cache) in PRECISIONS {
        let logits = |mut setup: Setup, threads| {
            setup.options.kv_cache = cache;
            bits(&converse(
                &Setup { threads, weights, activations, ..setup },
                &checkpoint,
                &[70, 2, 7],
            ))
        };
        let expected = logits(Setup::exact(), 1);
        for (ranks, threads) in
            [1, 2, 3, 5, 7].into_iter().flat_map(|ranks| [(ranks, 1), (ranks, 2)])
        {
            assert!(
                logits(on(ranks, Strategy::Headwise), threads) == expected,
                "{ranks} ranks, {weights}"
            );
        }
        assert!(logits(on(2, Strategy::Data), 2) == expected, "data, {weights}");
        assert!(logits(on(3, Strategy::Sequence), 1) == expected, "sequence, {weights}");
        assert!(logits(on(4, Strategy::Hybrid), 1) == expected, "hybrid, {weights}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, max_shrink_iters: 30, failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_strategy_on_any_ranks_and_shares_equals_one_rank(
        name in select(&["qwen3-tied", "qwen3-untied-sharded", "qwen3-16-heads", "llama"][..]),
        strategy in select(&[Strategy::Headwise, Strategy::Sequence, Strategy::Hybrid, Strategy::Data][..]),
        algorithm in select(&[Algorithm::OnlineSoftmax, Algorithm::Standard][..]),
        shares in prop::collection::vec(select(&[1.0, 1.0, 1.0, 2.0, 0.3, 0.0][..]), 1..=8),
        prompts in prop::collection::vec(select(&[1, 2, 7, 33, 70, 129, 200][..]), 1..=3),
        (step_tokens, slow_link) in (select(&[50, 150, 512][..]), any::<bool>()),
    ) {
        let Ok(shares) = Shares::new(shares) else { return Err(TestCaseError::reject("no shares")) };
        let checkpoint = Fixture::open(name).checkpoint;
        let mut one = Setup { algorithm, ..Setup::exact() };
        (one.options.step_tokens, one.options.context) = (Some(step_tokens), Some(400));
        let ranks = shares.weights().len();
        let many = Setup { ranks, split: Split::new(strategy).with_shares(shares).with_slow_link(slow_link), ..one.clone() };

        let (expected, actual) = (converse(&one, &checkpoint, &prompts), converse(&many, &checkpoint, &prompts));
        assert_close(&actual, &expected, 1e-4, &many);
        let twin = match (algorithm, strategy) {
            (Algorithm::OnlineSoftmax, _) | (_, Strategy::Headwise | Strategy::Data) => expected,
            _ => converse(&many, &checkpoint, &prompts),
        };
        prop_assert!(bits(&actual) == bits(&twin));
    }
}

/// A shape whose every side divides by four ranks.
fn even_model() -> Checkpoint {
    let mut config = Config::named("qwen3-0.6b").unwrap();
    (config.layers, config.vocabulary, config.hidden, config.intermediate, config.head_dim) =
        (2, 256, 64, 192, 16);
    Checkpoint::random(config, 0).unwrap()
}

/// The bytes that all ranks together send for each of some feeds of one sequence.
fn traffic<const N: usize>(setup: Setup, feeds: [usize; N]) -> [usize; N] {
    let sent = setup.run(&even_model(), |model| {
        feeds.map(|len| {
            let before = model.grid().world().bytes_sent();
            model
                .feed(
                    &[Feed { sequence: 0, tokens: &vec![1; len] }],
                    Readout::Nothing,
                    |_, _, _| {},
                )
                .unwrap();
            (model.grid().world().bytes_sent() - before) as usize
        })
    });
    std::array::from_fn(|feed| sent.iter().map(|rank| rank[feed]).sum())
}

#[test]
fn activations_travel_as_their_product_rounds_them() {
    let (tokens, layers, hidden, inner, attended) = (40, 2, 64, 192, 256);
    for (weights, activations, bytes_of_32) in
        [(WeightFormat::Native, Activations::Bf16, 64), (WeightFormat::Q8, Activations::F32, 36)]
    {
        let setup = Setup { weights, activations, ..on(2, Strategy::Headwise) };
        let rounded = layers * (attended + inner) / 32 * bytes_of_32;
        let each = 4 * (2 * hidden + layers * 2 * hidden) + rounded;
        assert_eq!(traffic(setup, [tokens, 1]), [tokens * each, each]);
    }
}

#[test]
fn traffic_follows_the_formulas() {
    let (layers, hidden, inner, heads, kv, dim) = (2, 64, 192, 16, 8, 16);
    let (tokens, feeds) = (256, [256, 1, 1024, 1]);
    for n in [2, 4] {
        let headwise = 4 * (n - 1) * (n * hidden + layers * (heads * dim + 2 * hidden + inner));
        assert_eq!(traffic(on(n, Strategy::Headwise), [tokens, 1]), [tokens * headwise, headwise]);

        let ring = |keys| (n - 1) * layers * keys * 2 * kv * dim * size_of::<f32>();
        let partials = 4 * (n - 1) * layers * n * heads * (dim + 2);
        let decode =
            partials + 4 * (n - 1) * layers * ((heads + 2 * kv) * dim + 2 * hidden + inner);
        assert_eq!(
            traffic(on(n, Strategy::Sequence), feeds),
            [ring(256), decode, ring(1281), decode]
        );

        let slow = Setup {
            split: Split::new(Strategy::Sequence).with_slow_link(true),
            ..on(n, Strategy::Auto)
        };
        assert_eq!(traffic(slow, [1]), [partials]);
        assert_eq!(traffic(on(n, Strategy::Data), [tokens]), [0]);
    }
    // Three spans hold 2, 3 and 2 nodes, so they take their tokens in turns and swap the new keys.
    let keys = 2 * layers * 2 * kv * dim * size_of::<f32>();
    let decode =
        4 * 2 * layers * (7 * heads * (dim + 2) + (heads + 2 * kv) * dim + 2 * hidden + inner);
    assert_eq!(
        traffic(on(3, Strategy::Sequence), feeds),
        [(256 + 256) * keys, decode, (1281 + 1024) * keys, decode]
    );
    let (h, s) = (2, 2);
    let within_spans = 4 * (h - 1) * (h * hidden + layers * (heads * dim + 2 * hidden + inner));
    let round_rings = (s - 1) * layers * 2 * kv * dim * size_of::<f32>();
    assert_eq!(traffic(on(4, Strategy::Hybrid), [tokens]), [tokens * (within_spans + round_rings)]);
}

#[test]
fn a_rank_holds_its_share_of_the_cache_and_of_the_weights() {
    let tokens = vec![1; 16 * HostCache::PAGE];
    let cache_bytes = |setup: Setup| {
        setup.run(&even_model(), |model| {
            model
                .feed(&[Feed { sequence: 0, tokens: &tokens }], Readout::Nothing, |_, _, _| {})
                .unwrap();
            model.caches().iter().map(HostCache::bytes).sum::<usize>()
        })
    };
    let whole = cache_bytes(Setup::exact())[0];
    for strategy in [Strategy::Headwise, Strategy::Sequence, Strategy::Hybrid] {
        assert_eq!(cache_bytes(on(4, strategy)), [whole / 4; 4]);
    }

    assert_eq!(
        cache_bytes(on(3, Strategy::Sequence)),
        [6, 5, 5].map(|streams| whole / 16 * streams)
    );

    let checkpoint = Checkpoint::random(Config::named("qwen3-0.6b").unwrap(), 0).unwrap();
    let held = |ranks, rank| {
        let partition =
            Partition::new(&Split::new(Strategy::Headwise), ranks, 1, Work::Model).unwrap();
        weight_bytes(&checkpoint, &partition, rank, &CpuOps::new(Cpu::single_threaded())).unwrap()
            as f64
    };
    assert!((0..4).all(|rank| (held(4, rank) / held(1, 0) - 0.25).abs() < 0.001));
}
