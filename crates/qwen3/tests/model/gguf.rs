//! GGUF files against `transformers`: some from llama.cpp's converter, and some in every block type.

#[path = "../../../gguf/tests/writer/mod.rs"]
mod writer;

use std::path::{Path, PathBuf};

use headspan_gguf::Encoding;
use headspan_ops::Activations;
use headspan_parallel::{Split, Strategy};
use headspan_qwen3::{Checkpoint, CheckpointError};
use safetensors::SafeTensors;
use serde_json::json;

use self::writer::{Tensor, Writer};
use crate::{Fixture, Setup, assert_close, logits_in_chunks};

/// As in `fixtures/gguf/write.py`.
const POOL: u32 = 31;
const MIXED: &str =
    "Q6_K Q5_K Q4_0 Q4_0 Q2_K Q8_0 IQ4_XS Q3_K Q4_K Q4_K F16 IQ4_NL BF16 Q5_1 Q4_1 Q5_0";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/gguf").join(name)
}

fn recorded<T: bytemuck::Pod>(name: &str) -> Vec<T> {
    static FILE: &[u8] = include_bytes!("../fixtures/gguf/blocks.safetensors");
    bytemuck::pod_collect_to_vec(
        SafeTensors::deserialize(FILE).unwrap().tensor(name).unwrap().data(),
    )
}

fn tokens() -> Vec<u32> {
    recorded::<i64>("tokens").into_iter().map(|token| token as u32).collect()
}

fn pick(tensor: usize, count: usize) -> impl Iterator<Item = usize> {
    (0..count as u32).map(move |index| {
        let mixed = (index + ((tensor as u32) << 20)).wrapping_mul(0x9e37_79b1);
        (((mixed ^ (mixed >> 15)).wrapping_mul(0x85eb_ca6b) >> 16) % POOL) as usize
    })
}

/// The tensors in the order of `transformers`, each with its rows, or with its length and no columns.
fn layout(architecture: &str) -> Vec<(String, Vec<usize>)> {
    let mut layer = Vec::new();
    for (name, rows) in [("attn_q", 256), ("attn_k", 128), ("attn_v", 128)] {
        layer.push((format!("{name}.weight"), vec![rows, 256]));
        layer.extend((architecture == "qwen2").then(|| (format!("{name}.bias"), vec![rows])));
    }
    let head_norms =
        if architecture == "qwen3" { &["attn_q_norm", "attn_k_norm"][..] } else { &[] };
    for (names, shape) in [
        (&["attn_output"][..], &[256, 256][..]),
        (head_norms, &[64]),
        (&["ffn_gate", "ffn_up", "ffn_down"], &[256, 256]),
        (&["attn_norm", "ffn_norm"], &[256]),
    ] {
        layer.extend(names.iter().map(|name| (format!("{name}.weight"), shape.into())));
    }
    let mut all = vec![("token_embd.weight".into(), vec![37, 256])];
    for index in 0..2 {
        all.extend(
            layer.iter().map(|(name, shape)| (format!("blk.{index}.{name}"), shape.clone())),
        );
    }
    all.extend([("output_norm.weight".into(), vec![256]), ("output.weight".into(), vec![37, 256])]);
    all
}

/// A model whose matrices have these types, in turn.
fn model(architecture: &str, types: &str) -> Writer {
    let mut file = Writer::default().with(json!({"general.architecture": architecture}));
    for (key, value) in [
        ("block_count", json!(2)),
        ("context_length", json!(64)),
        ("embedding_length", json!(256)),
        ("feed_forward_length", json!(256)),
        ("attention.head_count", json!(4)),
        ("attention.head_count_kv", json!(2)),
        ("attention.layer_norm_rms_epsilon", json!(1e-6)),
        ("rope.freq_base", json!(1e4)),
    ] {
        file.keys.insert(format!("{architecture}.{key}"), value);
    }
    let mut types = types.split(' ').cycle();
    for (number, (name, shape)) in layout(architecture).into_iter().enumerate() {
        let len = shape.iter().product();
        let tensor = if shape.len() == 1 {
            Tensor::vector(&Vec::from_iter(pick(number, len).map(|at| 0.5 + at as f32 / 32.0)))
        } else {
            let name = types.next().unwrap();
            let encoding = Encoding::ALL.iter().find(|encoding| encoding.name() == name).unwrap();
            let (pool, size) = (recorded::<u8>(&format!("blocks.{name}")), encoding.block_bytes());
            let mut bytes = Vec::new();
            for at in pick(number, len / encoding.block_len()) {
                bytes.extend_from_slice(&pool[at * size..][..size]);
            }
            Tensor { shape, type_id: encoding.id(), bytes }
        };
        file.tensors.insert(name, tensor);
    }
    file
}

