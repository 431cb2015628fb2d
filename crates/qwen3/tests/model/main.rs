//! The forward pass against `transformers`, and against itself on other rank counts.

mod experts;
mod gguf;
mod one_answer;
mod ranks;
mod transformers;
mod wants;

use std::path::{Path, PathBuf};
use std::time::Duration;

use headspan_attention_cpu::{Algorithm, CpuAttention, Isa};
use headspan_comm_shm::ShmComm;
use headspan_ops::{Activations, CpuOps, WeightFormat};
use headspan_parallel::{Grid, Split, Work};
use headspan_qwen3::{Checkpoint, Feed, ModelOptions, Prediction, Readout, SharedWeights};
use headspan_tensor::{Cpu, DType};

type Model = headspan_qwen3::Model<Cpu, CpuOps, CpuAttention, ShmComm>;

struct Fixture {
    checkpoint: Checkpoint,
    tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl Fixture {
    fn folder(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
    }

    fn open(name: &str) -> Self {
        let folder = Self::folder(name);
        let bytes = std::fs::read(folder.join("expected.safetensors")).unwrap();
        let expected = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let data = |name| expected.tensor(name).unwrap().data();
        Self {
            checkpoint: Checkpoint::open(&folder).unwrap(),
            tokens: data("tokens")
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| i64::from_le_bytes(bytes) as u32)
                .collect(),
            logits: data("logits")
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| f32::from_le_bytes(bytes))
                .collect(),
        }
    }
}

#[derive(Debug, Clone)]
struct Setup {
    ranks: usize,
    threads: usize,
    split: Split,
    isa: Isa,
    algorithm: Algorithm,
    weights: WeightFormat,
    activations: Activations,
    options: ModelOptions,
}

impl Setup {
    /// The exact mode, on one thread.
    fn exact() -> Self {
        let mut options = ModelOptions::default();
        options.kv_cache = DType::F32;
        Self {
            ranks: 1,
            threads: 1,
            split: Split::default(),
            isa: Isa::best(),
            algorithm: Algorithm::OnlineSoftmax,
            weights: WeightFormat::Native,
            activations: Activations::F32,
            options,
        }
    }

    /// Each rank's result.
    fn run<R: Send>(
        &self,
        checkpoint: &Checkpoint,
        work: impl Fn(&mut Model) -> R + Sync,
    ) -> Vec<R> {
        let shared = SharedWeights::default();
        headspan_comm_shm::run(self.ranks, Duration::from_secs(120), |comm| {
            let cpu = Cpu::new(self.threads).unwrap();
            let grid = Grid::new(&cpu, &comm, &self.split, Work::Model).unwrap();
            let ops = CpuOps::new(cpu.clone())
                .with_weights(self.weights)
                .with_activations(self.activations);
            let attention = CpuAttention::new(cpu)
                .with_algorithm(self.algorithm)
                .with_bf16_products(self.activations == Activations::Bf16);
            let (ops, attention) =
                (ops.with_isa(self.isa).unwrap(), attention.with_isa(self.isa).unwrap());
            work(
                &mut Model::load(checkpoint, grid, ops, attention, &self.options, &shared).unwrap(),
            )
        })
    }
}

/// Every token's logits for each of a batch of sequences; empty but on rank 0.
fn all_logits(model: &mut Model, batch: &[&[u32]]) -> Vec<Vec<f32>> {
    let feeds: Vec<_> =
        batch.iter().enumerate().map(|(sequence, tokens)| Feed { sequence, tokens }).collect();
    let mut all = vec![Vec::new(); batch.len()];
    let deliver = |feed: usize, token: usize, prediction: Prediction| {
        let Prediction::Logits(logits) = prediction else { panic!("logits were asked for") };
        assert_eq!(all[feed].len(), token * logits.len());
        all[feed].extend(logits);
    };
    model.feed(&feeds, Readout::All, deliver).unwrap();
    all
}

/// Feeds one sequence from its start, `chunk` tokens at a time.
fn logits_in_chunks(model: &mut Model, tokens: &[u32], chunk: usize) -> Vec<f32> {
    model.truncate(0, 0);
    tokens.chunks(chunk).flat_map(|chunk| all_logits(model, &[chunk]).remove(0)).collect()
}

/// NaN fails.
#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, context: &dyn std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len());
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!((a - e).abs() <= tolerance, "{context:?}: logit {index} is {a}, not {e}");
    }
}
