//! The model on one GPU, against `transformers` and against itself.

use std::path::{Path, PathBuf};

use headspan_attention_cuda::CudaAttention;
use headspan_comm::{Comm, conformance};
use headspan_cuda::CudaOps;
use headspan_engine::launch::{CommKind, DeviceKind, Gpu, LaunchError, LaunchOptions, Ranks};
use headspan_ops::Activations;
use headspan_parallel::{Grid, Split, Strategy, Work};
use headspan_qwen3::{Checkpoint, Feed, Model, ModelOptions, Prediction, Readout, SharedWeights};
use headspan_tensor::DType;

use crate::error;

type Precision = (Activations, DType);
const EXACT: Precision = (Activations::F32, DType::F32);
const BF16: Precision = (Activations::Bf16, DType::Bf16);

/// Each fixture, with the largest error of `transformers` in bf16 against itself in f32, as
/// `bf16_errors.py` prints it.
const FIXTURES: [(&str, f32); 5] = [
    ("llama", 0.0468),
    ("qwen3-16-heads", 0.0968),
    ("qwen3-tied", 0.1288),
    ("qwen3-untied-sharded", 0.2316),
    ("qwen3-yarn", 0.1861),
];

struct Fixture {
    checkpoint: Checkpoint,
    tokens: Vec<u32>,
    logits: Vec<f32>,
}

pub(super) fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../qwen3/tests/fixtures").join(name)
}

impl Fixture {
    fn open(name: &str) -> Self {
        let bytes = std::fs::read(folder(name).join("expected.safetensors")).unwrap();
        let expected = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let data = |name| expected.tensor(name).unwrap().data();
        let tokens = bytemuck::pod_collect_to_vec::<u8, i64>(data("tokens"));
        Self {
            checkpoint: Checkpoint::open(folder(name)).unwrap(),
            tokens: tokens.into_iter().map(|token| token as u32).collect(),
            logits: bytemuck::pod_collect_to_vec(data("logits")),
        }
    }

    /// On rank 0, every token's logits, with the last `decoded` tokens fed one at a time.
    fn run(
        &self,
        gpu: &Gpu,
        strategy: Strategy,
        (activations, cache): Precision,
        decoded: usize,
    ) -> Vec<f32> {
        let grid = Grid::new(&gpu.device, &gpu.comm, &Split::new(strategy), Work::Model).unwrap();
        let ops = CudaOps::new(gpu.device.clone()).unwrap().with_activations(activations);
        let attention = CudaAttention::new(gpu.device.clone()).unwrap();
        let (mut options, unshared) = (ModelOptions::default(), SharedWeights::default());
        options.kv_cache = cache;
        let mut model =
            Model::load(&self.checkpoint, grid, ops, attention, &options, &unshared).unwrap();

        let (prompt, rest) = self.tokens.split_at(self.tokens.len() - decoded);
        let mut all = Vec::new();
        for tokens in [prompt].into_iter().chain(rest.chunks(1)) {
            let deliver = |_, _, prediction: Prediction| match prediction {
                Prediction::Logits(logits) => all.extend(logits),
                _ => panic!("logits were asked for"),
            };
            model.feed(&[Feed { sequence: 0, tokens }], Readout::All, deliver).unwrap();
        }
        all
    }
}

/// Runs `work` on `ranks` threads, or on this process's rank under a launcher.
pub(super) fn on_gpus(ranks: usize, comm: CommKind, work: fn(&Gpu)) {
    let mut options = LaunchOptions::default();
    (options.device, options.comm, options.ranks) = (DeviceKind::Cuda, comm, Some(ranks));
    let job = move |rank: headspan_engine::launch::Rank| {
        work(rank.gpu.as_ref().unwrap());
        Ok::<_, LaunchError>(())
    };
    Ranks::run(&options, job).unwrap();
}

pub(super) fn conforms(gpu: &Gpu) {
    conformance::run(&gpu.comm, &gpu.device).unwrap();
}

pub(super) fn runs_every_strategy(gpu: &Gpu) {
    let fixture = Fixture::open("qwen3-16-heads");
    for strategy in [
        Strategy::Headwise,
        Strategy::Sequence,
        Strategy::Hybrid,
        Strategy::Data,
        Strategy::Pipeline,
    ] {
        let logits = fixture.run(gpu, strategy, EXACT, 4);
        if gpu.comm.rank() == 0 {
            assert!(error(&logits, &fixture.logits) <= 1e-4, "{strategy}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_fixture_matches_transformers_in_f32_and_in_bf16() {
    on_gpus(1, CommKind::Auto, |gpu| {
        for (name, their_error) in FIXTURES {
            let fixture = Fixture::open(name);
            let [exact, rounded] = [EXACT, BF16].map(|precision| {
                error(&fixture.run(gpu, Strategy::Auto, precision, 4), &fixture.logits)
            });
            println!("{name}: {exact:e} in f32, and {rounded} in bf16 against {their_error}");
            assert!(exact <= 1e-4 && rounded <= 2.0 * their_error);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gguf_files_match_transformers_with_biases_experts_and_replay() {
    on_gpus(1, CommKind::Auto, |gpu| {
        for name in ["llama-4-heads", "qwen2", "qwen3-tied", "qwen3-moe", "granite-moe"] {
            let checkpoint = Checkpoint::open(folder(&format!("gguf/{name}.gguf"))).unwrap();
            let fixture = Fixture { checkpoint, ..Fixture::open(name) };
            let error = error(&fixture.run(gpu, Strategy::Auto, EXACT, 4), &fixture.logits);
            assert!(error <= 1e-4, "{name}: {error}");
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn replay_gives_the_bits_of_decoding_without_it() {
    on_gpus(1, CommKind::Auto, |gpu| {
        let fixture = Fixture::open("qwen3-tied");
        for precision in [EXACT, BF16] {
            let [replayed, launched] = [true, false].map(|replays| {
                gpu.device.set_replay(replays);
                fixture.run(gpu, Strategy::Auto, precision, 8)
            });
            assert_eq!(error(&replayed, &launched), 0.0);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn threads_that_share_a_gpu_conform() {
    for ranks in [3, 4] {
        on_gpus(ranks, CommKind::Shm, conforms);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn threads_that_share_a_gpu_run_every_strategy() {
    for ranks in [3, 4] {
        on_gpus(ranks, CommKind::Shm, runs_every_strategy);
    }
}
