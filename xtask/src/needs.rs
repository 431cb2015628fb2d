//! What a test can need, and how to tell whether this machine has it.
//!
//! A test says what it needs by `needs_<name>` in its own name or its module's, and is marked
//! `#[ignore]` so that plain `cargo test` passes anywhere.

use std::env;

use crate::process::Run;
use crate::tools::{Tools, cache_folder, entries, folders_in, holds, variable};

pub(crate) struct Need {
    /// What follows `needs_` in a test's name.
    pub(crate) name: &'static str,
    /// What to provide, for the list of skips.
    pub(crate) remedy: &'static str,
    /// Hardware and other people's files cannot be installed, so even a strict run does without.
    pub(crate) excused: bool,
    pub(crate) is_met: fn(&Tools) -> bool,
}

pub(crate) const MPI: Need = Need {
    name: "mpi",
    remedy: "an MPI library with mpicc and mpirun, and libclang (cargo xtask setup)",
    excused: false,
    is_met: |tools| tools.finds(&["mpicc", "mpirun"]) && has_libclang(tools),
};

pub(crate) const GPU: Need = Need {
    name: "gpu",
    remedy: "an NVIDIA GPU and its driver",
    excused: true,
    is_met: |tools| {
        tools.command("nvidia-smi").arg("-L").read().is_ok_and(|list| list.contains("GPU 0"))
    },
};

pub(crate) const PYTHON: Need = Need {
    name: "python",
    remedy: "ruff and mypy (cargo xtask setup)",
    excused: false,
    is_met: |tools| ["ruff", "mypy"].iter().all(|name| tools.program("python", name).is_file()),
};

pub(crate) const NEON: Need = Need {
    name: "neon",
    remedy: "Rust for aarch64, a cross linker and QEMU (cargo xtask setup)",
    excused: false,
    is_met: |tools| {
        tools.program("neon", "cargo").is_file()
            && tools.finds(&["aarch64-linux-gnu-gcc", "qemu-aarch64"])
    },
};

pub(crate) const SHELLCHECK: Need = Need {
    name: "shellcheck",
    remedy: "shellcheck (cargo xtask setup)",
    excused: false,
    is_met: |tools| tools.finds(&["shellcheck"]),
};

/// Every need that a test's name may state.
pub(crate) const OF_TESTS: &[Need] = &[
    MPI,
    GPU,
    SHELLCHECK,
    Need {
        name: "model",
        remedy: "SmolLM2-135M-Instruct in the Hugging Face cache, or a connection to the hub",
        excused: false,
        is_met: |tools| model_is_cached() || hub_has_model(tools),
    },
    Need {
        name: "qwen3_files",
        remedy: "HEADSPAN_QWEN3_FILES, a folder with Qwen3-0.6B's published JSON files",
        excused: true,
        is_met: |_| names_folder("HEADSPAN_QWEN3_FILES"),
    },
    Need {
        name: "crds",
        remedy: "HEADSPAN_CRDS, a folder with the published CRDs of MPIJob and GKE's networks",
        excused: true,
        is_met: |_| names_folder("HEADSPAN_CRDS"),
    },
    Need {
        name: "api_schemas",
        remedy: "HEADSPAN_OPENAI_SCHEMAS, a folder with the schemas.json of OpenAI's API",
        excused: true,
        is_met: |_| names_folder("HEADSPAN_OPENAI_SCHEMAS"),
    },
    Need {
        name: "openai",
        remedy: "Python's openai and jsonschema (cargo xtask setup)",
        excused: false,
        is_met: |tools| python_imports(tools, "openai, jsonschema"),
    },
    Need {
        name: "kubernetes",
        remedy: "etcd, kube-apiserver and kubectl (cargo xtask setup)",
        excused: false,
        is_met: |tools| tools.finds(&["etcd", "kube-apiserver", "kubectl"]),
    },
    Need {
        name: "nvrtc",
        remedy: "the NVRTC library (cargo xtask setup)",
        excused: false,
        is_met: |tools| tools.nvrtc_folder().is_some() || has_library(tools, "libnvrtc.so"),
    },
    Need {
        name: "nccl",
        remedy: "NCCL (cargo xtask setup), or HEADSPAN_NCCL_LIBRARIES naming a libnccl.so.2",
        excused: false,
        is_met: |tools| tools.nccl_libraries().is_some(),
    },
    Need {
        name: "cxx",
        remedy: "GCC 12 or later as c++, on Linux",
        excused: false,
        is_met: |tools| cfg!(target_os = "linux") && tools.finds(&["c++"]),
    },
    Need {
        name: "netns",
        remedy: "iproute2 (cargo xtask setup) and the right to make network namespaces",
        excused: false,
        is_met: |tools| {
            tools.finds(&["ip", "tc"]) && tools.command("unshare").args(["-n", "true"]).succeeds()
        },
    },
];

/// The needs that the name of a test states.
pub(crate) fn stated_by(test: &str) -> impl Iterator<Item = &'static Need> {
    OF_TESTS.iter().filter(move |need| {
        let marker = format!("needs_{}", need.name);
        let mut rests = test.split(&marker).skip(1);
        rests.any(|rest| !rest.starts_with(char::is_alphanumeric))
    })
}

pub(crate) const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn model_is_cached() -> bool {
    let hub = variable("HF_HUB_CACHE")
        .or_else(|| Some(variable("HF_HOME")?.join("hub")))
        .or_else(|| Some(cache_folder()?.join("huggingface/hub")));
    hub.is_some_and(|hub| {
        let snapshots = hub.join(format!("models--{}/snapshots", MODEL.replace('/', "--")));
        entries(&snapshots).any(|snapshot| snapshot.join("model.safetensors").is_file())
    })
}

fn hub_has_model(tools: &Tools) -> bool {
    if env::var("HF_HUB_OFFLINE").is_ok_and(|value| !matches!(&*value, "" | "0" | "false")) {
        return false;
    }
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let config = format!("{}/{MODEL}/resolve/main/config.json", hub.trim_end_matches('/'));
    tools.command("curl").args(["-fsSL", "--max-time", "60", "--url", &config]).succeeds()
}

fn python_imports(tools: &Tools, modules: &str) -> bool {
    let python = tools.program("python", "python");
    tools.command(python).args(["-c", &format!("import {modules}")]).succeeds()
}

fn names_folder(name: &str) -> bool {
    variable(name).is_some_and(|folder| folder.is_dir())
}

/// The `mpi` crate generates its bindings with libclang, which Xcode's tools always bring.
fn has_libclang(tools: &Tools) -> bool {
    cfg!(target_os = "macos")
        || variable("LIBCLANG_PATH").is_some()
        || tools.finds(&["llvm-config"])
        || has_library(tools, "libclang-")
        || has_library(tools, "libclang.so")
}

fn has_library(tools: &Tools, prefix: &str) -> bool {
    folders_in("LD_LIBRARY_PATH").any(|folder| holds(&folder, prefix))
        || tools.command("/sbin/ldconfig").arg("-p").read().is_ok_and(|list| list.contains(prefix))
}

#[cfg(test)]
mod tests {
    use super::stated_by;

    #[test]
    fn a_name_states_whole_words_only() {
        let names = |test| stated_by(test).map(|need| need.name).collect::<Vec<_>>();
        assert_eq!(names("ring::needs_mpi::three_ranks"), ["mpi"]);
        assert_eq!(names("needs_kubernetes_needs_crds_accepts"), ["crds", "kubernetes"]);
        assert_eq!(names("replies_needs_model"), ["model"]);
        assert!(names("needs_mpich::runs").is_empty());
        assert!(names("slow").is_empty());
    }
}
