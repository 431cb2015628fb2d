//! Holds the layering of `docs/architecture.md` against what Cargo resolves.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

const TRANSPORTS: &[&str] = &["comm-shm", "comm-mpi", "comm-nccl"];
const RANKS: &[&str] = &["comm", "comm-shm", "comm-mpi", "comm-nccl", "parallel", "mpi"];
const CUDA: &[&str] = &["cuda", "attention-cuda", "comm-nccl", "cudarc"];
const MPI: &[&str] = &["comm-mpi", "mpi", "mpi-sys"];
const BACK_ENDS: &[&str] =
    &["attention-cpu", "attention-cuda", "cuda", "comm-shm", "comm-mpi", "comm-nccl"];
const MODELS: &[&str] = &["qwen3", "generate"];
const TEXT: &[&str] = &["generate", "tokenizers", "minijinja"];
const HTTP: &[&str] = &["hf-hub", "ureq", "reqwest", "hyper", "curl", "http"];
const TERMINAL: &[&str] = &["clap", "indicatif", "tracing-subscriber"];

/// Each crate, in an order in which dependencies only point up, with what it must not know.
const LAYERS: &[(&str, &[&[&str]])] = &[
    ("files", &[&["tensor"], RANKS, TEXT, HTTP]),
    ("simd", &[&["tensor", "ndarray", "rayon"]]),
    ("tensor", &[&["attention"], RANKS]),
    ("gguf", &[&["simd", "tensor", "rayon"], MODELS]),
    ("comm", &[TRANSPORTS, MPI, CUDA]),
    ("comm-shm", &[MPI, CUDA, TEXT, HTTP]),
    ("comm-mpi", &[CUDA]),
    ("attention", &[&["simd"], RANKS]),
    ("attention-cpu", &[RANKS, MPI, CUDA, TEXT, HTTP]),
    ("python", &[RANKS, MPI, CUDA, TEXT, HTTP]),
    ("ops", &[MODELS, RANKS]),
    ("cuda", &[MODELS, RANKS]),
    ("attention-cuda", &[RANKS]),
    ("comm-nccl", &[MPI]),
    ("parallel", &[BACK_ENDS, MODELS]),
    ("launch", &[MODELS, TEXT, HTTP, TERMINAL, &["anyhow"]]),
    ("tools", &[MODELS, TEXT, HTTP, TERMINAL, &["anyhow"]]),
    ("feed", &[&["simd", "tensor"], RANKS]),
    ("qwen3", &[BACK_ENDS, TEXT, HTTP]),
    ("generate", &[BACK_ENDS]),
    // It has `anyhow` only through `llguidance`.
    ("engine", &[TERMINAL]),
    ("server", &[TERMINAL]),
    ("gke", &[&["simd", "tensor", "comm", "engine"]]),
    // The command: it reaches the back ends only through `launch`, `tools` and `engine`.
    ("headspan", &[]),
];

/// The crates of this platform with every feature on, but without what only tests use.
struct Graph(Value);

impl Graph {
    fn resolve() -> Self {
        let output = Command::new(env!("CARGO"))
            .args(["metadata", "--format-version=1", "--all-features"])
            .args(["--filter-platform", "host-tuple"])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self(serde_json::from_slice(&output.stdout).unwrap())
    }

    fn name(&self, id: &Value) -> &str {
        let name = with_id(&self.0["packages"], id)["name"].as_str().unwrap();
        name.strip_prefix("headspan-").unwrap_or(name)
    }

    /// The workspace's published crates. Its own tools and benchmarks may use any of them.
    fn members(&self) -> impl Iterator<Item = (&str, &Value)> {
        items(&self.0["workspace_members"])
            .filter(|id| with_id(&self.0["packages"], id)["publish"].is_null())
            .map(|id| (self.name(id), id))
    }

    fn dependencies(&self, id: &Value) -> Vec<&Value> {
        items(&with_id(&self.0["resolve"]["nodes"], id)["deps"])
            .filter(|edge| items(&edge["dep_kinds"]).any(|kind| kind["kind"].is_null()))
            .map(|edge| &edge["pkg"])
            .collect()
    }

    /// The names of everything that `id` pulls in, however indirectly.
    fn pulled_in_by(&self, id: &Value) -> BTreeSet<&str> {
        let (mut seen, mut pending) = (Vec::new(), self.dependencies(id));
        while let Some(id) = pending.pop() {
            if !seen.contains(&id) {
                seen.push(id);
                pending.extend(self.dependencies(id));
            }
        }
        seen.into_iter().map(|id| self.name(id)).collect()
    }

    fn member(&self, name: &str) -> &Value {
        self.members().find(|&(member, _)| member == name).unwrap().1
    }
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().unwrap().iter()
}

fn with_id<'a>(array: &'a Value, id: &Value) -> &'a Value {
    items(array).find(|item| item["id"] == *id).unwrap()
}

fn layer(name: &str) -> Option<usize> {
    LAYERS.iter().position(|&(layer, _)| layer == name)
}

#[test]
fn dependencies_point_up_and_avoid_what_a_crate_must_not_know() {
    let graph = Graph::resolve();
    let mut faults = Vec::new();
    for (name, id) in graph.members() {
        let own = layer(name).unwrap_or_else(|| panic!("give the crate `{name}` a layer"));
        for other in graph.pulled_in_by(id) {
            if layer(other).is_some_and(|layer| layer > own) {
                faults.push(format!("{name} depends on {other}, which lies below it"));
            }
            if LAYERS[own].1.iter().any(|forbidden| forbidden.contains(&other)) {
                faults.push(format!("{name} must not know {other}"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_command_names_no_back_end() {
    let graph = Graph::resolve();
    let command = graph.member("headspan");
    for id in graph.dependencies(command) {
        assert!(!BACK_ENDS.contains(&graph.name(id)), "the command names {}", graph.name(id));
    }
    // Indirect dependencies are seen, or the rules above would hold of anything.
    assert!(graph.pulled_in_by(command).is_superset(&["attention-cpu", "rayon"].into()));
}
