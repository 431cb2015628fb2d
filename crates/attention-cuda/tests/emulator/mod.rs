//! Runs a test binary's GPU tests on the emulator in this folder, which takes the place of the
//! driver, NVRTC, cuBLAS and NCCL. That tries our kernels' source and all our calls, but none of
//! NVIDIA's code, no timing and no race. The engine's tests use it too.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// A folder with the emulator under each library's name. Compiled kernels stay there too.
static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("../attention-cuda/tests/emulator");
    let mut files: Vec<_> =
        fs::read_dir(&sources).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    let mut version = DefaultHasher::new();
    files.iter().for_each(|file| fs::read(file).unwrap().hash(&mut version));
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("emulator-{:x}", version.finish()));

    let [first, others @ ..] =
        ["libcuda.so", "libnvrtc.so", "libcublas.so", "libnccl.so.2"].map(|name| folder.join(name));
    if !others.iter().all(|name| name.exists()) {
        fs::create_dir_all(&folder).unwrap();
        let mut build = Command::new("c++");
        // Fortified `longjmp` refuses to switch stacks.
        build.args("-std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -Wl,-z,nodelete".split(' '));
        build.args([format!("-DSOURCES={sources:?}"), format!("-DSCRATCH={folder:?}")]);
        build.args(["libraries.cpp", "block.cpp"].map(|name| sources.join(name)));
        assert!(build.arg("-o").arg(&first).status().unwrap().success());
        others.iter().for_each(|name| fs::hard_link(&first, name).unwrap());
    }
    folder
});

/// Requires that there are ignored tests with `filter` in their names, and that all pass.
pub(crate) fn passes(filter: &str, skipped: &[&str]) {
    // NCCL's messages are files in the working directory.
    let mailbox = tempfile::tempdir().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--test-threads=1", "--nocapture", filter])
        .args(skipped.iter().flat_map(|name| ["--skip", name]))
        .envs(["LD_LIBRARY_PATH", "XDG_CACHE_HOME"].map(|name| (name, &*LIBRARIES)))
        .current_dir(&mailbox)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{report}");
    assert!(output.status.success() && report.contains(filter), "{}", output.status);
}
