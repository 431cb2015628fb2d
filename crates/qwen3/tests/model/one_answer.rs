//! A token's logits depend on the weights, the number formats and the tokens, and on nothing else.

use headspan_attention::streams::{STREAMS, TILE};
use headspan_attention_cpu::Isa;
use headspan_ops::{Activations, WeightFormat};
use headspan_parallel::{GridShape, Shares, Split, Strategy};
use headspan_qwen3::{Checkpoint, Config, Experts, Input, Values, Want};
use headspan_tensor::DType;
use proptest::prelude::{ProptestConfig, any, prop, prop_compose, proptest};
use proptest::sample::{Index, select};

use crate::{Model, Setup};

/// On both sides of a tile, of a cache's page, and of the place where a stream gets its second tile.
const LENGTHS: [usize; 13] = {
    let round = STREAMS * TILE;
    [
        1,
        2,
        17,
        TILE - 1,
        TILE,
        TILE + 1,
        2 * TILE,
        2 * TILE + 1,
        333,
        8 * TILE + 1,
        round,
        round + 1,
        round + TILE + 1,
    ]
};

/// One token and a few take the decode kernel, and the rest the prefill's.
const FEEDS: [usize; 8] = [1, 1, 3, 16, 17, TILE + 6, 4 * TILE, 700];

const FORMATS: [(WeightFormat, Activations, DType); 5] = [
    (WeightFormat::Native, Activations::F32, DType::F32),
    (WeightFormat::Native, Activations::F32, DType::F16),
    (WeightFormat::Native, Activations::Bf16, DType::Bf16),
    (WeightFormat::Native, Activations::Bf16, DType::I8),
    (WeightFormat::Q8, Activations::F32, DType::I8),
];

prop_compose! {
    fn models()(
        (kv_heads, group) in (1..=3_usize, 1..=3_usize),
        head_dim in select(&[6, 16, 32][..]),
        (hidden, intermediate) in (select(&[32, 40][..]), select(&[24, 64][..])),
        (head_norms, tied_embeddings, seed) in any::<(bool, bool, u64)>(),
        experts in select(&[None, None, Some((5, 2)), Some((4, 1)), Some((3, 3))][..]),
    ) -> Checkpoint {
        let mut config = Config::named("qwen3-0.6b").unwrap();
        (config.layers, config.vocabulary, config.hidden) = (2, 37, hidden);
        (config.heads, config.kv_heads, config.head_dim) = (kv_heads * group, kv_heads, head_dim);
        (config.intermediate, config.head_norms) = (intermediate, head_norms);
        config.tied_embeddings = tied_embeddings;
        config.experts = experts.map(|(count, active)| Experts::new(count, active, intermediate));
        Checkpoint::random(config, seed).unwrap()
    }
}

prop_compose! {
    fn splits()(
        strategy in select(&[Strategy::Sequence, Strategy::Sequence, Strategy::Hybrid, Strategy::Headwise, Strategy::Data, Strategy::Pipeline, Strategy::Pipeline][..]),
        mut shares in prop::collection::vec(select(&[1.0, 1.0, 2.0, 0.3, 0.0][..]), 1..=6),
        (equal, slow_link, spans) in any::<(bool, bool, Index)>(),
    ) -> Split {
        if equal || shares.iter().all(|&share| share == 0.0) {
            shares.fill(1.0);
        }
        let ranks = shares.len();
        let spans = *spans.get(&Vec::from_iter((1..=ranks).filter(|spans| ranks % spans == 0)));
        let mut split = Split::new(strategy).with_shares(Shares::new(shares).unwrap());
        split.grid = (strategy == Strategy::Hybrid).then_some(GridShape { heads: ranks / spans, spans });
        split.with_slow_link(slow_link)
    }
}

fn text(sequence: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((index * index + 7 * sequence + index / 5) % 37) as u32).collect()
}

