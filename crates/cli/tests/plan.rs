//! `plan`, `auto`, `--profile` and `--trace`, run as a user runs them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const HEADSPAN: &str = env!("CARGO_BIN_EXE_headspan");
const TWO_HOSTS: &str =
    r#"{"nodes": 2, "cores": 1, "between_nodes": {"latency_us": 60, "gb_per_s": 0.12}}"#;
/// Two layers with 4 query heads and 2 KV heads of 16, a hidden size of 32 and 72 inside.
const TINY: &str = "bench model --model tiny --seq-len 64 --decode 0 --threads 1";

/// A working folder, which is also the home of any saved description.
struct Home(TempDir);

struct Printed {
    out: String,
    err: String,
}

impl Home {
    fn new() -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        let tiny = Path::new(env!("CARGO_MANIFEST_DIR")).join("../qwen3/tests/fixtures/qwen3-tied");
        std::os::unix::fs::symlink(tiny, home.0.path().join("tiny")).unwrap();
        home
    }

    fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.0.path().join(name), contents).unwrap();
        self
    }

    fn read(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.0.path().join(name)).unwrap()).unwrap()
    }

    /// A command line, in which `headspan` stands for the program.
    #[track_caller]
    fn exits(&self, status: i32, line: &str) -> Printed {
        let words = line.split(' ').map(|word| if word == "headspan" { HEADSPAN } else { word });
        let mut command = Command::new("env");
        command.args(words).current_dir(&self.0).env("XDG_CONFIG_HOME", self.0.path());
        let output = command.env_remove("HEADSPAN_MACHINE").output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert_eq!(output.status.code(), Some(status), "{line}: {err}");
        Printed { out, err }
    }

    #[track_caller]
    fn json(&self, line: &str) -> Vec<Value> {
        let printed = self.exits(0, &format!("{line} --json"));
        printed.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn recommended(rows: &[Value]) -> &Value {
    let chosen: Vec<_> = rows.iter().filter(|row| row["recommended"] == true).collect();
    assert_eq!(chosen.len(), 1);
    chosen[0]
}

/// The ranks that have a span of this name.
fn ranks_with(trace: &Value, name: &str) -> usize {
    let named =
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == name);
    named.map(|event| event["pid"].as_u64().unwrap()).collect::<BTreeSet<_>>().len()
}

