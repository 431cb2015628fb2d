//! Where the workspace and the optional tools are, and commands that see them.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

const NCCL: &str = "libnccl.so.2";
const NCCL_LIBRARIES: &str = "HEADSPAN_NCCL_LIBRARIES";

/// The workspace's top folder.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

/// Where Cargo builds.
pub(crate) fn target_folder() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The user's cache folder.
pub(crate) fn cache_folder() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// A path from the environment. An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The folder that `setup` fills, with one environment in each of its subfolders.
pub(crate) struct Tools {
    folder: PathBuf,
}

impl Tools {
    pub(crate) fn locate() -> Result<Self> {
        let folder = variable("HEADSPAN_TOOLS")
            .or_else(|| Some(cache_folder()?.join("headspan-tools")))
            .context("there is no home folder: set HEADSPAN_TOOLS to a folder for the tools")?;
        Ok(Self { folder: std::path::absolute(folder)? })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where `program` is in `environment`, once that is installed.
    pub(crate) fn program(&self, environment: &str, program: &str) -> PathBuf {
        self.folder.join(environment).join("bin").join(program)
    }

    /// Whether [`command`](Self::command) would find each of `programs`.
    pub(crate) fn finds(&self, programs: &[&str]) -> bool {
        let folders = self.search_path();
        programs.iter().all(|program| folders.iter().any(|folder| folder.join(program).is_file()))
    }

    /// The folder of the NVRTC library that PyPI's package installs.
    pub(crate) fn nvrtc_folder(&self) -> Option<PathBuf> {
        self.nvidia_folder("libnvrtc.so")
    }

    /// The copies of NCCL to test: those that the user lists, or else the one that `setup` installs.
    pub(crate) fn nccl_libraries(&self) -> Option<PathBuf> {
        variable(NCCL_LIBRARIES).or_else(|| Some(self.nvidia_folder(NCCL)?.join(NCCL)))
    }

    fn nvidia_folder(&self, library: &str) -> Option<PathBuf> {
        entries(&self.folder.join("python/lib"))
            .flat_map(|python| entries(&python.join("site-packages/nvidia")))
            .map(|package| package.join("lib"))
            .find(|folder| holds(folder, library))
    }

    /// A command that runs in the workspace and sees the installed tools.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(root()).env("PATH", joined(self.search_path()));
        if let Some(nvrtc) = self.nvrtc_folder() {
            command.env("LD_LIBRARY_PATH", joined(folders_in("LD_LIBRARY_PATH").chain([nvrtc])));
        }
        command.envs(self.nccl_libraries().map(|libraries| (NCCL_LIBRARIES, libraries)));
        command.env("HEADSPAN_PYTHON", self.program("python", "python"));
        // `cargo run` describes xtask in these, and build scripts that watch them would rerun.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                command.env_remove(&name);
            }
        }
        command
    }

    /// Cargo with the blank-separated `arguments`.
    pub(crate) fn cargo(&self, arguments: &str) -> Command {
        let mut command = self.command("cargo");
        command.args(arguments.split_whitespace());
        command
    }

    /// Cargo of the oldest Rust that must work, which `setup` installs for the tests on NEON.
    pub(crate) fn oldest_cargo(&self) -> Command {
        self.with_oldest_rust(self.program("neon", "cargo"))
    }

    /// A program that finds that Rust first.
    pub(crate) fn with_oldest_rust(&self, program: impl AsRef<OsStr>) -> Command {
        let toolchain = self.folder.join("neon/bin");
        let mut command = self.command(program);
        command.env("PATH", joined([toolchain].into_iter().chain(self.search_path())));
        command
    }

    fn search_path(&self) -> Vec<PathBuf> {
        let kubernetes = self.folder.join("kubernetes/bin");
        // Last, since a conda environment also holds general programs such as `openssl`.
        folders_in("PATH").chain([kubernetes]).collect()
    }
}

/// What `folder` holds; nothing if it cannot be read.
pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Whether a name in `folder` starts with `prefix`.
pub(crate) fn holds(folder: &Path, prefix: &str) -> bool {
    entries(folder)
        .any(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix)))
}

/// The folders of a search path such as `PATH`.
pub(crate) fn folders_in(variable: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let folders: Vec<_> = env::split_paths(&env::var_os(variable).unwrap_or_default()).collect();
    folders.into_iter().filter(|folder| !folder.as_os_str().is_empty())
}

/// A search path of those `folders` that one can hold.
pub(crate) fn joined(folders: impl IntoIterator<Item = PathBuf>) -> OsString {
    let usable = folders.into_iter().filter(|folder| env::join_paths([folder]).is_ok());
    env::join_paths(usable).unwrap_or_default()
}
