//! Mixtures of experts: their files, and their bits on several ranks.

use std::fs;

use headspan_ops::{Activations, WeightFormat};
use headspan_parallel::{Partition, Split, Strategy, Work};
use headspan_qwen3::{Checkpoint, Config, Experts, weight_bytes};
use headspan_tensor::Cpu;

use crate::{Fixture, Setup, logits_in_chunks};

#[test]
fn experts_of_768_rows_give_one_ranks_bits_on_any_ranks() {
    let mut config = Config::named("qwen3-30b-a3b").unwrap();
    (config.layers, config.vocabulary, config.hidden, config.head_dim) = (2, 40, 256, 8);
    config.experts = Some(Experts::new(5, 2, 768));
    let (checkpoint, tokens) = (Checkpoint::random(config, 3).unwrap(), Vec::from_iter(0..40));
    for weights in [WeightFormat::Native, WeightFormat::Q8] {
        let bits = |ranks, threads, chunk| {
            let split = Split::new(Strategy::Headwise);
            let setup = Setup {
                ranks,
                threads,
                split,
                weights,
                activations: Activations::Auto,
                ..Setup::exact()
            };
            let logits = setup.run(&checkpoint, |model| logits_in_chunks(model, &tokens, chunk));
            Vec::from_iter(logits[0].iter().map(|logit| logit.to_bits()))
        };
        let expected = bits(1, 1, 40);
        assert_eq!(expected.len(), 40 * 40);
        for (ranks, threads, chunk) in [(1, 3, 1), (2, 2, 39), (3, 1, 7), (4, 1, 40), (5, 1, 13)] {
            assert!(bits(ranks, threads, chunk) == expected, "{ranks} ranks, {weights}");
        }
    }
}

#[test]
fn three_ranks_each_hold_about_a_third_of_the_30b_shape() {
    let checkpoint = Checkpoint::random(Config::named("qwen3-30b-a3b").unwrap(), 0).unwrap();
    let held = |strategy, ranks, rank| {
        let partition = Partition::new(&Split::new(strategy), ranks, 1, Work::Model).unwrap();
        let ops = headspan_ops::CpuOps::new(Cpu::single_threaded());
        weight_bytes(&checkpoint, &partition, rank, &ops).unwrap() as f64
    };
    // The published count of its parameters, in bf16.
    let whole = held(Strategy::Headwise, 1, 0);
    assert!((whole / 2.0 / 30.5e9 - 1.0).abs() < 0.005, "{whole}");
    for strategy in [Strategy::Headwise, Strategy::Pipeline] {
        assert!((0..3).all(|rank| held(strategy, 3, rank) < 0.35 * whole), "{strategy}");
    }
}

#[test]
fn checkpoints_that_differ_in_one_expert_have_other_fingerprints() {
    let (original, folder) = (Fixture::folder("qwen3-moe"), tempfile::tempdir().unwrap());
    let mut bytes = fs::read(original.join("model.safetensors")).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let expert = header.info("model.layers.1.mlp.experts.4.down_proj.weight").unwrap();
    bytes[size_of::<u64>() + header_len + expert.data_offsets.0] ^= 1;
    fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    fs::copy(original.join("config.json"), folder.path().join("config.json")).unwrap();
    let fingerprint = |folder| Checkpoint::open(folder).unwrap().fingerprint();
    assert_ne!(fingerprint(folder.path()), fingerprint(&original));
}

#[test]
fn impossible_mixtures_are_refused_by_name() {
    let text = fs::read_to_string(Fixture::folder("qwen3-moe").join("config.json")).unwrap();
    for (field, value, cause) in [
        ("num_experts_per_tok", 6, "`num_experts_per_tok` is 6, but must be from 1 to 5"),
        ("num_local_experts", 0, "`num_local_experts` is 0"),
        ("decoder_sparse_step", 0, "`decoder_sparse_step` is 0"),
        ("moe_intermediate_size", 1 << 30, "`moe_intermediate_size` is 1073741824"),
    ] {
        let mut config: serde_json::Value = serde_json::from_str(&text).unwrap();
        config[field] = value.into();
        let error = Config::from_json(&config.to_string()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
