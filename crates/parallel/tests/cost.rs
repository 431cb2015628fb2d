//! The cost model: its arithmetic against sums done by hand, and its choices.

use headspan_attention::{Algorithm, Heads, Mask};
use headspan_parallel::cost::{
    AttentionWork, Ceiling, Link, Machine, ModelWork, Node, Placement, Prediction, Request,
    Weights, Workload,
};
use headspan_parallel::{Partition, Split, Strategy, Work};
use proptest::prelude::*;

const GIGABIT: Link = Link { latency_us: 60.0, gb_per_s: 0.12 };
/// Those of `ModelWork::default`.
const LAYERS: f64 = 28.0;
const LAYER_WEIGHTS: f64 = 1024.0 * (4096.0 + 2048.0 + 3.0 * 3072.0);
const WEIGHTS: f64 = LAYERS * LAYER_WEIGHTS + 151_936.0 * 1024.0;

fn cluster(nodes: usize, cores: usize) -> Machine {
    let mut machine = Machine::default();
    (machine.nodes, machine.cores, machine.between_nodes) = (nodes, cores, GIGABIT);
    machine
}

fn model(batch: usize, prompt: usize, decode: usize) -> Workload {
    let mut work = ModelWork::default();
    work.request = Request::new(batch, prompt, decode);
    Workload::model(work)
}

fn attention(kv_heads: usize, queries: usize, keys: usize, mask: Mask) -> Workload {
    let mut work = AttentionWork::new(Heads::new(kv_heads, kv_heads, 128), queries, keys);
    work.mask = mask;
    Workload::attention(work)
}

fn predict(workload: &Workload, strategy: Strategy, machine: &Machine, ranks: usize) -> Prediction {
    let placement = Placement::spread(machine, ranks, Some(1));
    workload.predict(&Split::new(strategy), machine, placement).unwrap()
}

fn auto(workload: &Workload, machine: &Machine, ranks: usize) -> Split {
    workload.resolve(&Split::default(), machine, Placement::spread(machine, ranks, Some(1)))
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, within: f64) {
    assert!((actual / expected - 1.0).abs() <= within, "{actual} is not near {expected}");
}

#[test]
fn prefill_goes_at_the_pace_of_arithmetic_and_decoding_at_that_of_memory() {
    let machine = cluster(1, 1);
    let one = predict(&model(1, 256, 10), Strategy::Headwise, &machine, 1);
    let flops = 1e9 * machine.fma_gflops.one_thread * machine.efficiency.linear_bf16;
    assert_near(one.prefill.seconds(), 2.0 * 256.0 * LAYERS * LAYER_WEIGHTS / flops, 0.1);
    let bytes = 1e9 * machine.memory_gb_per_s.one_thread * machine.efficiency.read_weights;
    assert_near(one.decode.seconds(), 10.0 * 2.0 * WEIGHTS / bytes, 0.1);
    assert!(
        one.prefill.arithmetic > one.prefill.memory && one.decode.memory > one.decode.arithmetic
    );
    assert_eq!(one.prefill.communication + one.decode.communication, 0.0);
}

#[test]
fn attention_follows_its_mask_and_its_algorithm() {
    let machine = cluster(1, 1);
    let seconds = |workload| predict(&workload, Strategy::Rows, &machine, 1).seconds();
    let with = |mask| attention(4, 8192, 8192, mask);
    let flops = 1e9 * machine.fma_gflops.one_thread;
    let at_the_ceiling = 4.0 * 4.0 * 8192.0 * 8192.0 * 128.0 / flops;
    let flash = at_the_ceiling / machine.efficiency.online_softmax;
    assert_near(seconds(with(Mask::none())), flash, 0.02);
    assert_near(seconds(with(Mask::causal())), flash / 2.0, 0.02);
    assert_near(seconds(with(Mask::window(1024))), flash / 8.0, 0.1);
    let serial = with(Mask::none()).with_algorithm(Algorithm::Serial);
    assert_near(seconds(serial), at_the_ceiling / machine.efficiency.serial, 0.02);
}

#[test]
fn the_traffic_of_a_prefill_is_what_its_collectives_move() {
    let traffic =
        |strategy| predict(&model(1, 512, 0), strategy, &cluster(2, 1), 2).prefill.traffic;
    let gathered = LAYERS * (2048.0 + 2.0 * 1024.0 + 3072.0) + 2.0 * 1024.0;
    assert_eq!(traffic(Strategy::Headwise), 512.0 * gathered * 4.0 / 2.0);
    assert_eq!(traffic(Strategy::Sequence), LAYERS * 256.0 * 8.0 * 256.0 * 2.0);
    assert_eq!(traffic(Strategy::Data), 0.0);
}

