//! `cargo xtask test`: every lint and test that this machine can run, then a list of the rest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::needs::{self, GPU, MPI, NEON, Need, PYTHON, SHELLCHECK};
use crate::process::Run;
use crate::setup::EMULATES_NEON;
use crate::tools::{Tools, entries, root};
use crate::{neon, steps, wheel};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Fail if there is no GPU, instead of skipping the GPU tests
    #[arg(long)]
    gpu: bool,
    /// Fail on any skip, unless it is for hardware or for other people's files
    #[arg(long)]
    strict: bool,
    /// Run only these steps
    #[arg(long, value_delimiter = ',', value_name = "STEPS")]
    only: Vec<Step>,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
enum Step {
    /// rustfmt
    Format,
    /// ruff, mypy and shellcheck
    Scripts,
    /// clippy on all targets, without MPI and with it
    Clippy,
    /// rustdoc
    Docs,
    /// Every test and doc test
    Tests,
    /// The Python wheel, built, installed and tested
    Wheel,
    /// The kernels' tests, and the recorded hashes of logits, on an emulated Arm CPU
    Neon,
}

pub(crate) fn run(tools: &Tools, args: &Args) -> Result<()> {
    ensure!(!args.gpu || (GPU.is_met)(tools), "--gpu needs {}, and none was found", GPU.remedy);
    let mut suite = Suite { tools, mpi: (MPI.is_met)(tools), neon: None, skips: Skips::default() };
    if args.only.is_empty() || args.only.contains(&Step::Neon) {
        suite.neon = suite.start_neon();
    }
    let outcome = steps::run(&args.only, |step| suite.run(step));
    suite.skips.print();
    outcome?;
    let unexcused = suite.skips.unexcused();
    ensure!(!args.strict || unexcused.is_empty(), "--strict needs {}", unexcused.join("; "));
    Ok(())
}

struct Suite<'a> {
    tools: &'a Tools,
    mpi: bool,
    /// Started first, and awaited in its turn.
    neon: Option<Result<neon::Tests>>,
    skips: Skips,
}

impl Suite<'_> {
    fn run(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Format => self.tools.cargo("fmt --all --check").run(),
            Step::Scripts => self.shell().and(self.python()),
            Step::Clippy => self.clippy(),
            Step::Docs => {
                let doc = format!("doc --no-deps {}", self.workspace());
                self.tools.cargo(&doc).env("RUSTDOCFLAGS", "-D warnings").run()
            }
            Step::Tests => self.tests(),
            Step::Wheel if !self.can_run(&wheel::MATURIN, "the Python wheel") => Ok(()),
            Step::Wheel => wheel::test(self.tools),
            Step::Neon => self.neon.take().map_or(Ok(()), |tests| tests?.finish()),
        }
    }

    /// One choice of packages and features for every step, so that nothing compiles twice.
    fn workspace(&self) -> &'static str {
        if self.mpi { "--workspace --features headspan/mpi" } else { "--workspace" }
    }

    /// Whether `need` is met. If not, `what` goes on the list of skips.
    fn can_run(&mut self, need: &'static Need, what: &str) -> bool {
        let is_met = (need.is_met)(self.tools);
        if !is_met {
            self.skips.add(need, what);
        }
        is_met
    }

    fn clippy(&self) -> Result<()> {
        let clippy = |packages| {
            self.tools.cargo(&format!("clippy {packages} --all-targets -- -D warnings")).run()
        };
        clippy(self.workspace())?;
        // Without MPI as well, since that is the build that most users get. The binding itself stays,
        // unused: without it, most dependencies would be checked again with other features.
        if self.mpi { clippy("--workspace --features headspan-comm-mpi/mpi") } else { Ok(()) }
    }

    fn shell(&mut self) -> Result<()> {
        if !self.can_run(&SHELLCHECK, "the lint of the shell scripts") {
            return Ok(());
        }
        self.tools
            .command("shellcheck")
            .args([".ci/run", "xtask/src/dist/test-gpu.sh", "xtask/tests/stand-in.sh"])
            .run()
    }

    fn python(&mut self) -> Result<()> {
        if !self.can_run(&PYTHON, "the lints of the Python scripts") {
            return Ok(());
        }
        const CONFIG: &str = "benches/pyproject.toml";
        let folders = python_folders(root());
        let tool = |name| self.tools.command(self.tools.program("python", name));
        let ruff =
            |task: &[&str]| tool("ruff").args(task).args(["--config", CONFIG]).args(&folders).run();
        // Folder by folder, since scripts in different folders may share a name.
        let mypy = folders.iter().map(|folder| {
            let scripts = entries(folder).filter(|path| is_python(path));
            tool("mypy").args(["--config-file", CONFIG]).args(scripts).run()
        });
        // All run, so that one finding does not hide the next.
        mypy.fold(ruff(&["format", "--check"]).and(ruff(&["check"])), Result::and)
    }

    fn tests(&mut self) -> Result<()> {
        if !self.mpi {
            self.skips.add(&MPI, "every test behind the feature `mpi`");
        }
        let test =
            |options: &str| self.tools.cargo(&format!("test {} {options}", self.workspace()));
        test("--no-run").run()?;
        let listing = test("--tests -- --list --ignored --format terse").read()?;
        let mut command = test("--no-fail-fast -- --include-ignored --exact");

        let mut is_met = BTreeMap::new();
        for name in ignored_tests(&listing)? {
            for need in needs::stated_by(name) {
                if !*is_met.entry(need.name).or_insert_with(|| (need.is_met)(self.tools)) {
                    self.skips.add(need, name);
                    command.args(["--skip", name]);
                }
            }
        }
        command.run()
    }

    fn start_neon(&mut self) -> Option<Result<neon::Tests>> {
        let can_run = EMULATES_NEON && self.can_run(&NEON, "the kernels' tests on NEON");
        can_run.then(|| neon::Tests::start(self.tools))
    }
}

