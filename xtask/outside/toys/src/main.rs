//! Runs a checkpoint on a home-made `Attention` and `Comm`, and holds its logits to those of the
//! stock back ends: `outside-toys FOLDER`.

mod attention;
mod comm;

use std::error::Error;

use headspan_attention::Attention;
use headspan_attention_cpu::CpuAttention;
use headspan_comm::{Comm, Solo, conformance};
use headspan_ops::{Activations, CpuOps};
use headspan_parallel::{Grid, Split, Strategy, Work};
use headspan_qwen3::{Checkpoint, Feed, Model, ModelOptions, Prediction, Readout, SharedWeights};
use headspan_tensor::{Cpu, DType};

use crate::attention::ToyAttention;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// That of the exact mode against `transformers`.
const TOLERANCE: f32 = 1e-4;

fn main() -> Result<()> {
    let checkpoint = Checkpoint::open(std::env::args().nth(1).ok_or("give a model's folder")?)?;
    let cpu = Cpu::single_threaded;
    comm::run(3, |comm| Ok(conformance::run(&comm, &cpu())?))?;
    println!("the toy communicator passes the conformance suite");

    let stock = logits(&checkpoint, &Solo::default(), CpuAttention::new(cpu()), Strategy::Auto)?;
    for (ranks, strategy) in [
        (1, Strategy::Headwise),
        (3, Strategy::Headwise),
        (3, Strategy::Sequence),
        (4, Strategy::Hybrid),
        (2, Strategy::Data),
    ] {
        let toy =
            comm::run(ranks, |comm| logits(&checkpoint, &comm, ToyAttention(cpu()), strategy))?;
        assert_eq!(toy.len(), stock.len());
        let errors = toy.iter().zip(&stock).map(|(toy, stock)| (toy - stock).abs());
        // In this order NaN is the largest.
        let error = errors.max_by(f32::total_cmp).ok_or("there are no logits")?;
        println!("{strategy} on {ranks}: {} logits differ by at most {error:.1e}", toy.len());
        assert!(error <= TOLERANCE);
    }
    Ok(())
}

/// On rank 0, the logits of two sequences through a prefill, a step back, and decoding.
fn logits(
    checkpoint: &Checkpoint,
    comm: &impl Comm,
    attention: impl Attention,
    strategy: Strategy,
) -> Result<Vec<f32>> {
    let cpu = attention.device().clone();
    let grid = Grid::new(&cpu, comm, &Split::new(strategy), Work::Model)?;
    let ops = CpuOps::new(cpu).with_activations(Activations::F32);
    let mut options = ModelOptions::default();
    options.kv_cache = DType::F32;
    let mut model =
        Model::load(checkpoint, grid, ops, attention, &options, &SharedWeights::default())?;

    let vocabulary = checkpoint.config().vocabulary as u32;
    let tokens: Vec<_> = (0..70).map(|index| (37 * index + 5) % vocabulary).collect();
    let mut all = [Vec::new(), Vec::new()];
    for (kept, first, second) in [(0, 0..70, 3..12), (60, 7..8, 8..9), (61, 20..21, 0..3)] {
        model.truncate(0, kept);
        let feeds = [(0, first), (1, second)]
            .map(|(sequence, range)| Feed { sequence, tokens: &tokens[range] });
        model.feed(&feeds, Readout::All, |feed, _, prediction| {
            if let Prediction::Logits(logits) = prediction {
                all[feed].extend_from_slice(logits);
            }
        })?;
    }
    Ok(all.concat())
}
