//! Runs this binary's GPU tests on `tests/emulator`, which takes the place of the driver and NVRTC.
//! That tries the planning, the launches and the kernels' own source, but no timing and no race.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

#[test]
#[ignore = "needs a C++ compiler"]
fn the_gpu_tests_pass_on_the_emulator_needs_cxx() {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulator");
    let mut files: Vec<_> =
        fs::read_dir(&sources).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    let mut version = DefaultHasher::new();
    files.iter().for_each(|file| fs::read(file).unwrap().hash(&mut version));
    // Compiled kernels are kept there for the next run.
    let scratch =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("emulator-{:x}", version.finish()));

    if !scratch.join("libnvrtc.so").exists() {
        fs::create_dir_all(&scratch).unwrap();
        let mut build = Command::new("c++");
        // Fortified `longjmp` refuses to switch stacks.
        build.args([
            "-std=c++17",
            "-O1",
            "-shared",
            "-fPIC",
            "-U_FORTIFY_SOURCE",
            "-Wl,-z,nodelete",
        ]);
        build.args([format!("-DSOURCES={sources:?}"), format!("-DSCRATCH={scratch:?}")]);
        build.args(["driver.cpp", "block.cpp"].map(|name| sources.join(name)));
        assert!(build.arg("-o").arg(scratch.join("libcuda.so")).status().unwrap().success());
        fs::hard_link(scratch.join("libcuda.so"), scratch.join("libnvrtc.so")).unwrap();
    }

    let mut tests = Command::new(env::current_exe().unwrap());
    tests.args(["--ignored", "needs_gpu::", "--test-threads=1"]);
    let output =
        tests.env("LD_LIBRARY_PATH", &scratch).env("XDG_CACHE_HOME", &scratch).output().unwrap();
    let [report, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    println!("{report}{errors}");
    assert!(output.status.success(), "{}", output.status);
    assert!(report.contains("needs_gpu::laws::"));
}