fn open(file: &Writer) -> Result<Checkpoint, CheckpointError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    file.save(&path);
    Checkpoint::open(path)
}

fn logits(setup: &Setup, checkpoint: &Checkpoint, tokens: &[u32], chunk: usize) -> Vec<f32> {
    setup.run(checkpoint, |model| logits_in_chunks(model, tokens, chunk)).remove(0)
}

#[test]
fn converted_files_give_the_logits_of_their_safetensors() {
    for name in ["llama-4-heads", "qwen2", "qwen3-tied", "qwen3-moe", "granite-moe"] {
        let original = Fixture::open(name);
        let converted = Checkpoint::open(fixture(&format!("{name}.gguf"))).unwrap();
        let [actual, own] = [&converted, &original.checkpoint]
            .map(|checkpoint| logits(&Setup::exact(), checkpoint, &original.tokens, 13));
        assert_close(&actual, &original.logits, 1e-4, &name);
        assert_close(&actual, &own, 1e-5, &name);
    }
}

#[test]
fn every_type_matches_transformers_on_the_decoded_weights() {
    let uniform = Encoding::ALL.iter().map(|encoding| ("qwen3", encoding.name(), encoding.name()));
    let mixed = ["qwen3", "qwen2", "llama"].map(|architecture| (architecture, "mixed", MIXED));
    for (architecture, name, types) in uniform.chain(mixed) {
        let checkpoint = open(&model(architecture, types)).unwrap();
        let expected = recorded(&format!("logits.{architecture}.{name}"));
        for chunk in [11, 1] {
            let actual = logits(&Setup::exact(), &checkpoint, &tokens(), chunk);
            assert_close(&actual, &expected, 1e-4, &(architecture, name, chunk));
        }
    }
}

#[test]
fn mixed_types_and_biases_give_one_ranks_bits() {
    for architecture in ["qwen2", "llama"] {
        let checkpoint = open(&model(architecture, MIXED)).unwrap();
        for (activations, chunk) in
            [(Activations::F32, 12), (Activations::Q8, 12), (Activations::Q8, 1)]
        {
            let one = Setup { activations, ..Setup::exact() };
            let expected = logits(&one, &checkpoint, &tokens(), chunk);
            for (strategy, ranks) in
                [(Strategy::Headwise, 3), (Strategy::Sequence, 3), (Strategy::Hybrid, 4)]
            {
                let setup = Setup { ranks, split: Split::new(strategy), ..one.clone() };
                assert_close(
                    &logits(&setup, &checkpoint, &tokens(), chunk),
                    &expected,
                    0.0,
                    &setup,
                );
            }
        }
    }
}

#[test]
fn a_split_model_is_the_whole_one() {
    let (whole, folder) = (model("llama", MIXED), tempfile::tempdir().unwrap());
    let path = |ordinal| folder.path().join(format!("m-0000{ordinal}-of-00003.gguf"));
    whole.split().iter().zip(1..).for_each(|(part, ordinal)| part.save(&path(ordinal)));
    let actual = logits(&Setup::exact(), &Checkpoint::open(path(1)).unwrap(), &tokens(), 12);
    assert_eq!(actual, logits(&Setup::exact(), &open(&whole).unwrap(), &tokens(), 12));
    std::fs::remove_file(path(3)).unwrap();
    let error = Checkpoint::open(path(1)).unwrap_err().to_string();
    assert!(error.contains("m-00003-of-00003.gguf: No such file"), "{error}");
}