/// The bits of every token's logits. The texts go in together, cut as `feeds` says, over and over.
fn logits(model: &mut Model, texts: &[Vec<u32>], feeds: &[usize]) -> Vec<Vec<u32>> {
    let (mut bits, mut feeds) = (vec![Vec::new(); texts.len()], feeds.iter().cycle());
    loop {
        let mut inputs = Vec::new();
        for (sequence, text) in texts.iter().enumerate() {
            let feed = text[model.len(sequence)..].chunks(*feeds.next().unwrap()).next();
            let every = Want::Logits { last: usize::MAX };
            inputs.extend(feed.map(|tokens| Input::new(sequence, tokens, every)));
        }
        if inputs.is_empty() {
            return bits;
        }
        let outcome = model.run(&inputs, |output| {
            let Values::Logits(row) = output.values else { panic!("logits were asked for") };
            assert!(row.iter().all(|logit| logit.is_finite()));
            bits[inputs[output.input].sequence].extend(row.iter().map(|logit| logit.to_bits()));
        });
        outcome.unwrap();
    }
}

/// Holds `cut` to one rank with one thread, which takes each text alone and whole.
fn check(checkpoint: &Checkpoint, cut: &Setup, lengths: &[usize], feeds: &[usize]) {
    let texts: Vec<_> = lengths.iter().enumerate().map(|(index, &len)| text(index, len)).collect();
    let mut plain = Setup { weights: cut.weights, activations: cut.activations, ..Setup::exact() };
    (plain.options.kv_cache, plain.options.step_tokens) = (cut.options.kv_cache, Some(usize::MAX));
    let actual = cut.run(checkpoint, |model| logits(model, &texts, feeds)).remove(0);
    for (text, actual) in texts.into_iter().zip(actual) {
        let alone = [text];
        let expected = plain.run(checkpoint, |model| logits(model, &alone, &[usize::MAX]));
        assert_eq!(actual.len(), alone[0].len() * 37);
        let wrong = actual.iter().zip(&expected[0][0]).position(|(a, b)| a != b);
        assert_eq!(wrong.map(|index| index / 37), None, "the first token that differs: {cut:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, max_shrink_iters: 20, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_cut_of_the_work_gives_the_bits_of_one_plain_run(
        checkpoint in models(),
        (weights, activations, cache) in select(&FORMATS[..]),
        lengths in prop::collection::vec(select(&LENGTHS[..]), 1..=3),
        mut feeds in prop::collection::vec(select(&FEEDS[..]), 1..=4),
        split in splits(),
        (threads, step_tokens, isa) in (1..=2_usize, select(&[None, Some(50), Some(300)][..]), any::<Index>()),
    ) {
        // One long feed in every cycle keeps the steps few.
        feeds.push(2 * TILE - 1);
        let vector_sets = Vec::from_iter(Isa::available().into_iter().filter(|&isa| isa != Isa::Portable));
        let isa = if vector_sets.is_empty() { Isa::Portable } else { *isa.get(&vector_sets) };
        let ranks = split.shares.as_ref().unwrap().weights().len();
        let mut cut = Setup { ranks, threads, split, isa, weights, activations, ..Setup::exact() };
        (cut.options.kv_cache, cut.options.step_tokens) = (cache, step_tokens);
        check(&checkpoint, &cut, &lengths, &feeds);
    }
}

#[test]
fn more_spans_than_streams_give_the_same_bits() {
    let mut config = Config::named("qwen3-0.6b").unwrap();
    (config.layers, config.vocabulary, config.hidden, config.intermediate) = (2, 37, 32, 32);
    (config.heads, config.kv_heads, config.head_dim) = (4, 1, 16);
    let checkpoint = Checkpoint::random(config, 1).unwrap();
    for ranks in [STREAMS, STREAMS + 3] {
        let cut = Setup { ranks, split: Split::new(Strategy::Sequence), ..Setup::exact() };
        check(&checkpoint, &cut, &[STREAMS * TILE + 2], &[STREAMS * TILE, 1]);
    }
}
