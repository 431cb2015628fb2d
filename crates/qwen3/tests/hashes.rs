//! One recorded hash of the fixtures' logits for each number format.
//!
//! Every vector set must give it, however the tokens are cut into feeds: CI also runs this on an
//! emulated Arm CPU. A change of hash changes every seed's reply, so it is a change to announce.

use std::path::Path;

use headspan_attention_cpu::{CpuAttention, Isa};
use headspan_comm::Solo;
use headspan_ops::{Activations, CpuOps, WeightFormat};
use headspan_parallel::{Grid, Split, Work};
use headspan_qwen3::{Checkpoint, Feed, Model, ModelOptions, Prediction, Readout, SharedWeights};
use headspan_tensor::{Cpu, DType};

/// Weights in bf16, f32 and f16, with `llama3`, plain and YaRN angles.
const FIXTURES: [&str; 3] = ["llama", "qwen3-untied-sharded", "qwen3-yarn"];
/// One prefill over three tiles of keys, and the same tokens through every path.
const CUTS: [&[usize]; 2] = [&[135], &[1, 61, 1, 1, 1, 3, 56, 8, 2, 1]];

const CACHES: [DType; 4] = [DType::F32, DType::F16, DType::Bf16, DType::I8];
/// For each of [`CACHES`].
const RECORDED: [(WeightFormat, Activations, [u32; 4]); 4] = [
    (WeightFormat::Native, Activations::F32, [0xb22d_d84b, 0xe3dc_534f, 0xb060_36d7, 0x9aef_7b2c]),
    (WeightFormat::Native, Activations::Bf16, [0x3d28_2004, 0x114f_2081, 0x0d06_4d7a, 0x6839_7868]),
    (WeightFormat::Q8, Activations::F32, [0xbfb3_9b2c, 0xe828_9ffc, 0x0c38_c2f4, 0xd338_589c]),
    (WeightFormat::Q8, Activations::Bf16, [0xbfb3_9b2c, 0x2bf4_5536, 0xb659_f44e, 0x69e6_71dc]),
];

#[derive(Debug, Clone, Copy)]
struct Setup {
    isa: Isa,
    weights: WeightFormat,
    activations: Activations,
    cache: DType,
}

impl Setup {
    fn logits(self, fixture: &str, cuts: &[usize]) -> Vec<f32> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture);
        let (checkpoint, cpu) = (Checkpoint::open(&folder).unwrap(), Cpu::single_threaded());
        let grid =
            Grid::new(&cpu, &Solo::new(cpu.clone()), &Split::default(), Work::Model).unwrap();
        let ops = CpuOps::new(cpu.clone()).with_isa(self.isa).unwrap();
        let ops = ops.with_weights(self.weights).with_activations(self.activations);
        // As the engine sets it.
        let rounds = self.activations == Activations::Bf16 && self.cache != DType::F32;
        let attention =
            CpuAttention::new(cpu).with_isa(self.isa).unwrap().with_bf16_products(rounds);
        let (mut options, shared) = (ModelOptions::default(), SharedWeights::default());
        options.kv_cache = self.cache;
        let mut model = Model::load(&checkpoint, grid, ops, attention, &options, &shared).unwrap();

        let (mut prompt, mut all) =
            ((0..).map(|index: u32| (index * index + 7 * index) % 101), Vec::<f32>::new());
        for &len in cuts {
            let tokens: Vec<_> = prompt.by_ref().take(len).collect();
            let deliver = |_, _, prediction: Prediction| {
                let Prediction::Logits(logits) = prediction else {
                    panic!("logits were asked for")
                };
                all.extend(logits);
            };
            model.feed(&[Feed { sequence: 0, tokens: &tokens }], Readout::All, deliver).unwrap();
        }
        assert!(all.len() == 135 * 101 && all.iter().all(|logit| logit.is_finite()));
        all
    }

    /// FNV-1a.
    fn hash(self, cuts: &[usize]) -> u32 {
        let logits = FIXTURES.into_iter().flat_map(|fixture| self.logits(fixture, cuts));
        let bytes = logits.flat_map(f32::to_le_bytes);
        bytes.fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
    }
}

#[test]
fn every_vector_set_and_every_cut_gives_the_recorded_logits() {
    for isa in Isa::available().into_iter().filter(|&isa| isa != Isa::Portable) {
        for cuts in CUTS {
            let actual = RECORDED.map(|(weights, activations, _)| {
                let hashes =
                    CACHES.map(|cache| Setup { isa, weights, activations, cache }.hash(cuts));
                (weights, activations, hashes)
            });
            assert!(actual == RECORDED, "{isa}, in feeds of {cuts:?}, gives {actual:x?}");
        }
    }
}
