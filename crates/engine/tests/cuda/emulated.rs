//! Runs this binary's GPU tests on the emulated driver of `attention-cuda`, with `libraries.cpp` in
//! the place of cuBLAS and NCCL. That tries our kernels' source and all our calls, but none of
//! NVIDIA's code, no timing and no race.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// A folder with the emulator under each library's name. Compiled kernels stay there too.
static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (driver, own) =
        (here.join("../attention-cuda/tests/emulator"), here.join("tests/cuda/libraries.cpp"));
    let mut files: Vec<_> =
        fs::read_dir(&driver).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    let mut version = DefaultHasher::new();
    files.iter().chain([&own]).for_each(|file| fs::read(file).unwrap().hash(&mut version));
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("libraries-{:x}", version.finish()));

    let names =
        ["libcuda.so", "libnvrtc.so", "libcublas.so", "libnccl.so.2"].map(|name| folder.join(name));
    if !names[3].exists() {
        fs::create_dir_all(&folder).unwrap();
        let mut build = Command::new("c++");
        build.args("-std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -Wl,-z,nodelete".split(' '));
        build.args([format!("-DSOURCES={driver:?}"), format!("-DSCRATCH={folder:?}")]);
        build.arg("-I").args([&driver, &own, &driver.join("block.cpp")]).arg("-o").arg(&names[0]);
        assert!(build.status().unwrap().success());
        names[1..].iter().for_each(|name| fs::hard_link(&names[0], name).unwrap());
    }
    folder
});

fn passes(filter: &str, skipped: &[&str]) {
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

#[test]
#[ignore = "needs a C++ compiler"]
fn the_operations_pass_needs_cxx() {
    passes("needs_gpu::ops::", &[]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_model_passes_needs_cxx() {
    passes("needs_gpu::model::", &[]);
}

#[test]
#[ignore = "needs a C++ compiler and MPI"]
#[cfg(feature = "mpi")]
fn processes_pass_needs_cxx_needs_mpi() {
    // The example would write gigabytes of messages.
    passes("needs_gpu::needs_mpi::", &["the_example"]);
}