#[test]
fn threads_share_a_ceiling() {
    let mut machine = cluster(1, 8);
    machine.memory_gb_per_s = Ceiling { one_thread: 5.0, all_threads: Some(10.0) };
    let on = |threads| {
        let placement = Placement::spread(&machine, 1, Some(threads));
        model(1, 512, 8).predict(&Split::new(Strategy::Headwise), &machine, placement).unwrap()
    };
    assert_near(on(1).decode.seconds() / on(8).decode.seconds(), 2.0, 0.05);
    assert_near(on(1).prefill.seconds() / on(2).prefill.seconds(), 2.0, 1e-9);
    assert_near(on(8).seconds(), on(32).seconds(), 1e-9);
}

#[test]
fn auto_follows_the_work_and_the_link() {
    let (node, two_nodes) = (cluster(1, 2), cluster(2, 1));
    let strategy = |workload, machine| auto(&workload, machine, 2).strategy;
    assert_eq!(strategy(model(1, 64, 256), &node), Strategy::Headwise);
    assert_eq!(strategy(model(1, 4096, 0), &two_nodes), Strategy::Sequence);
    assert_eq!(strategy(model(8, 128, 0), &two_nodes), Strategy::Data);
    assert_eq!(strategy(attention(8, 2048, 2048, Mask::causal()), &node), Strategy::Headwise);
    assert_eq!(strategy(attention(1, 2048, 2048, Mask::causal()), &node), Strategy::Rows);
    assert_eq!(auto(&model(1, 8192, 0), &cluster(2, 4), 8).strategy, Strategy::Sequence);
}

#[test]
fn auto_leaves_a_faster_split_that_would_change_the_bits() {
    let machine = cluster(1, 4);
    let workload = attention(1, 1, 1 << 20, Mask::none());
    let mut all = workload.compare(&machine, Placement::spread(&machine, 4, None)).unwrap();
    assert_eq!(Vec::from_iter(all.iter().map(|each| each.exact)), [true, true, false, false]);
    all[2].prefill = Default::default();
    assert!(Prediction::best(all.iter()).unwrap() < 2);
}

#[test]
fn with_unequal_shares_auto_divides_the_weights() {
    let (machine, workload) = (cluster(2, 1), model(1, 4096, 0));
    let chosen = |shares: &str| {
        let split = Split::default().with_shares(shares.parse().unwrap());
        workload.resolve(&split, &machine, Placement::spread(&machine, 2, None)).strategy
    };
    assert_eq!(["1,1", "2,1"].map(chosen), [Strategy::Sequence, Strategy::Pipeline]);
}

#[test]
fn unequal_nodes_get_shares_by_their_speed_and_their_memory() {
    let (mut machine, workload) = (cluster(2, 1), model(1, 512, 0));
    machine.between_nodes = Link { latency_us: 0.1, gb_per_s: 1000.0 };
    machine.each_node = vec![Node::default(); 2];
    machine.each_node[1].speed = 3.0;
    let with = |shares: Option<&str>, machine: &Machine| {
        let mut split = Split::new(Strategy::Headwise);
        split.shares = shares.map(|shares| shares.parse().unwrap());
        workload.predict(&split, machine, Placement::spread(machine, 2, None)).unwrap()
    };
    let (equal, measured) = (with(Some("1,1"), &machine), with(None, &machine));
    assert_eq!(measured.shares.as_ref().unwrap().weights(), [1.0, 3.0]);
    assert_near(equal.seconds() / measured.seconds(), 2.0, 0.1);
    let cache = 512.0 * LAYERS * 2.0 * 1024.0 * 2.0;
    assert_near(measured.node_bytes, 0.75 * (2.0 * WEIGHTS + cache), 0.1);

    machine.each_node[1].memory_gb = Some(0.5);
    assert!(!with(Some("1,1"), &machine).fits && with(None, &machine).fits);
    machine.each_node[0].speed = 0.0;
    assert!(machine.check().unwrap_err().to_string().contains("each_node.speed"));
}

#[test]
fn a_pipeline_speeds_up_a_prefill_but_not_one_reply() {
    let (machine, workload) = (cluster(2, 1), model(1, 2048, 16));
    let [one, two] = [1, 2].map(|ranks| predict(&workload, Strategy::Pipeline, &machine, ranks));
    assert_near(one.prefill.seconds() / two.prefill.seconds(), 2.0 * 8.0 / 9.0, 0.05);
    assert_near(two.decode.seconds(), one.decode.seconds(), 0.02);
}

