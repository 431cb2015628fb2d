//! The KV cache, driven as a model drives it.

use std::ops::Range;

use headspan_attention::*;
use headspan_attention_cuda::{CudaAttention, Rung};
use headspan_tensor::{DType, Device, Slice, bf16};

use crate::support::{assert_close, gpu, random, tolerance, widened};

const HEADS: Heads = Heads::new(2, 1, 64);
/// A token's queries, key and value lie side by side.
const TOKEN: Layout = Layout { sequence: None, head: 64, token: 4 * 64 };
const MOST_TOKENS: usize = 600;

struct Driver<D: Device, A: Attention<D>> {
    kernel: A,
    cache: A::Cache,
    plan: A::Plan,
    qkv: D::Buffer<f32>,
    out: D::Buffer<f32>,
    replay: bool,
    /// How often a step's work was called, and not replayed.
    calls: usize,
}

impl<D: Device, A: Attention<D>> Driver<D, A> {
    fn new(mut kernel: A, dtype: DType) -> Self {
        let cache = kernel.cache(CacheShape { layers: 2, heads: HEADS, dtype }).unwrap();
        let [qkv, out] =
            [(); 2].map(|()| kernel.device().zeros(MOST_TOKENS * TOKEN.token).unwrap());
        Self { kernel, cache, plan: A::Plan::default(), qkv, out, replay: true, calls: 0 }
    }

    /// Appends each sequence's new tokens, times `gain`, to layer 1 and attends to it. The cache
    /// keeps the positions that `kept` gives.
    fn step(
        &mut self,
        new: &[(usize, Range<usize>)],
        gain: f32,
        kept: fn(usize) -> Positions,
    ) -> Result<Vec<f64>> {
        let Self { kernel, cache, plan, qkv, out, replay, calls } = self;
        let mut problem = Problem::new(HEADS, []).with_mask(Mask::causal());
        problem.sequences.extend(new.iter().map(|(id, tokens)| Sequence {
            keys: kept(tokens.end),
            ..Sequence::whole(*id, tokens.len(), tokens.end)
        }));
        let seeds =
            new.iter().flat_map(|(id, tokens)| tokens.clone().map(move |token| id * 1000 + token));
        // Sixty-fourths, which both 16-bit types hold.
        let numbers = seeds.flat_map(|seed| random::<f32>(TOKEN.token, seed as u64));
        let numbers: Vec<_> = numbers.map(|x| (x * 64.0).trunc() / 64.0 * gain).collect();
        let device = kernel.device().clone();
        device.upload::<f32>(&numbers, &mut qkv[0..numbers.len()])?;

        kernel.replan(&problem, plan)?;
        let key = kernel.reserve(cache, plan)?;
        let [q, k, v] = [0, 128, 192].map(|start| Operand::new(&qkv[start..qkv.len()], TOKEN));
        let out = &mut out[0..problem.rows() * 64];
        device.step(replay.then_some(key), || {
            *calls += 1;
            kernel.append(cache, 1, plan, k, v)?;
            kernel.attend_cached(cache, 1, plan, q, Output::new(out))
        })?;
        Ok(widened(&device.to_vec::<f32>(out)?))
    }

    fn export(&mut self, keys: usize) -> Vec<bf16> {
        let device = self.kernel.device().clone();
        let mut both = device.zeros::<bf16>(2 * keys * 64).unwrap();
        let (k, v) = both.split_at_mut(keys * 64);
        self.kernel.export::<bf16>(&self.cache, 1, &self.plan, k, v).unwrap();
        device.to_vec::<bf16>(&both).unwrap()
    }
}

fn whole(end: usize) -> Positions {
    (0..end).into()
}

fn shard(end: usize) -> Positions {
    Positions::interleaved(0..end, 32, 0..16)
}