#[test]
fn plan_predicts_every_way_and_recommends_one() {
    let home = Home::new().with("two.json", TWO_HOSTS);
    let line = "headspan plan --machine two.json --seq-len 4096 --decode 8";
    let rows = home.json(line);
    let key = |row: &Value| format!("{} {} {}", row["strategy"], row["algorithm"], row["ranks"]);
    assert_eq!((rows.iter().map(key).collect::<BTreeSet<_>>().len(), rows.len()), (30, 30));
    let best = recommended(&rows);
    assert_eq!(key(best), r#""sequence" "online_softmax" 2"#);
    assert!(number(&best["prefill_seconds"]) < 0.6 * number(&rows[0]["prefill_seconds"]));

    let q8 = home.json(&format!("{line} --weights q8 --attention-algo online_softmax"));
    assert_eq!(q8.len(), 10);
    for field in ["memory_bytes", "decode_seconds"] {
        assert!(number(&q8[0][field]) < 0.8 * number(&rows[0][field]), "{field}");
    }
    let text = home.exits(0, line).out;
    for part in
        ["Recommended: sequence on 2 ranks", "mpirun -np 2", "pipeline takes", "One rank takes"]
    {
        assert!(text.contains(part), "no `{part}` in {text}");
    }
}

#[test]
fn plan_says_one_rank_when_that_is_fastest() {
    let home = Home::new().with("two.json", TWO_HOSTS);
    let line = "headspan plan attention --machine two.json --heads 8 --causal --queries";
    assert!(home.exits(0, &format!("{line} 512")).out.contains("Recommended: one rank"));
    assert_eq!(recommended(&home.json(&format!("{line} 262144")))["ranks"], 2);
}

#[test]
fn plan_takes_a_shape_by_name_folder_or_file() {
    let home = Home::new();
    let seconds =
        |model| home.json(&format!("headspan plan --model {model}"))[0]["seconds"].clone();
    assert_eq!(seconds("Qwen/Qwen3-8B"), seconds("qwen3-8b"));
    assert_eq!(seconds("tiny"), seconds("tiny/config.json"));
    assert!(number(&seconds("tiny")) < 1e-3 * number(&seconds("qwen3-8b")));
    assert!(home.exits(1, "headspan plan --model nowhere").err.contains("no model at `nowhere`"));
}

#[test]
fn a_wrong_description_is_refused_with_its_cause() {
    for (text, cause) in [
        ("", "not a JSON object"),
        (r#"{"core": 4}"#, "unknown field `core`"),
        (r#"{"nodes": 0}"#, "`nodes` is 0"),
        (r#"{"within_node": {"latency_us": 1}}"#, "missing field `gb_per_s`"),
        (r#"{"fma_gflops": {"one_thread": -5}}"#, "`fma_gflops.one_thread` is -5"),
    ] {
        let home = Home::new().with("wrong.json", text);
        for command in ["plan", TINY] {
            let message = home.exits(1, &format!("headspan {command} --machine wrong.json")).err;
            assert!(message.contains("wrong.json") && message.contains(cause), "{message}");
        }
    }
    Home::new().exits(2, "headspan plan --save machine.json");
}

#[test]
fn a_description_that_the_first_release_saved_stays_readable() {
    let saved = include_str!("fixtures/machine-0.1.json");
    let windows = format!("\u{feff}{}", saved.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let home = Home::new().with("saved.json", saved).with("windows.json", utf16);
    let plan = |file| home.exits(0, &format!("headspan plan --machine {file}")).out;
    assert!(plan("saved.json").contains("FMA: 100 GFLOP/s on one thread and 180 on all"));
    assert_eq!(plan("windows.json"), plan("saved.json"));
}

#[test]
fn auto_takes_what_plan_says_from_the_description_that_it_finds() {
    // Under a causal mask, rows sends fewer than half the queries away, which pays on a slow link.
    let slow = r#"{"within_node": {"latency_us": 1, "gb_per_s": 0.001}}"#;
    let home = Home::new().with("slow.json", slow);
    let shape = "attention --heads 16 --kv-heads 2 --queries 256 --causal --ranks 2 --threads 1";
    let chosen = |variables: &str, option: &str| {
        let ran = home.json(&format!("{variables} headspan bench {shape} --iters 1{option}"));
        let plan =
            format!("{variables} headspan plan {shape} --attention-algo online_softmax{option}");
        let said = home.json(&plan).into_iter().rfind(|row| row["auto"] == true).unwrap();
        assert_eq!(ran[0]["strategy"], said["strategy"]);
        said["strategy"].clone()
    };
    let (built_in, described) = (chosen("A=1", ""), chosen("A=1", " --machine slow.json"));
    assert_ne!(built_in, described);
    assert_eq!(chosen("HEADSPAN_MACHINE=slow.json", ""), described);

    fs::create_dir(home.0.path().join("headspan")).unwrap();
    fs::write(home.0.path().join("headspan/machine.json"), slow).unwrap();
    assert_eq!(chosen("A=1", ""), described);
    assert_eq!(chosen("A=1", " --machine builtin"), built_in);
}

#[test]
fn plan_shares_the_work_among_unequal_nodes_or_as_it_is_told() {
    let unequal = r#"{"nodes": 2, "cores": 1, "each_node": [{}, {"speed": 2, "memory_gb": 8}]}"#;
    let home = Home::new().with("unequal.json", unequal);
    let plan = "headspan plan --machine unequal.json";
    let headwise = |rows: &[Value]| {
        let wanted = |row: &&Value| row["ranks"] == 2 && row["strategy"] == "headwise";
        rows.iter().find(wanted).unwrap().clone()
    };
    let told = home.json(&format!("{plan} --shares 2,1"));
    assert!(told.iter().all(|row| row["ranks"] == 2));
    let (measured, told) = (headwise(&home.json(plan)), headwise(&told));
    assert_eq!(measured["shares"], serde_json::json!([1.0, 2.0]));
    assert!(number(&told["seconds"]) > 1.5 * number(&measured["seconds"]));
    assert!(home.exits(0, plan).out.contains("--shares 1.000,2.000"));
    assert!(home.exits(2, &format!("{plan} --shares 2,1 --ranks 3")).err.contains("shares"));
}

#[test]
fn measuring_notices_threads_that_get_only_part_of_a_cpu() {
    let threads = 2 * std::thread::available_parallelism().unwrap().get();
    let printed = Home::new().exits(0, &format!("headspan plan --measure --threads {threads}"));
    assert!(printed.err.contains("the machine was busy"), "{}", printed.err);
}

#[test]
fn a_measured_machine_is_saved_where_plan_finds_it() {
    let home = Home::new();
    let measured = home.json("headspan plan --measure --save --threads 1").remove(0);
    assert_eq!(home.read("headspan/machine.json"), measured);
    assert_eq!((&measured["nodes"], &measured["cores"]), (&1.into(), &1.into()));
    assert!(
        number(&measured["efficiency"]["serial"]) < number(&measured["efficiency"]["standard"])
    );
    assert!(home.exits(0, "headspan plan").out.contains("over shm"));
}

/// What two ranks send in `TINY` under `headwise`: the embeddings, four gathers a layer, and rank 1's
/// best token with its logit.
const TINY_BYTES: usize = 4 * (64 * (2 * 32 + 2 * (64 + 32 + 72 + 32)) + 2);

#[track_caller]
fn assert_profiles_a_model(home: &Home, launch: &str) {
    // Where `auto` means bf16, some gathers are half as large.
    let split = "--ranks 2 --parallel-strategy headwise --activations f32";
    let options = "--iters 2 --profile --trace trace.json";
    let result = home.json(&format!("{launch} {TINY} {split} {options}")).remove(0);
    let profile = &result["profile"];
    assert_eq!(profile["bytes_sent"], TINY_BYTES);
    let parts = ["compute", "communication", "waiting"]
        .map(|part| number(&profile[format!("{part}_seconds")]));
    assert!(parts.iter().all(|&seconds| seconds > 0.0), "{profile}");
    let trace = home.read("trace.json");
    for name in ["process_name", "step", "layer", "mlp", "all_gather"] {
        assert_eq!(ranks_with(&trace, name), 2, "{name}");
    }
    let steps =
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == "step");
    let mut by_rank = [0.0; 2];
    assert_eq!(steps.clone().count(), 4, "the warm-up is left out");
    steps.for_each(|step| by_rank[number(&step["pid"]) as usize - 1] += number(&step["dur"]) / 2e6);
    assert!((parts.iter().sum::<f64>() - by_rank[0].max(by_rank[1])).abs() < 1e-7);
}

#[test]
fn a_profile_accounts_for_the_timed_steps_of_every_rank() {
    assert_profiles_a_model(&Home::new(), "headspan");
}

#[test]
fn the_table_tells_the_three_passes_apart_and_is_off_by_default() {
    let home = Home::new();
    let line = "headspan bench attention --heads 2 --queries 64 --ranks 2 --threads 1 \
                --parallel-strategy headwise --attention-algo standard --json";
    let plain = home.exits(0, line);
    assert!(plain.err.is_empty() && !plain.out.contains("profile"));
    let table = home.exits(0, &format!("{line} --profile")).err;
    for phase in ["scores", "softmax", "weighted_sum", "total"] {
        let rows = table.lines().filter(|row| row.split_whitespace().nth(1) == Some(phase));
        assert_eq!(rows.count(), 2, "{phase} in {table}");
    }
    let sent = &home.json(&line.replace("--json", "--profile"))[0]["profile"]["bytes_sent"];
    assert_eq!(*sent, 4 * 64 * (3 * 128 + 129));
}

#[test]
fn profiling_changes_no_reply_and_hides_no_log() {
    let home = Home::new();
    let line = "RUST_LOG=info headspan generate --model tiny --tokens 1,2,3 --max-tokens 4 --seed 1 --json";
    let tokens =
        |printed: &Printed| serde_json::from_str::<Value>(&printed.out).unwrap()["tokens"].clone();
    let profiled = home.exits(0, &format!("{line} --profile"));
    assert_eq!(tokens(&profiled), tokens(&home.exits(0, line)));
    assert!(profiled.err.contains("threads per rank") && profiled.err.contains("logits"));
    assert!(
        home.exits(1, &format!("{line} --trace no/folder.json")).err.contains("no/folder.json")
    );
}

#[cfg(feature = "mpi")]
mod needs_mpi {
    use super::*;

    const MPIRUN: &str = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
        OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe \
        timeout 120 mpirun";

    #[test]
    #[ignore = "needs mpirun"]
    fn one_profile_and_one_trace_hold_all_processes() {
        assert_profiles_a_model(&Home::new(), &format!("{MPIRUN} -np 2 headspan"));
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn only_rank_0_needs_the_description_but_all_must_profile() {
        let home = Home::new().with("two.json", TWO_HOSTS);
        let pair = |first, second| {
            format!("{MPIRUN} -np 1 headspan {TINY} {first} : -np 1 headspan {TINY} {second}")
        };
        home.exits(0, &pair("--machine two.json", "--machine missing.json"));
        assert!(home.exits(1, &pair("--profile", "--json")).err.contains("disagree on --profile"));
    }
}
