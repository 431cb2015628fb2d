//! A model with the heads of a real one, which reach the fast kernels, against the CPU.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use headspan_attention::Attention;
use headspan_attention_cpu::CpuAttention;
use headspan_attention_cuda::{CudaAttention, Rung};
use headspan_comm::{Comm, Solo};
use headspan_cuda::CudaOps;
use headspan_engine::launch::{CommKind, Gpu};
use headspan_ops::{Activations, CpuOps, Ops};
use headspan_parallel::{Grid, Split, Strategy, Work};
use headspan_qwen3::{Checkpoint, Config, Input, Model, ModelOptions, SharedWeights, Values, Want};
use headspan_tensor::{Cpu, DType, Device};

use super::model::on_gpus;
use crate::launches::{self, Launches};

const VOCABULARY: usize = 101;
/// Past a cache's first room, and long enough that the last tile of queries sees five of keys.
const LONG_PROMPT: usize = 530;
/// The decoding steps of each batch: one runs, one is recorded, and one is replayed.
const DECODED: usize = 3;

fn checkpoint() -> Checkpoint {
    let mut config = Config::named("qwen3-0.6b").unwrap();
    (config.vocabulary, config.hidden, config.intermediate) = (VOCABULARY, 64, 96);
    (config.layers, config.heads, config.kv_heads) = (2, 4, 2);
    assert_eq!(config.head_dim, 128);
    Checkpoint::random(config, 1).unwrap()
}

/// The logits of each step, and then its hidden states. Each has its own scale and its own error.
type Outputs = Vec<Vec<f32>>;

fn distance(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum::<f32>().sqrt()
}

/// Sequences take turns at each kind of readout.
fn want(sequence: usize) -> Want {
    match sequence % 5 {
        0 => Want::Logits { last: 40 },
        1 => Want::Hidden { last: 2 },
        2 => Want::Top { last: 2, k: 5, below: VOCABULARY - 1 },
        3 => Want::Chosen { last: 1, ids: vec![100, 0, 50] },
        _ => Want::Nothing,
    }
}

/// What a server might ask: batches of 1, 3 and 33, which prompts join while the others decode.
fn serve<D: Device>(
    grid: Grid<impl Comm<D>>,
    ops: impl Ops<D>,
    attention: impl Attention<D>,
    kv_cache: DType,
) -> Outputs {
    let (mut options, unshared) = (ModelOptions::default(), SharedWeights::default());
    (options.kv_cache, options.step_tokens) = (kv_cache, Some(4096));
    let mut model = Model::load(&checkpoint(), grid, ops, attention, &options, &unshared).unwrap();

    let mut outputs = Outputs::new();
    for (batch, turn) in [1, 3, 33].into_iter().flat_map(|n| (0..=DECODED).map(move |t| (n, t))) {
        if (batch, turn) == (33, DECODED) {
            // One request ends, and another takes its place.
            model.truncate(5, 0);
        }
        let input = |sequence| {
            let past = model.len(sequence);
            let prompt = [LONG_PROMPT, 70, 5].get(sequence).filter(|_| past == 0);
            let positions = past..past + prompt.unwrap_or(&1);
            let tokens = positions.map(|at| ((at * at + 37 * sequence) % VOCABULARY) as u32);
            Input::new(sequence, tokens.collect::<Vec<_>>(), want(sequence))
        };
        let (inputs, mut step): (Vec<_>, _) = ((0..batch).map(input).collect(), BTreeMap::new());
        model
            .run(&inputs, |it| drop(step.insert((it.input, it.token), it.into_static().values)))
            .unwrap();
        let (mut logits, mut states) = (Vec::new(), Vec::new());
        for values in step.into_values() {
            match values {
                Values::Logits(values) | Values::Chosen(values) => logits.extend(&*values),
                Values::Top(top) => logits.extend(top.iter().map(|best| best.logit)),
                Values::Hidden(state) => states.extend(&*state),
            }
        }
        outputs.extend([logits, states].into_iter().filter(|part| !part.is_empty()));
    }
    outputs
}

fn on_cpu(activations: Activations, kv_cache: DType) -> Outputs {
    let (cpu, split) = (Cpu::single_threaded(), Split::new(Strategy::Auto));
    let grid = Grid::new(&cpu, &Solo::default(), &split, Work::Model).unwrap();
    let ops = CpuOps::new(cpu.clone()).with_activations(activations);
    serve(grid, ops, CpuAttention::new(cpu), kv_cache)
}

