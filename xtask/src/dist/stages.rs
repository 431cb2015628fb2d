//! The order in which `test-gpu` runs the tests: from the device up to MPI, so that the first
//! failure is nearest to its cause.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

/// Each is a stage, in which the tests that loop over the attention kernels try that one alone.
const KERNELS: [&str; 4] = ["plain", "flash", "hopper", "decode"];
/// Parts of the names of those tests.
const OF_EACH_KERNEL: [&str; 4] = ["::cases::", "::each_fast_rung", "::results_repeat", "large::"];

pub(super) struct Test {
    /// That of its crate, from the top of the workspace.
    pub(super) folder: PathBuf,
    /// From the build folder.
    pub(super) program: PathBuf,
    pub(super) name: String,
}

impl Test {
    /// Every test has a stage, whatever it is called.
    fn stages(&self) -> &'static [&'static str] {
        let has = |part: &str| self.name.contains(part);
        let is_attention = self.folder.ends_with("attention-cuda");
        match () {
            () if has("needs_mpi") => &["mpi"],
            () if has("::device::") => &["device"],
            () if has("::ops::") => &["ops"],
            () if is_attention && OF_EACH_KERNEL.into_iter().any(has) => &KERNELS,
            () if is_attention => &["attention"],
            () if self.folder.ends_with("cli") => &["command"],
            () => &["model"],
        }
    }
}

/// The text of `tests.tsv`: the stage, folder, program and name of each test, in order.
pub(super) fn list(tests: &[Test]) -> Result<String> {
    ensure!(!tests.is_empty(), "there is no test for a GPU");
    let order = [&["device", "ops"], &KERNELS[..], &["attention", "model", "command", "mpi"]];
    let mut text = String::new();
    for stage in order.concat() {
        let mut own: Vec<_> = tests.iter().filter(|test| test.stages().contains(&stage)).collect();
        // Small cases come before the large sizes.
        own.sort_by_key(|test| (test.name.starts_with("large::"), &test.folder, &test.name));
        for Test { folder, program, name } in own {
            writeln!(text, "{stage}\t{}\t{}\t{name}", folder.display(), program.display())?;
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::{Test, list};

    #[test]
    fn tests_run_from_the_device_up_and_one_kernel_at_a_time() {
        let tests = [
            ("crates/engine", "needs_gpu::needs_mpi::a"),
            ("crates/cli", "needs_gpu::b"),
            ("crates/new", "c_needs_gpu"),
            ("crates/attention-cuda", "needs_gpu::cache::d"),
            ("crates/attention-cuda", "needs_gpu::cases::e"),
            ("crates/engine", "needs_gpu::ops::f"),
            ("crates/attention-cuda", "needs_gpu::device::g"),
        ];
        let test = |(folder, name): (&str, &str)| Test {
            folder: folder.into(),
            program: "p".into(),
            name: name.into(),
        };
        let text = list(&tests.map(test)).unwrap();
        let stages: Vec<_> = text.lines().filter_map(|line| line.split('\t').next()).collect();
        let expected = "device ops plain flash hopper decode attention model command mpi";
        assert_eq!(stages.join(" "), expected);
    }
}