/// The names in a listing of ignored tests. One that states no need would never run anywhere.
fn ignored_tests(listing: &str) -> Result<Vec<&str>> {
    let names: Vec<_> = listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    let unexplained: Vec<_> =
        names.iter().copied().filter(|name| needs::stated_by(name).next().is_none()).collect();
    let known: Vec<_> = needs::OF_TESTS.iter().map(|need| format!("needs_{}", need.name)).collect();
    ensure!(
        unexplained.is_empty(),
        "ignored, with none of {} in the name: {}",
        known.join(", "),
        unexplained.join(", ")
    );
    Ok(names)
}

fn is_python(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "py")
}

/// The folders at or under `folder` that hold Python, but for hidden ones and build output.
fn python_folders(folder: &Path) -> Vec<PathBuf> {
    let is_source = |path: &PathBuf| {
        let hidden = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with('.'));
        let generated = path.ends_with("target") || path.join("pyvenv.cfg").exists();
        path.is_dir() && !path.is_symlink() && !hidden && !generated
    };
    let own = entries(folder).any(|path| is_python(&path)).then(|| folder.to_owned());
    let below = entries(folder).filter(is_source).flat_map(|path| python_folders(&path));
    own.into_iter().chain(below).collect()
}

/// What did not run, by the name of what it needs.
#[derive(Default)]
struct Skips(BTreeMap<&'static str, (&'static Need, Vec<String>)>);

impl Skips {
    fn add(&mut self, need: &'static Need, what: &str) {
        self.0.entry(need.name).or_insert((need, Vec::new())).1.push(what.to_owned());
    }

    fn unexcused(&self) -> Vec<&'static str> {
        self.0.values().filter(|(need, _)| !need.excused).map(|(need, _)| need.remedy).collect()
    }

    fn print(&self) {
        if self.0.is_empty() {
            println!("\nNothing was skipped.");
        }
        for (need, skipped) in self.0.values() {
            println!("\nSkipped for want of {}:", need.remedy);
            skipped.iter().for_each(|what| println!("  {what}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ignored_test_must_state_a_known_need() {
        let listing = "a::needs_gpu::b: test\n\n1 test, 0 benchmarks\n";
        assert_eq!(ignored_tests(listing).unwrap(), ["a::needs_gpu::b"]);
        let error = ignored_tests("needs_gpu: test\nneeds_luck: test\n").unwrap_err();
        assert!(error.to_string().ends_with("in the name: needs_luck"), "{error}");
    }

    #[test]
    fn only_what_can_be_installed_fails_a_strict_run() {
        let mut skips = Skips::default();
        skips.add(&GPU, "a kernel");
        assert!(skips.unexcused().is_empty());
        skips.add(&MPI, "a ring");
        assert_eq!(skips.unexcused(), [MPI.remedy]);
    }
}