#[test]
#[ignore = "needs a GPU"]
fn chunks_and_single_tokens_equal_the_reference_whatever_stale_slots_hold() {
    type Kept = fn(usize) -> Positions;
    for (dtype, kept) in [(DType::F32, shard as Kept), (DType::F16, shard), (DType::Bf16, whole)] {
        let mut reference = Driver::new(Serial::default(), dtype);
        let mut ours = Driver::new(CudaAttention::new(gpu()).unwrap(), dtype);
        let ends = [0, 100, 101, 127, 128, 129, 131, 500, 513, 514];
        for (turn, ends) in ends.windows(2).enumerate() {
            let new = [(7, ends[0]..ends[1]), (2, turn..turn + 1)];
            ours.step(&[(7, ends[0]..ends[1] + 5)], f32::NAN, kept).unwrap();
            ours.kernel.truncate(&mut ours.cache, 7, kept(ends[0]).len());
            let (actual, expected) = (ours.step(&new, 1.0, kept), reference.step(&new, 1.0, kept));
            let tolerance = tolerance(dtype, ours.kernel.last_rungs());
            assert_close(&actual.unwrap(), &expected.unwrap(), tolerance, &(dtype, ends));
        }
        let keys = kept(514).len() + kept(9).len();
        assert!(ours.export(keys) == reference.export(keys), "{dtype}");

        [7, 2].into_iter().for_each(|id| ours.kernel.truncate(&mut ours.cache, id, 0));
        assert_eq!(ours.cache.bytes(), 0);
        let gap = ours.step(&[(7, 5..6)], 1.0, kept).unwrap_err();
        assert_eq!(gap.to_string(), "the number of cached keys is 0, but 5 was expected");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn decode_by_replay_gives_the_bits_of_decode_without_it_while_the_cache_grows() {
    for (dtype, rung) in [(DType::Bf16, Rung::Decode), (DType::F32, Rung::Plain)] {
        let [direct, replayed] = [false, true].map(|replay| {
            let mut driver =
                Driver { replay, ..Driver::new(CudaAttention::new(gpu()).unwrap(), dtype) };
            driver.step(&[(0, 0..506), (1, 0..3)], 1.0, whole).unwrap();
            let step = |n: usize| {
                driver.step(&[(0, 506 + n..507 + n), (1, 3 + n..4 + n)], 1.0, whole).unwrap()
            };
            let results: Vec<_> = (0..12).map(step).collect();
            if rung.runs_on(gpu().card().capability) {
                assert_eq!(driver.kernel.last_rungs(), [rung]);
            }
            (results, driver.calls)
        });
        assert!(direct.0 == replayed.0, "{dtype}");
        // The prompt, a run and a recording, which outlives the cache's move.
        assert_eq!((direct.1, replayed.1), (13, 3));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_outlives_the_sequences_that_come_and_go_in_its_batch() {
    let [direct, replayed] = [false, true].map(|replay| {
        let mut driver =
            Driver { replay, ..Driver::new(CudaAttention::new(gpu()).unwrap(), DType::Bf16) };
        let mut results = Vec::new();
        for turn in 0..12 {
            let (guest, token) = (1 + turn / 3, turn % 3);
            let new = [(0, turn..turn + 1), (guest, token..token + 1)];
            results.push(driver.step(&new, 1.0, whole).unwrap());
            if token == 2 {
                driver.kernel.truncate(&mut driver.cache, guest, 0);
            }
        }
        (results, driver.calls)
    });
    assert!(direct.0 == replayed.0);
    assert_eq!((direct.1, replayed.1), (12, 2));
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_is_not_replayed_on_a_freed_sequence() {
    for drops_cache in [false, true] {
        let mut driver = Driver::new(CudaAttention::new(gpu()).unwrap(), DType::Bf16);
        for token in 0..4 {
            driver.step(&[(0, token..token + 1)], 1.0, whole).unwrap();
        }
        let key = driver.kernel.reserve(&mut driver.cache, &driver.plan).unwrap();
        let device = driver.kernel.device().clone();
        let is_replayed = || {
            let mut is_called = false;
            let work = || -> Result<()> {
                is_called = true;
                Ok(())
            };
            device.step(Some(key), work).unwrap();
            !is_called
        };
        assert!(is_replayed());
        if drops_cache {
            drop(driver.cache);
        } else {
            driver.kernel.truncate(&mut driver.cache, 0, 0);
        }
        assert!(!is_replayed());
    }
}
