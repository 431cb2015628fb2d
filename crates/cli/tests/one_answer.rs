//! One answer under a real `mpirun`, whose ranks differ in their threads and instruction sets.
#![cfg(feature = "mpi")]

use std::fs;
use std::process::Command;

use headspan_simd::Isa;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

const HEADSPAN: &str = env!("CARGO_BIN_EXE_headspan");
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../qwen3/tests/fixtures");
const STRATEGIES: [&str; 6] = ["sequence", "hybrid", "pipeline", "headwise", "data", "auto"];

#[test]
#[ignore = "needs mpirun"]
fn needs_mpi_any_cut_gives_the_file_of_one_plain_run() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), SmallRng::seed_from_u64(1));
    let path = folder.path().join("logits.npy");
    let written = |command: &mut Command| {
        let output = command.env("HEADSPAN_MACHINE", "builtin").output().unwrap();
        assert!(
            output.status.success(),
            "{command:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let bytes = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        bytes
    };
    let mut sets = Isa::available();
    sets.retain(|&isa| isa != Isa::Portable || isa == Isa::best());

    for strategy in STRATEGIES.repeat(2) {
        let mut pick = |choices: &[&'static str]| *choices.choose(&mut rng).unwrap();
        let model = format!("{FIXTURES}/{}", pick(&["qwen3-16-heads", "qwen3-moe"]));
        let formats = pick(&["--kv-cache f32", "--kv-cache f16", "--weights q8 --kv-cache q8"]);
        // `auto` would choose a format by rank 0's instruction set.
        let activations = pick(&["f32", "bf16"]);
        let chunk = pick(&["17", "64", "300", "2000"]);
        let len = *[63, 65, 129, 1025].choose(&mut rng).unwrap();
        let tokens =
            Vec::from_iter((0..len).map(|_| rng.random_range(0..101).to_string())).join(",");
        let logits = |command: &mut Command| {
            command.args(["logits", "--model", &model, "--tokens", &tokens]);
            command.args(formats.split(' ')).args(["--activations", activations]);
            command.arg("--output").arg(&path);
        };
        let mut plain = Command::new(HEADSPAN);
        logits(&mut plain);

        let shares = Vec::from_iter((0..rng.random_range(2..=4)).map(|_| rng.random_range(1..=2)));
        let listed = Vec::from_iter(shares.iter().map(u8::to_string)).join(",");
        let listed = if strategy == "auto" { "auto" } else { &listed };
        let mut mpirun = Command::new("mpirun");
        mpirun.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ]);
        for (rank, threads) in shares.iter().enumerate() {
            logits(mpirun.args((rank > 0).then_some(":")).args(["-np", "1", HEADSPAN]));
            mpirun.args(["--parallel-strategy", strategy, "--shares", listed, "--chunk", chunk]);
            let isa = sets[rank % sets.len()].to_string();
            mpirun.args(["--isa", &isa, "--threads", &threads.to_string()]);
        }
        assert!(written(&mut mpirun) == written(&mut plain), "{mpirun:?}");
    }
}
