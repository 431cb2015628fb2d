//! `attend`, `make-case` and `bench attention`, on inputs and results that NumPy wrote.

use std::fs;
use std::io::{Cursor, Write};
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

const HEADSPAN: &str = env!("CARGO_BIN_EXE_headspan");

/// A folder with a copy of the fixtures, to run commands in.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/attend");
        for entry in fs::read_dir(fixtures).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self(folder)
    }

    fn run(&self, mut command: Command, arguments: &str) -> Output {
        command.env("HEADSPAN_MACHINE", "builtin");
        command.current_dir(&self.0).args(arguments.split_whitespace()).output().unwrap()
    }

    fn headspan(&self, arguments: &str) -> Output {
        self.run(Command::new(HEADSPAN), arguments)
    }

    fn json(&self, arguments: &str) -> Value {
        only_json(&self.headspan(&format!("{arguments} --json")), arguments)
    }

    #[track_caller]
    fn fails(&self, arguments: &str, status: i32, cause: &str) {
        let output = self.headspan(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{arguments}: {message}");
        assert!(message.contains(cause), "{arguments}: {message}");
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }
}

/// The one object that a successful command printed.
fn only_json(output: &Output, arguments: &str) -> Value {
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn number(report: &Value, field: &str) -> f64 {
    report[field].as_f64().unwrap_or_else(|| panic!("no {field} in {report}"))
}

/// Each fixture with an expected result, its options, and the error allowed in its type.
const SOLVED: [(&str, f64); 12] = [
    ("numpy.bin", 1e-12),
    ("plain.npz", 1e-5),
    ("compressed.npz", 1e-5),
    ("fortran_big_endian.npz", 1e-5),
    ("f16.npz", 1e-5),
    ("mixed_types.npz", 1e-5),
    ("plain.safetensors", 1e-5),
    ("bf16.safetensors", 1e-5),
    ("padding_mask.npz", 1e-12),
    ("additive_mask.safetensors", 1e-5),
    ("window.npz --window 3 --scale 1", 1e-12),
    ("softcap.npz --softcap 0.75", 1e-12),
];

const SPLITS: [&str; 5] = ["auto", "rows", "headwise", "sequence", "hybrid"];

#[test]
fn every_format_and_mask_gives_numpys_result_with_every_algorithm_and_strategy() {
    let folder = Folder::new();
    let algorithms =
        ["online_softmax", "standard", "serial"].map(|name| format!("--attention-algo {name}"));
    let splits = SPLITS.map(|name| format!("--ranks 4 --parallel-strategy {name}"));
    for (input, tolerance) in SOLVED {
        for options in algorithms.iter().chain(&splits) {
            let report = folder.json(&format!("attend {input} {options}"));
            assert!(number(&report, "max_error") <= tolerance, "{input} {options}: {report}");
            assert!(number(&report, "seconds") > 0.0);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_gives_numpys_result_with_every_strategy_needs_gpu() {
    let folder = Folder::new();
    let splits = SPLITS.map(|name| format!("--ranks 3 --comm shm --parallel-strategy {name}"));
    for (input, tolerance) in SOLVED {
        for options in splits.iter().chain([&String::new()]) {
            let report = folder.json(&format!("attend {input} --device cuda {options}"));
            assert!(number(&report, "max_error") <= tolerance, "{input} {options}: {report}");
            assert!(number(&report, "seconds") > 0.0 && report["gpu"].is_string());
        }
    }
    let bench = "bench attention --device cuda --heads 2 --queries 150 --head-dim 64 --iters 1";
    for options in splits.iter().chain([&String::new()]) {
        let report = folder.json(&format!("{bench} --dtype f16 --causal {options}"));
        assert!(number(&report, "max_error") <= 1e-3, "{options}: {report}");
    }
    let plain = folder.json(&format!("{bench} --dtype f16 --cuda-kernel plain"));
    assert!(number(&plain, "max_error") <= 1e-5, "{plain}");
    folder.fails(&format!("{bench} --dtype int8"), 1, "on CUDA cannot be i8");
}

#[test]
fn cuda_without_a_gpu_and_a_kernel_of_the_other_device_are_refused() {
    let folder = Folder::new();
    let mut command = Command::new(HEADSPAN);
    command.env("CUDA_VISIBLE_DEVICES", "");
    let output = folder.run(command, "attend plain.npz --device cuda");
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains("GPU"), "{message}");

    folder.fails("attend plain.npz --cuda-kernel flash", 2, "the flash kernel does not run on");
    let serial = "attend plain.npz --device cuda --attention-algo serial";
    folder.fails(serial, 2, "the serial kernel does not run on");
}

#[test]
fn the_output_is_shaped_like_q_and_is_f64_only_for_f64_input() {
    let folder = Folder::new();
    folder.json("attend numpy.bin --output one.npy");
    let (written, case) = (folder.read("one.npy"), folder.read("numpy.bin"));
    let (header, values) = written.split_at(written.len() - 5 * 3 * 8);
    let header = String::from_utf8_lossy(header);
    assert!(header.contains("'<f8'") && header.contains("(5, 3, )"), "{header}");
    let [actual, expected] =
        [values, &case[case.len() - values.len()..]].map(bytemuck::pod_collect_to_vec::<u8, f64>);
    assert!(
        actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-12)
    );

    folder.json("attend bf16.safetensors --output batch.safetensors");
    let (written, input) = (folder.read("batch.safetensors"), folder.read("bf16.safetensors"));
    let [output, expected] = [(&written, "output"), (&input, "expected")].map(|(file, name)| {
        safetensors::SafeTensors::deserialize(file).unwrap().tensor(name).unwrap()
    });
    assert_eq!((output.dtype(), output.shape()), (safetensors::Dtype::F32, &[2, 4, 5, 3][..]));
    let actual = bytemuck::pod_collect_to_vec::<u8, f32>(output.data());
    let expected = bytemuck::pod_collect_to_vec::<u8, f64>(expected.data());
    assert!(
        actual
            .iter()
            .zip(expected)
            .all(|(&actual, expected)| (f64::from(actual) - expected).abs() < 1e-5)
    );
}

#[test]
fn a_wrong_expectation_fails_with_its_position_and_both_values() {
    let folder = Folder::new();
    let mut case = folder.read("numpy.bin");
    // Row 3 and column 1 of a result of 5 by 3.
    let at = case.len() - 5 * 8;
    let right = f64::from_le_bytes(case[at..][..8].try_into().unwrap());
    for wrong in [right + 0.03, f64::NAN] {
        case[at..][..8].copy_from_slice(&wrong.to_le_bytes());
        folder.write("wrong.bin", &case);
        folder.fails(
            "attend wrong.bin",
            1,
            &format!("at [3, 1] the result is {}", &right.to_string()[..6]),
        );
        folder.fails("attend wrong.bin", 1, &format!("and {wrong:?} was expected"));
        let lenient = folder.headspan("attend wrong.bin --tolerance 0.04");
        assert_eq!(lenient.status.success(), !wrong.is_nan());
    }
    folder.fails("attend plain.npz --causal", 1, "verification failed");

    folder.write("unsolved.bin", &case[..case.len() - 5 * 3 * 8]);
    assert_eq!(folder.json("attend unsolved.bin").get("max_error"), None);
}

#[test]
fn a_bad_input_is_named_with_the_expected_and_the_actual_and_leaves_no_output() {
    let folder = Folder::new();
    let header = |sizes: [i32; 4]| sizes.map(i32::to_le_bytes).concat();
    folder.write("cut.bin", &folder.read("numpy.bin")[..100]);
    folder.write("cut.safetensors", &folder.read("plain.safetensors")[..1000]);
    folder.write("cut.npz", &folder.read("plain.npz")[..1000]);
    folder.write("empty.bin", &[]);
    folder.write("huge.bin", &header([i32::MAX; 4]));
    folder.write("negative.bin", &header([1, -1, 1, 1]));
    folder.write("hollow.bin", &header([i32::MAX, 0, 0, i32::MAX]));
    for (input, cause) in [
        ("cut.bin", "568 bytes, or 688 with an expected result, but the file has 100"),
        ("cut.safetensors", "bytes, but the file has 1000"),
        ("cut.npz", "1000 bytes are not a whole ZIP archive"),
        ("empty.bin", "16 bytes, but the file has 0"),
        ("huge.bin", "but the file has 16"),
        ("negative.bin", "n = -1"),
        ("hollow.bin", "the width of queries and keys is 0"),
        ("missing.bin", "cannot read missing.bin"),
        ("wrong_width.npz", "k's width is 3, but must be 4"),
        ("wrong_mask.npz", "[7, 5], which does not broadcast"),
        ("integer_mask.npz", "array mask: its type is \"<i8\""),
        ("unnamed.npz", "no array named q"),
    ] {
        folder.fails(&format!("attend {input} --output out.npy --ranks 2"), 1, cause);
        assert!(!folder.0.path().join("out.npy").exists());
    }
}

/// A compressed archive of q, k and v with these shapes, and with this many f32 zeros in each.
fn npz(arrays: [([usize; 2], usize); 3]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, ([rows, width], len)) in ["q.npy", "k.npy", "v.npy"].into_iter().zip(arrays) {
        let text =
            format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {width})}}");
        let header = [b"\x93NUMPY\x01\0", &[text.len() as u8, 0][..], text.as_bytes()].concat();
        archive.start_file(name, SimpleFileOptions::default()).unwrap();
        archive.write_all(&[header, vec![0; 4 * len]].concat()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// Changes the sizes that an archive's directory gives for its first array.
fn claiming(mut archive: Vec<u8>, stored: u32, size: u32) -> Vec<u8> {
    let entry = archive.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    archive[entry + 20..][..8].copy_from_slice(&[stored, size].map(u32::to_le_bytes).concat());
    archive
}

#[test]
fn what_would_fill_the_memory_is_refused_before_it_is_read() {
    let folder = Folder::new();
    let one = ([1, 1], 1);
    folder.write("header.npz", &npz([([1 << 30, 64], 1), one, one]));
    folder.write("directory.npz", &claiming(npz([one; 3]), 100, 1 << 30));
    let padded = [vec![0; 1 << 20], npz([one; 3])].concat();
    folder.write("bomb.npz", &claiming(padded, 1 << 20, 1 << 30));
    folder.write("result.npz", &npz([([1 << 14, 1], 1 << 14), one, ([1, 1 << 14], 1 << 14)]));
    let sparse = |name: &str, start: &[u8], len: u64| {
        folder.write(name, start);
        let file = fs::File::options().write(true).open(folder.0.path().join(name));
        file.unwrap().set_len(len).unwrap();
    };
    sparse("long.bin", bytemuck::cast_slice(&[1, 1, 1, 1]), 1 << 32);
    sparse("large.bin", bytemuck::cast_slice(&[1 << 29, 0, 1, 1]), 16 + (1 << 32));
    sparse("header.safetensors", &(1_u64 << 26).to_le_bytes(), 1 << 32);
    sparse("long.json", b"{}", 1 << 32);
    for (arguments, cause) in [
        ("attend header.npz", "take 274877906944 bytes, but there are 4"),
        ("attend directory.npz", "which its 100 stored bytes cannot hold"),
        ("attend bomb.npz", "its arrays would take 2.15 GB"),
        ("attend result.npz", "their result would take 3.22 GB"),
        ("attend long.bin", "but the file has 4294967296"),
        ("attend large.bin", "its arrays would take 8.59 GB"),
        ("attend header.safetensors", "over the limit of 4194304"),
        ("attend plain.npz --machine long.json", "larger than 1 MiB"),
        ("bench attention --queries 40000", "their result would take"),
        ("make-case --queries 9 --keys 2000000 --head-dim 64 --output a.bin", "would take"),
    ] {
        let mut capped = Command::new("sh");
        capped.args(["-c", r#"ulimit -v 1000000; exec "$0" "$@""#, HEADSPAN]);
        let output = folder.run(capped, arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && message.contains(cause),
            "{arguments}: {message}"
        );
    }
}

#[test]
fn wrong_usage_has_status_2() {
    let folder = Folder::new();
    for (arguments, cause) in [
        ("attend numpy.bin --parallel-strategy data", "rows"),
        ("attend numpy.bin --output out.txt", ".npy or .safetensors"),
        ("attend plain.safetensors --output ./plain.safetensors", "replace the input"),
        ("attend write.py", ".bin, .npz or .safetensors"),
        ("attend numpy.bin --window 0", "--window"),
        ("attend numpy.bin --scale nan", "finite"),
        ("attend numpy.bin --ranks 3 --parallel-strategy hybrid --grid 2x2", "3"),
        ("attend numpy.bin --ranks 3 --shares 1,2", "3"),
        ("bench attention --heads 6 --kv-heads 4", "not a whole multiple"),
        ("make-case --queries 1 --keys 1 --head-dim 0 --output x.bin", "--head-dim"),
    ] {
        folder.fails(arguments, 2, cause);
    }
}

#[test]
fn a_made_case_follows_its_seed_and_verifies() {
    let folder = Folder::new();
    let make = |options: &str| {
        let arguments = format!("make-case --head-dim 9 --value-dim 5 --output made.bin {options}");
        assert!(folder.headspan(&arguments).status.success());
        let report = folder.json("attend made.bin --ranks 3 --parallel-strategy rows");
        assert!(number(&report, "max_error") < 1e-12);
        folder.read("made.bin")
    };
    let first = make("--queries 70 --keys 131 --seed 1");
    assert_eq!(first.len(), 16 + 8 * (70 + 131) * (9 + 5));
    assert_eq!(first, make("--queries 70 --keys 131 --seed 1"));
    assert_ne!(first, make("--queries 70 --keys 131 --seed 2"));
    assert!(make("--queries 2 --keys 0").ends_with(&[0; 2 * 5 * 8]));
    make("--queries 0 --keys 3");
}

const SMALL_BENCH: &str = "bench attention --batch 2 --heads 6 --kv-heads 3 --queries 70 --keys 150 --head-dim 32 --iters 2";

#[test]
fn the_benchmark_checks_every_type_and_counts_only_visible_keys() {
    let folder = Folder::new();
    for dtype in ["f64", "f32", "f16", "bf16", "int8"] {
        for split in ["", "--ranks 4 --parallel-strategy hybrid"] {
            let options = format!("--dtype {dtype} --value-dim 16 --window 8 --sinks 2 {split}");
            let report = folder.json(&format!("{SMALL_BENCH} {options}"));
            assert!(number(&report, "max_error") < 1e-5, "{options}: {report}");
            let operations = 1e9 * number(&report, "gflops") * number(&report, "seconds");
            assert_eq!(operations.round(), f64::from(2 * (2 * 6 * 70) * (8 + 2) * (32 + 16)));
        }
    }
    folder.fails(&format!("{SMALL_BENCH} --tolerance 0"), 1, "verification failed");
}

#[cfg(feature = "mpi")]
mod needs_mpi {
    use super::*;

    fn mpirun(folder: &Folder, ranks: usize, arguments: &str) -> Output {
        let mut command = Command::new("mpirun");
        command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        command.env("OMPI_MCA_rmaps_base_oversubscribe", "1");
        command.env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
        command.args(["-np", &ranks.to_string(), HEADSPAN]);
        folder.run(command, &format!("{arguments} --threads 1 --timeout 60 --json"))
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn every_strategy_gives_the_bits_that_it_gives_over_shared_memory() {
        let folder = Folder::new();
        let make =
            "make-case --queries 300 --keys 333 --head-dim 24 --value-dim 8 --output long.bin";
        assert!(folder.headspan(make).status.success());
        for (ranks, options) in [
            (3, "long.bin --parallel-strategy rows --shares 2,1,1"),
            (3, "long.bin --parallel-strategy sequence --attention-algo standard"),
            (2, "additive_mask.safetensors --parallel-strategy headwise"),
            (4, "padding_mask.npz --parallel-strategy hybrid"),
            (7, "window.npz --window 3 --scale 1 --parallel-strategy rows"),
        ] {
            let arguments = format!("attend {options} --tolerance 1e-5");
            let report = only_json(
                &mpirun(&folder, ranks, &format!("{arguments} --output mpi.npy")),
                options,
            );
            assert_eq!(report["ranks"], ranks);
            folder.json(&format!("{arguments} --ranks {ranks} --output shm.npy"));
            assert_eq!(folder.read("mpi.npy"), folder.read("shm.npy"), "{options}");
        }
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn int8_keys_pass_round_a_ring_and_a_lone_query_travels() {
        let folder = Folder::new();
        for options in ["--dtype int8 --queries 200", "--dtype bf16 --queries 1 --keys 500"] {
            let arguments = format!(
                "bench attention --heads 2 --head-dim 32 --causal --iters 2 --parallel-strategy sequence {options}"
            );
            let report = only_json(&mpirun(&folder, 3, &arguments), options);
            assert!(number(&report, "max_error") < 1e-5, "{options}: {report}");
        }
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn a_bad_input_on_the_root_ends_the_job() {
        let output = mpirun(&Folder::new(), 3, "attend wrong_width.npz");
        assert!(!output.status.success());
        assert_eq!(String::from_utf8_lossy(&output.stderr).matches("k's width is 3").count(), 1);
    }
}