#[test]
fn a_link_is_slow_when_its_latency_outweighs_the_weights() {
    let is_slow = |latency_us| {
        let mut machine = cluster(2, 1);
        machine.between_nodes.latency_us = latency_us;
        let placement = Placement::spread(&machine, 2, None);
        model(1, 512, 32).resolve(&Split::new(Strategy::Sequence), &machine, placement).slow_link
    };
    assert_eq!([10.0, 1000.0].map(is_slow), [false, true]);
}

#[test]
fn one_rank_is_best_for_little_work_or_a_slow_link() {
    let best_ranks = |workload: Workload, machine| {
        let on = |ranks| workload.compare(machine, Placement::spread(machine, ranks, Some(1)));
        let all = [on(1).unwrap(), on(2).unwrap()].concat();
        all[Prediction::best(all.iter()).unwrap()].placement.ranks
    };
    let (node, two_nodes) = (cluster(1, 2), cluster(2, 1));
    assert_eq!(best_ranks(attention(1, 4, 4, Mask::none()), &node), 1);
    assert_eq!(best_ranks(attention(8, 512, 512, Mask::none()), &two_nodes), 1);
    assert_eq!(best_ranks(attention(8, 512, 512, Mask::none()), &node), 2);
}

#[test]
fn processes_copy_weights_that_threads_share_and_auto_keeps_to_the_memory() {
    let (mut machine, workload) = (cluster(1, 4), model(1, 512, 0));
    let bytes = |strategy, machine: &_| predict(&workload, strategy, machine, 4).node_bytes;
    assert_near(bytes(Strategy::Sequence, &machine), 2.0 * WEIGHTS, 0.1);
    machine.rank_processes = true;
    assert_near(bytes(Strategy::Sequence, &machine), 4.0 * 2.0 * WEIGHTS, 0.1);
    assert_near(bytes(Strategy::Headwise, &machine), 2.0 * WEIGHTS, 0.2);

    machine.within_node = GIGABIT;
    assert_eq!(auto(&workload, &machine, 4).strategy, Strategy::Sequence);
    // A pipeline holds tied embeddings twice, so where nothing fits it is not the smallest.
    for (memory_gb, strategy) in [(2.0, Strategy::Pipeline), (0.5, Strategy::Headwise)] {
        machine.memory_gb = Some(memory_gb);
        assert_eq!(auto(&workload, &machine, 4).strategy, strategy);
    }
}

#[test]
fn a_figure_out_of_range_is_named() {
    assert_eq!((Machine::default().check(), Machine::gpus().check()), (Ok(()), Ok(())));
    for wrong in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        let mut machine = Machine::default();
        machine.between_nodes.gb_per_s = wrong;
        assert!(machine.check().unwrap_err().to_string().contains("between_nodes.gb_per_s"));
    }
    assert!(cluster(0, 1).check().unwrap_err().to_string().contains("nodes"));
}

#[test]
fn a_partition_resolves_auto_by_itself() {
    let strategy = |ranks, node_ranks, work| {
        Partition::new(&Split::default(), ranks, node_ranks, work).map(|each| each.strategy())
    };
    assert_eq!(strategy(2, 2, Work::Model).unwrap(), Strategy::Headwise);
    assert_eq!(
        strategy(2, 2, Work::Attention { kv_heads: 1, queries: 999 }).unwrap(),
        Strategy::Rows
    );
    assert!(strategy(0, 0, Work::Model).is_err());
}

fn any_size() -> impl proptest::strategy::Strategy<Value = usize> {
    prop_oneof![0..40_usize, 0..100_000_usize, Just(usize::MAX)]
}

proptest! {
    #[test]
    fn any_question_has_a_finite_answer(
        (nodes, cores, ranks) in (1..9_usize, 1..9_usize, 1..40_usize),
        (batch, first, second) in (any_size(), any_size(), any_size()),
        kv_heads in 0..12_usize,
        causal: bool,
    ) {
        let (machine, mask) = (cluster(nodes, cores), if causal { Mask::causal() } else { Mask::none() });
        let mut q8 = ModelWork::default();
        (q8.request, q8.weights) = (Request::new(batch, first, second), Weights::Q8);
        for workload in [Workload::model(q8), attention(kv_heads, first, second, mask)] {
            for each in workload.compare(&machine, Placement::spread(&machine, ranks, None)).unwrap() {
                prop_assert!((0.0..f64::INFINITY).contains(&each.seconds()), "{each:?}");
                prop_assert!(0.0 < each.process_bytes && each.process_bytes <= each.node_bytes);
            }
            prop_assert_ne!(auto(&workload, &machine, ranks).strategy, Strategy::Auto);
        }
    }
}