/// Requires that bf16 on the GPU is as near to the CPU's f32 as twice the CPU's own bf16.
fn assert_matches_the_cpu(outputs: &Outputs) {
    static EXACT: LazyLock<Outputs> = LazyLock::new(|| on_cpu(Activations::F32, DType::F32));
    static ROUNDED: LazyLock<Outputs> = LazyLock::new(|| on_cpu(Activations::Bf16, DType::Bf16));
    assert_eq!(outputs.len(), EXACT.len());
    let ratio = |part: usize| {
        distance(&outputs[part], &EXACT[part]) / distance(&ROUNDED[part], &EXACT[part])
    };
    let ratios: Vec<_> = (0..outputs.len()).map(ratio).collect();
    println!("the errors, over the CPU's own in bf16: {ratios:.2?}");
    assert!(!ratios.is_empty() && ratios.iter().all(|&ratio| ratio <= 2.0));
}

fn on_gpu(gpu: &Gpu, strategy: Strategy) -> (Outputs, Launches) {
    let grid = Grid::new(&gpu.device, &gpu.comm, &Split::new(strategy), Work::Model).unwrap();
    let ops = CudaOps::new(gpu.device.clone()).unwrap();
    let attention = CudaAttention::new(gpu.device.clone()).unwrap();
    launches::during(|| serve(grid, ops, attention, DType::Bf16))
}

/// The kernels of prefill and of decode on this card.
fn best_kernels(gpu: &Gpu) -> [&'static str; 2] {
    match [Rung::Hopper, Rung::Flash].map(|rung| rung.runs_on(gpu.device.card().capability)) {
        [true, _] => ["prefill_sm90", "decode"],
        [_, true] => ["prefill_sm80", "decode"],
        _ => ["plain"; 2],
    }
}

#[track_caller]
fn assert_ran(launches: &Launches, kernels: &[&str]) {
    assert!(kernels.iter().all(|&kernel| launches.contains_key(kernel)), "{launches:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn one_rank_matches_the_cpu_and_replay_changes_no_bit() {
    on_gpus(1, CommKind::Auto, |gpu| {
        let (replayed, launches) = on_gpu(gpu, Strategy::Auto);
        assert_matches_the_cpu(&replayed);
        let kernels = best_kernels(gpu);
        assert_ran(&launches, &kernels);
        // The first is what feeds cuBLAS on the tensor cores.
        assert_ran(&launches, &["narrow_to_bf16", "product", "sort_tiles"]);
        assert_eq!(launches.contains_key("plain"), kernels.contains(&"plain"));
        // All but the first decoding step of each batch, the one after a request's end included.
        assert!(launches["graph"] >= 3 * (DECODED - 1), "{launches:?}");

        gpu.device.set_replay(false);
        let (launched, launches) = on_gpu(gpu, Strategy::Auto);
        assert!(launched == replayed && !launches.contains_key("graph"));
    });
}

/// All ranks call this together.
fn matches_the_cpu_under(strategy: Strategy, gpu: &Gpu) {
    let (outputs, launches) = on_gpu(gpu, strategy);
    if gpu.comm.rank() == 0 {
        assert_matches_the_cpu(&outputs);
        assert_ran(&launches, &best_kernels(gpu));
        if matches!(strategy, Strategy::Sequence | Strategy::Hybrid) {
            assert_ran(&launches, &["merge"]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn headwise_matches_the_cpu() {
    on_gpus(2, CommKind::Shm, |gpu| matches_the_cpu_under(Strategy::Headwise, gpu));
}

#[test]
#[ignore = "needs a GPU"]
fn sequence_matches_the_cpu() {
    on_gpus(3, CommKind::Shm, |gpu| matches_the_cpu_under(Strategy::Sequence, gpu));
}

#[test]
#[ignore = "needs a GPU"]
fn hybrid_matches_the_cpu() {
    on_gpus(4, CommKind::Shm, |gpu| matches_the_cpu_under(Strategy::Hybrid, gpu));
}

#[test]
#[ignore = "needs a GPU"]
fn data_matches_the_cpu() {
    on_gpus(2, CommKind::Shm, |gpu| matches_the_cpu_under(Strategy::Data, gpu));
}
