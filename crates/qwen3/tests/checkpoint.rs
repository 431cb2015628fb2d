//! Configurations and checkpoints, whole and damaged.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use headspan_qwen3::{Checkpoint, CheckpointError, Config};
use headspan_tensor::{DType, bf16};
use proptest::prelude::*;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn copy_of(name: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

/// The text of a fixture's configuration with some fields replaced.
fn config_text(changes: &Value) -> String {
    let text = fs::read(fixture("qwen3-tied").join("config.json")).unwrap();
    let mut config: Value = serde_json::from_slice(&text).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config.to_string()
}

fn config_with(changes: Value) -> Config {
    Config::from_json(&config_text(&changes)).unwrap()
}

/// A copy of the tied fixture that stores each tensor under the names that `rename` gives.
fn renamed(rename: impl Fn(&str) -> Vec<&str>) -> TempDir {
    let copy = copy_of("qwen3-tied");
    let bytes = fs::read(copy.path().join(WEIGHTS)).unwrap();
    let stored = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let tensors = stored.iter().flat_map(|(name, t)| rename(name).into_iter().map(move |n| (n, t)));
    safetensors::serialize_to_file(tensors, None, &copy.path().join(WEIGHTS)).unwrap();
    copy
}

fn read(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Vec<u8> {
    let tensor = checkpoint.tensor(name, shape).unwrap();
    let mut bytes = vec![0; shape.iter().product::<usize>() * tensor.dtype().size()];
    tensor.read_rows(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, cause: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}

#[test]
fn head_dim_comes_from_the_config() {
    let config = config_with(json!({}));
    assert_eq!((config.hidden, config.heads, config.head_dim), (32, 4, 16));
    assert!(config.head_norms);
    let llama =
        config_with(json!({"model_type": "llama", "architectures": null, "head_dim": null}));
    assert_eq!((llama.head_dim, llama.head_norms), (8, false));
}

#[test]
fn rope_theta_is_found_in_every_place() {
    for theta in [json!(1_000_000), json!(1e6)] {
        let old = json!({"rope_parameters": null, "rope_scaling": null, "rope_theta": theta});
        assert_eq!(config_with(old), config_with(json!({})));
    }
    let other = config_with(json!({"rope_parameters": {"rope_theta": 5e6}}));
    assert_ne!(other.rope.frequencies(16), config_with(json!({})).rope.frequencies(16));
    let absent = config_with(json!({"rope_parameters": null}));
    assert_eq!(absent, config_with(json!({"rope_parameters": {"rope_theta": 10_000}})));
}

#[test]
fn fields_mean_what_they_mean_to_transformers() {
    let yarn = |original| json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": original});
    let qwen2 =
        |bias| json!({"model_type": "qwen2", "architectures": null, "attention_bias": bias});
    let llama = |positions: Value| json!({"model_type": "llama", "architectures": null, "max_position_embeddings": positions});
    for (given, same) in [
        (
            json!({"rope_scaling": yarn(64), "original_max_position_embeddings": 512}),
            json!({"rope_scaling": yarn(512)}),
        ),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), json!({})),
        (
            json!({"use_sliding_window": true, "layer_types": null, "max_window_layers": 2, "sliding_window": 8}),
            json!({}),
        ),
        (
            json!({"use_sliding_window": true, "layer_types": null, "max_window_layers": 0, "sliding_window": null}),
            json!({}),
        ),
        (qwen2(true), qwen2(false)),
        (llama(Value::Null), llama(json!(2048))),
    ] {
        assert_eq!(config_with(given.clone()), config_with(same), "{given}");
    }
}

#[test]
fn yarn_does_not_replace_a_scaling_that_the_model_was_trained_with() {
    for (name, kind) in
        [("llama", "`llama3`"), ("qwen2", "`linear`"), ("gguf/llama-4-heads.gguf", "`llama3`")]
    {
        let mut checkpoint = Checkpoint::open(fixture(name)).unwrap();
        let before = checkpoint.config().clone();
        for option in ["yarn:2", "yarn:2:64"] {
            assert_refused(checkpoint.try_scale_rope(option.parse().unwrap()), kind);
            checkpoint.scale_rope(option.parse().unwrap());
            assert_eq!(*checkpoint.config(), before);
        }
    }
}

#[test]
fn a_stored_output_layer_that_differs_is_not_tied() {
    let folder =
        renamed(
            |name| if name.contains("embed") { vec![name, "lm_head.weight"] } else { vec![name] },
        );
    let path = folder.path().join(WEIGHTS);
    let tied = Checkpoint::open(folder.path()).unwrap();
    assert!(tied.config().tied_embeddings);
    let mut expected = read(&tied, "lm_head.weight", &[101, 32]);
    // The output layer is stored first. Only its last weight changes.
    let mut bytes = fs::read(&path).unwrap();
    let start = bytes.windows(expected.len()).position(|stored| stored == expected).unwrap();
    *expected.last_mut().unwrap() ^= 1;
    bytes[start..start + expected.len()].copy_from_slice(&expected);
    fs::write(&path, bytes).unwrap();
    let untied = Checkpoint::open(folder.path()).unwrap();
    assert_eq!(read(&untied, "lm_head.weight", &[101, 32]), expected);
    assert_ne!(read(&untied, "embed_tokens.weight", &[101, 32]), expected);
}

#[test]
fn weights_that_are_overwritten_after_opening_are_an_error() {
    let (folder, gguf) = (copy_of("qwen3-tied"), copy_of("gguf"));
    let gguf = gguf.path().join("qwen3-tied.gguf");
    for (model, file) in [(folder.path(), folder.path().join(WEIGHTS)), (&gguf, gguf.clone())] {
        // A coarse clock might not tell the copy from the next write.
        let old = fs::File::options().write(true).open(&file).unwrap();
        old.set_modified(std::time::UNIX_EPOCH).unwrap();
        let checkpoint = Checkpoint::open(model).unwrap();
        fs::write(&file, fs::read(&file).unwrap()).unwrap();
        let norm = checkpoint.tensor("norm.weight", &[32]).unwrap();
        let outcome = norm.read_rows(0, &mut vec![0; 32 * norm.dtype().size()]);
        assert_refused(outcome, "it changed while it was being read");
    }
}

#[test]
fn frequencies_equal_those_of_transformers() {
    for name in ["qwen3-tied", "qwen3-untied-sharded", "qwen3-yarn", "llama", "qwen2"] {
        let config = Config::read(fixture(name).join("config.json")).unwrap();
        let bytes = fs::read(fixture(name).join("expected.safetensors")).unwrap();
        let expected = SafeTensors::deserialize(&bytes).unwrap().tensor("frequencies").unwrap();
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(expected.data());
        assert_eq!(config.rope.frequencies(config.head_dim), expected, "{name}");
    }
}

#[test]
fn a_scaling_option_equals_the_same_scaling_in_the_config() {
    for (option, original) in [("yarn:4", 40_960), ("yarn:4.0:32768", 32_768)] {
        let mut scaled = config_with(json!({}));
        scaled.scale_rope(option.parse().unwrap());
        let yarn =
            json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": original});
        assert_eq!(scaled, config_with(json!({"rope_scaling": yarn})));
        assert_eq!(scaled.context, 4 * original);
        assert_eq!(scaled.rope.attention_factor(), 1.138_629_4);
    }
    for wrong in ["yarn", "yarn:0.5", "yarn:nan", "linear:2", "yarn:2:0", "yarn:2:9999999999"] {
        assert_refused(wrong.parse::<headspan_qwen3::RopeScaling>(), wrong);
    }
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (changes, cause) in [
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "`longrope` is not supported"),
        (json!({"model_type": "qwen2_moe", "architectures": null}), "`qwen2_moe` is not supported"),
        (json!({"architectures": ["Qwen3ForTokenClassification"]}), "Qwen3ForTokenClassification"),
        (json!({"quantization_config": {"quant_method": "awq"}}), "`awq` is not supported"),
        (json!({"attention_bias": true}), "`attention_bias` is not supported"),
        (
            json!({"use_sliding_window": true, "layer_types": null, "sliding_window": 8, "max_window_layers": 1}),
            "`use_sliding_window` is not supported",
        ),
        (json!({"is_causal": false}), "`is_causal`, is not supported"),
        (
            json!({"per_layer_config": {"0": {"head_dim": 8}}}),
            "`per_layer_config` is not supported",
        ),
        (
            json!({"transformers_weights": "a.safetensors"}),
            "`transformers_weights` is not supported",
        ),
        (json!({"rope_parameters": {"full_attention": {}}}), "by layer type is not supported"),
        (json!({"layer_types": ["sliding_attention"]}), "`sliding_attention` is not supported"),
        (json!({"hidden_act": "gelu"}), "`gelu` is not supported"),
        (json!({"num_experts": 128}), "mixture of experts"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` is not supported"),
        (json!({"num_key_value_heads": 3}), "a divisor of the 4"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads` is 0"),
        (json!({"vocab_size": 1u64 << 40}), "`vocab_size` is 1099511627776"),
        (
            json!({"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1e300, "mscale_all_dim": 1}}),
            "such that RoPE is finite",
        ),
        (
            json!({"model_type": "llama", "architectures": null, "head_dim": null, "hidden_size": 32768}),
            "`head_dim` is 8192",
        ),
        (json!({"hidden_size": "32"}), "`hidden_size` is \"32\""),
    ] {
        assert_refused(Config::from_json(&config_text(&changes)), cause);
    }
}

#[test]
fn a_config_may_have_a_byte_order_mark() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config.json");
    let text = format!("\u{feff}{}\r\n\r\n", config_text(&json!({})));
    for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(Config::read(&path).unwrap(), config_with(json!({})));
    }
}

#[test]
#[ignore = "needs Qwen3-0.6B's published files in HEADSPAN_QWEN3_FILES"]
fn needs_qwen3_files_the_named_shape_is_the_published_one() {
    let folder = PathBuf::from(std::env::var_os("HEADSPAN_QWEN3_FILES").unwrap());
    assert_eq!(Config::read(folder.join("config.json")).ok(), Config::named("Qwen3-0.6B"));
}

#[test]
fn tied_embeddings_read_the_same_however_they_are_stored() {
    let embeddings = "model.embed_tokens.weight";
    let original = Checkpoint::open(fixture("qwen3-tied")).unwrap();
    let expected = read(&original, "embed_tokens.weight", &[101, 32]);
    for folder in [
        renamed(|name| vec![name.strip_prefix("model.").unwrap()]),
        renamed(|name| if name == embeddings { vec![name, "lm_head.weight"] } else { vec![name] }),
        renamed(|name| vec![if name == embeddings { "lm_head.weight" } else { name }]),
    ] {
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        assert_eq!(read(&checkpoint, "embed_tokens.weight", &[101, 32]), expected);
        assert_eq!(read(&checkpoint, "lm_head.weight", &[101, 32]), expected);
    }
}

#[test]
fn every_tensor_of_every_shard_reads_as_stored() {
    let folder = fixture("qwen3-untied-sharded");
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let index: Value = serde_json::from_slice(&fs::read(folder.join(INDEX)).unwrap()).unwrap();
    for (name, shard) in index["weight_map"].as_object().unwrap() {
        let bytes = fs::read(folder.join(shard.as_str().unwrap())).unwrap();
        let stored = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        let name = name.trim_start_matches("model.");
        assert_eq!(read(&checkpoint, name, stored.shape()), stored.data(), "{name}");
    }
}

#[test]
fn reads_are_of_whole_rows_inside_a_tensor_of_the_right_shape() {
    let stored = Checkpoint::open(fixture("qwen3-tied")).unwrap();
    assert_refused(stored.tensor("norm.weight", &[33]), "[32], but config.json implies [33]");
    assert_refused(stored.tensor("norm.bias", &[32]), "no tensor `norm.bias`");
    for checkpoint in [Checkpoint::random(stored.config().clone(), 1).unwrap(), stored] {
        let tensor = checkpoint.tensor("lm_head.weight", &[101, 32]).unwrap();
        assert_eq!(tensor.dtype(), DType::Bf16);
        let mut last = [0; 128];
        tensor.read_rows(99, &mut last).unwrap();
        assert_eq!(last, read(&checkpoint, "lm_head.weight", &[101, 32])[99 * 64..]);
        assert_refused(tensor.read_rows(100, &mut last), "not whole rows");
        assert_refused(tensor.read_rows(0, &mut last[1..]), "not whole rows");
    }
}

#[test]
fn damaged_weights_are_named_for_what_they_are() {
    let folder = copy_of("qwen3-tied");
    let path = folder.path().join(WEIGHTS);
    let whole = fs::read(&path).unwrap();
    for (bytes, cause) in [
        (&b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"[..], "Git LFS"),
        (&whole[..whole.len() - 1], "cut off"),
        (&whole[..100], "cut off"),
        (b"", "cut off"),
        (&(1u64 << 24).to_le_bytes(), "cut off at 8 of 16777224 bytes"),
        (&(1u64 << 25).to_le_bytes(), "header has over 16777216 bytes"),
        (b"<!DOCTYPE html><title>Sign in</title>", "does not start as a safetensors file"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(Checkpoint::open(folder.path()), cause);
    }
    fs::remove_file(path).unwrap();
    assert_refused(Checkpoint::open(folder.path()), "neither model.safetensors");
}

#[test]
fn an_index_names_only_files_in_its_folder() {
    let folder = copy_of("qwen3-untied-sharded");
    let absolute = fixture("llama").join(WEIGHTS);
    for (shard, cause) in [
        ("../model.safetensors", "outside the model's folder"),
        (absolute.to_str().unwrap(), "outside the model's folder"),
        ("a/../../model.safetensors", "outside the model's folder"),
        ("", "not an ordinary file"),
        ("absent.safetensors", "absent.safetensors: No such file"),
    ] {
        let index = json!({"weight_map": {"lm_head.weight": shard}});
        fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
        assert_refused(Checkpoint::open(folder.path()), cause);
    }
}

#[test]
fn links_are_followed_as_the_hub_cache_needs_and_a_broken_one_is_named() {
    let (blobs, snapshot) = (fixture("qwen3-untied-sharded"), tempfile::tempdir().unwrap());
    for file in fs::read_dir(&blobs).unwrap().map(Result::unwrap) {
        symlink(file.path(), snapshot.path().join(file.file_name())).unwrap();
    }
    let config = Checkpoint::open(snapshot.path()).unwrap().config().clone();
    assert_eq!(config, Config::read(blobs.join("config.json")).unwrap());
    for file in [INDEX, WEIGHTS, "config.json"] {
        let _ = fs::remove_file(snapshot.path().join(file));
        symlink("../../blobs/absent", snapshot.path().join(file)).unwrap();
        let cause = format!("{file}: it is a link to a file that is not there");
        assert_refused(Checkpoint::open(snapshot.path()), &cause);
    }
}

#[test]
fn json_past_the_limits_is_refused() {
    for file in ["config.json", INDEX] {
        let folder = copy_of("qwen3-untied-sharded");
        let path = folder.path().join(file);
        fs::write(&path, format!("{{\"weight_map\": {}", "[".repeat(100_000))).unwrap();
        assert_refused(Checkpoint::open(folder.path()), "at line 1");
        fs::File::create(path).unwrap().set_len(1 << 30).unwrap();
        assert_refused(Checkpoint::open(folder.path()), "it has 1073741824 bytes, over 16777216");
    }
}

#[test]
fn a_shape_that_was_set_by_a_program_is_checked_too() {
    let mut config = Config::named("qwen3-0.6b").unwrap();
    config.kv_heads = 0;
    assert_refused(Checkpoint::random(config, 0), "`num_key_value_heads` is 0");
}

#[test]
fn random_weights_have_their_spread_and_depend_on_seed_and_name() {
    let values = |seed, name, shape: &[usize]| -> Vec<f32> {
        let checkpoint = Checkpoint::random(Config::named("qwen3-8b").unwrap(), seed).unwrap();
        let bytes = read(&checkpoint, name, shape);
        bytes.as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).into()).collect()
    };
    let matrix = values(1, "a", &[100, 1000]);
    let deviation = (matrix.iter().map(|x| x * x).sum::<f32>() / 1e5).sqrt();
    assert!((deviation - 0.02).abs() < 1e-3, "{deviation}");
    assert_eq!(matrix, values(1, "a", &[100, 1000]));
    assert_ne!(matrix, values(2, "a", &[100, 1000]));
    assert_ne!(matrix, values(1, "b", &[100, 1000]));
    assert!(values(1, "norm", &[1000]).iter().all(|x| (0.6..1.4).contains(x)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_garbled_config_is_refused_or_usable(
        at: prop::sample::Index,
        garble in "[-0-9e.]{1,12}",
        name in prop::sample::select(&["qwen3-yarn", "llama"][..]),
    ) {
        let mut text = fs::read_to_string(fixture(name).join("config.json")).unwrap();
        let digits: Vec<_> = text.match_indices(char::is_numeric).map(|(at, _)| at).collect();
        let at = *at.get(&digits);
        text.replace_range(at..=at, &garble);
        if let Ok(config) = Config::from_json(&text) {
            prop_assert!(config.rope.frequencies(config.head_dim).iter().all(|f| f.is_finite()));
        }
    }

    #[test]
    fn any_name_in_an_index_stays_inside_the_folder(shard in r"(\.\./|\./|/|a/|inner/){0,4}") {
        let outer = copy_of("qwen3-tied");
        let inner = outer.path().join("inner");
        fs::create_dir_all(inner.join("a")).unwrap();
        fs::copy(outer.path().join("config.json"), inner.join("config.json")).unwrap();
        let index = json!({"weight_map": {"norm.weight": shard + WEIGHTS}});
        fs::write(inner.join(INDEX), index.to_string()).unwrap();
        // The only weights are those outside.
        prop_assert!(Checkpoint::open(inner).is_err());
    }

    #[test]
    fn a_garbled_header_is_refused_or_readable(at in 0..2400usize, byte in b' '..=b'~') {
        let folder = copy_of("qwen3-tied");
        let mut bytes = fs::read(folder.path().join(WEIGHTS)).unwrap();
        bytes[at] = byte;
        fs::write(folder.path().join(WEIGHTS), bytes).unwrap();
        let result = Checkpoint::open(folder.path()).and_then(|checkpoint| {
            checkpoint.tensor("norm.weight", &[32])?.read_rows(0, &mut [0; 64])
        });
        let read_past_the_end = matches!(result, Err(CheckpointError::Read { .. }));
        prop_assert!(!read_past_the_end);
    }
}