#[test]
fn rope_freqs_divide_the_frequencies() {
    let mut file = model("llama", "Q8_0");
    let plain = open(&file).unwrap();
    let divisors = [1.0, 1.0, 4.0, 8.0].repeat(8);
    file.tensors.insert("rope_freqs.weight".into(), Tensor::vector(&divisors));
    let scaled = open(&file).unwrap();
    let expected = plain.frequencies().into_iter().zip(divisors).map(|(plain, by)| plain / by);
    assert_eq!(scaled.frequencies(), Vec::from_iter(expected));
    assert_ne!(scaled.fingerprint(), plain.fingerprint());
    file.tensors.insert("rope_freqs.weight".into(), Tensor::vector(&[0.0; 32]));
    assert!(open(&file).unwrap_err().to_string().contains("not all positive"));
}

#[test]
fn yarn_keys_mean_what_the_option_does() {
    let file = model("qwen3", "Q8_0");
    let mut expected = open(&file).unwrap();
    expected.try_scale_rope("yarn:4:32".parse().unwrap()).unwrap();
    let file = file
        .with(json!({"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4.0,
        "qwen3.rope.scaling.original_context_length": 32}));
    assert_eq!(open(&file).unwrap().config(), expected.config());
}

#[test]
fn any_tensor_changes_the_fingerprint() {
    let file = model("qwen2", "Q4_K");
    let original = open(&file).unwrap().fingerprint();
    for name in file.tensors.keys() {
        let mut other = file.clone();
        other.tensors.get_mut(name).unwrap().bytes[0] ^= 1;
        assert_ne!(open(&other).unwrap().fingerprint(), original, "{name}");
    }
}

#[test]
fn what_would_compute_something_else_is_refused_by_name() {
    let whole = model("llama", "Q4_0");
    let with = |keys| whole.clone().with(keys);
    let changed = |name: &str, tensor: Option<Tensor>| {
        let mut file = whole.clone();
        file.tensors.remove(name);
        file.tensors.extend(tensor.map(|tensor| (name.into(), tensor)));
        file
    };
    let vector = || Some(Tensor::vector(&[1.0; 256]));
    for (file, cause) in [
        (with(json!({"general.architecture": "gemma3"})), "the architecture `gemma3` is not"),
        (with(json!({"general.type": "adapter"})), "the type `adapter` is not"),
        (with(json!({"llama.expert_count": 8})), "mixture of experts"),
        (with(json!({"llama.block_count": null})), "`llama.block_count` must be present"),
        (with(json!({"llama.block_count": 1})), "`blk.1.attn_k.weight` is not supported"),
        (with(json!({"llama.block_count": 1 << 30})), "`block_count` is 1073741824"),
        (with(json!({"llama.attention.head_count": 0})), "`attention.head_count` is 0"),
        (with(json!({"llama.attention.head_count_kv": [2, 4]})), "must be one whole number"),
        (
            with(json!({"llama.attention.head_count_kv": 4})),
            "[128, 256], but the file's keys imply [256, 256]",
        ),
        (with(json!({"llama.attention.causal": false})), "`attention.causal`"),
        (with(json!({"llama.rope.dimension_count": 32})), "`rope.dimension_count` of 32"),
        (with(json!({"llama.rope.scaling.type": "longrope"})), "`longrope` is not supported"),
        (changed("blk.1.ffn_up.weight", None), "no tensor `blk.1.ffn_up.weight`"),
        (changed("blk.0.attn_output.bias", vector()), "`blk.0.attn_output.bias` is not supported"),
        (changed("blk.0.attn_qkv.weight", vector()), "`blk.0.attn_qkv.weight` has the shape"),
    ] {
        let message = open(&file).unwrap_err().to_string();
        assert!(message.contains(cause), "`{message}` does not say `{cause}`");
    }
}
