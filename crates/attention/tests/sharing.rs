//! Sharing keys out: the tree of streams, partial results, exported layers and forks.

use std::ops::Range;

use headspan_attention::streams::{Node, STREAMS, TILE};
use headspan_attention::*;
use headspan_tensor::{Cpu, DType, f16};

const HEADS: Heads = Heads { query: 2, kv: 1, key_dim: 64, value_dim: 8 };

/// A kernel from outside, which has only the required methods.
#[derive(Default)]
struct Outside(Serial);

macro_rules! forward {
    ($(fn $name:ident$([$($generics:tt)*])?($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name$(<$($generics)*>)?(&mut self, $($arg: $type),*) -> $result {
            self.0.$name($($arg),*)
        }
    )*};
}

impl Attention for Outside {
    type Plan = Problem;
    type Cache = HostCache;

    fn device(&self) -> &Cpu {
        self.0.device()
    }

    forward! {
        fn replan(problem: &Problem, plan: &mut Problem) -> Result<()>;
        fn attend[Q: Storage, K: Storage<Accumulator = Q::Accumulator>](
            plan: &Problem, q: Operand<Cpu, Q>, k: Operand<Cpu, K>, v: Operand<Cpu, K>,
            out: Output<Cpu, Q::Accumulator>
        ) -> Result<()>;
        fn merge[A: Accumulator](a: &mut [A], b: &mut [A], c: &[A], d: &[A]) -> Result<()>;
        fn cache(shape: CacheShape) -> Result<HostCache>;
        fn reserve(cache: &mut HostCache, plan: &Problem) -> Result<u64>;
        fn append(
            cache: &mut HostCache, layer: usize, plan: &Problem,
            k: Operand<Cpu, f32>, v: Operand<Cpu, f32>
        ) -> Result<()>;
        fn attend_cached(
            cache: &HostCache, layer: usize, plan: &Problem,
            q: Operand<Cpu, f32>, out: Output<Cpu, f32>
        ) -> Result<()>;
        fn export[T: Storage<Accumulator = f32>](
            cache: &HostCache, layer: usize, plan: &Problem, k: &mut [T], v: &mut [T]
        ) -> Result<()>;
        fn truncate(cache: &mut HostCache, id: usize, keys: usize) -> ();
    }
}

/// Rows that depend only on their position and the seed.
fn rows(tokens: Range<usize>, width: usize, seed: usize) -> Vec<f32> {
    (tokens.start * width..tokens.end * width).map(|i| ((i * 7 + seed) as f32).sin()).collect()
}

fn step(id: usize, tokens: Range<usize>, node: Node) -> Problem {
    let mut problem = Problem::new(HEADS, [(tokens.len(), tokens.end)]).with_mask(Mask::causal());
    problem.sequences[0].id = id;
    problem.sequences[0].keys = node.positions(0..tokens.end);
    problem
}

fn append(cache: &mut HostCache, plan: &Problem, seed: usize) {
    let tokens = plan.sequences[0].past()..plan.sequences[0].total_keys;
    let (k, v) = (rows(tokens.clone(), 64, seed), rows(tokens, 8, seed + 1));
    cache.reserve(plan).unwrap();
    let (k, v) =
        (Operand::new(&k[..], Layout::packed(1, 64)), Operand::new(&v[..], Layout::packed(1, 8)));
    cache.append(0, plan, k, v).unwrap();
}

fn new_cache(dtype: DType) -> HostCache {
    HostCache::new(Cpu::single_threaded(), CacheShape { layers: 1, heads: HEADS, dtype }).unwrap()
}

#[test]
fn any_leaves_are_covered_by_nodes_that_hold_their_tiles_and_join_to_the_root() {
    let order = [0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15];
    for (start, end) in (0..=STREAMS).flat_map(|end| (0..=end).map(move |start| (start, end))) {
        let mut stack: Vec<Node> = Vec::new();
        for mut node in [0..start, start..end, end..99].into_iter().flat_map(Node::cover) {
            let positions = node.positions(70..3000);
            let held = (70..3000).filter(|key| order[node.leaves()].contains(&(key / TILE % 16)));
            assert!(positions.runs().flat_map(|(_, run)| run).eq(held));
            assert_eq!(Node::of(positions), Some(node));
            while let Some(parent) = stack.last().and_then(|left| left.joined(node)) {
                (node, _) = (parent, stack.pop());
            }
            stack.push(node);
        }
        assert_eq!(stack, [Node::ROOT]);
    }
    assert_eq!(
        Node::cover(3..13).map(Node::leaves).collect::<Vec<_>>(),
        [3..4, 4..8, 8..12, 12..13]
    );
    assert_eq!(Node::ROOT.joined(Node::ROOT), None);
    for (period, owned) in [(3 * TILE, 0..TILE), (32, 0..16), (2 * TILE, 1..TILE + 1)] {
        assert_eq!(Node::of(Positions::interleaved(0..999, period, owned)), None);
    }
}

/// One node attends on its cache, one on what it exported, and one has no keys.
fn check_parts<T: Storage<Accumulator = f32>>(
    mut kernel: impl Attention<Plan = Problem, Cache = HostCache>,
) {
    let (tokens, mut cache) = (0..100, new_cache(T::DTYPE));
    let nodes = [0..16, 0..8, 8..12, 12..16].map(|leaves| Node::cover(leaves).next().unwrap());
    let [whole, cached, sent, empty] = [0, 1, 2, 3].map(|id| step(id, tokens.clone(), nodes[id]));
    for plan in [&whole, &cached, &sent, &empty] {
        append(&mut cache, plan, 0);
    }
    let q = rows(tokens, 128, 5);
    let q = Operand::<Cpu, f32>::new(&q, Layout::packed(2, 64));

    let shape = cache.shape();
    let mut stored = vec![T::default(); shape.exported_len(sent.keys())];
    let mut scales = vec![f32::NAN; shape.exported_scales(sent.keys())];
    let layer = ExportedLayer::<Cpu, T>::within(shape, &mut stored, &mut scales).unwrap();
    kernel.export_stored(&cache, 0, &sent, layer).unwrap();
    let [k, v] = shape.exported::<Cpu, T>(&stored, &scales).unwrap();

    let mut buffers = [(); 3].map(|()| vec![f32::NAN; partial_len(whole.rows(), 8)]);
    let [mut a, mut b, mut c] =
        buffers.each_mut().map(|buffer| PartialResult::<Cpu, f32>::within(buffer, 8));
    kernel.attend_cached_partial(&cache, 0, &cached, q, &mut a).unwrap();
    kernel.attend_partial(&sent, q, k, v, &mut b).unwrap();
    kernel.attend_cached_partial(&cache, 0, &empty, q, &mut c).unwrap();
    kernel.join_partials(&mut c, &b).unwrap();
    assert_eq!((&c.values, &c.max), (&b.values, &b.max));
    kernel.join_partials(&mut a, &c).unwrap();

    let [mut actual, mut expected] = [(); 2].map(|()| vec![f32::NAN; whole.rows() * 9]);
    let (values, log_sum_exp) = actual.split_at_mut(whole.rows() * 8);
    kernel.finish_partial(&a, Output::partial(values, log_sum_exp)).unwrap();
    let (values, log_sum_exp) = expected.split_at_mut(whole.rows() * 8);
    kernel.attend_cached(&cache, 0, &whole, q, Output::partial(values, log_sum_exp)).unwrap();
    assert!(actual.iter().zip(&expected).all(|(a, e)| (a - e).abs() < 1e-5));

    let short = kernel.finish_partial(&a, Output::new(&mut actual[..8])).unwrap_err();
    assert!(short.to_string().contains("1600, but 8"), "{short}");
    assert!(kernel.join_partials(&mut a, &b.in_order(Order::HeadMajor)).is_err());
}

#[test]
fn joined_parts_equal_the_whole_with_a_kernels_own_methods_and_with_the_provided_ones() {
    check_parts::<f16>(Serial::default());
    check_parts::<i8>(Serial::default());
    check_parts::<f16>(Outside::default());
    check_parts::<i8>(Outside::default());
}

fn contents(cache: &HostCache, id: usize, keys: usize) -> Result<Vec<f32>> {
    let (mut k, mut v) = (vec![f32::NAN; keys * 64], vec![f32::NAN; keys * 8]);
    cache.export(0, &step(id, 0..keys, Node::ROOT), &mut k, &mut v).map(|()| k)
}

#[test]
fn a_fork_shares_pages_until_either_side_writes() {
    let (mut cache, mut kernel) = (new_cache(DType::F32), Serial::default());
    let page = HostCache::PAGE * cache.shape().bytes_per_token();
    append(&mut cache, &step(0, 0..300, Node::ROOT), 0);
    append(&mut cache, &step(1, 0..500, Node::ROOT), 9);
    assert_eq!(kernel.fork(&mut cache, 0, 1, 200), 200);
    assert_eq!(kernel.fork(&mut cache, 0, 2, 999), 300);
    assert_eq!(cache.bytes(), 3 * page);

    append(&mut cache, &step(1, 200..210, Node::ROOT), 1);
    assert_eq!(cache.bytes(), 4 * page);
    append(&mut cache, &step(0, 5..6, Node::ROOT), 2);
    assert_eq!(contents(&cache, 0, 6).unwrap(), [rows(0..5, 64, 0), rows(5..6, 64, 2)].concat());
    cache.truncate(0, 0);
    let forked = [rows(0..200, 64, 0), rows(200..210, 64, 1)].concat();
    assert_eq!(contents(&cache, 1, 210).unwrap(), forked);
    assert_eq!(contents(&cache, 2, 300).unwrap(), rows(0..300, 64, 0));

    assert_eq!(kernel.fork(&mut cache, 2, 2, 128), 128);
    assert_eq!(Outside::default().fork(&mut cache, 2, 1, 100), 0);
    assert_eq!(cache.bytes(), page);
    assert_eq!(kernel.fork(&mut cache, 7, 2, 100), 0);
    assert_eq!(cache.bytes(), 0);
}

#[test]
fn keys_that_were_reserved_but_never_appended_are_neither_read_nor_shared() {
    let mut cache = new_cache(DType::F32);
    append(&mut cache, &step(0, 0..9, Node::ROOT), 0);
    cache.reserve(&step(0, 5..8, Node::ROOT)).unwrap();
    let message = "the number of keys appended to this layer is 5, but 8 was expected";
    assert_eq!(contents(&cache, 0, 8).unwrap_err().to_string(), message);
    assert_eq!(cache.fork(0, 1, 8), 5);
    append(&mut cache, &step(0, 8..9, Node::ROOT), 0);
    assert!(contents(&cache, 0, 9).is_err());
}
