//! Finding, reading and saving the description of a machine.

use std::env;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use headspan_engine::launch::{DeviceKind, LaunchOptions};
use headspan_parallel::cost::Machine;

use crate::input;
use crate::output_file::OutputFile;

/// The name that stands for no file.
const BUILT_IN: &str = "builtin";
/// A thousand times a description with every field.
const MAX_BYTES: usize = 1 << 20;

#[derive(clap::Args, Debug, Clone)]
pub(crate) struct MachineArgs {
    /// The machine's description, or builtin [default: $HEADSPAN_MACHINE, or else the file of
    /// `plan --measure --save`, or else builtin]
    #[arg(long, value_name = "FILE")]
    machine: Option<PathBuf>,
}

impl MachineArgs {
    /// The description, unless the built-in one is to be used. The saved one is of the CPUs.
    pub(crate) fn read(&self, launch: &LaunchOptions) -> Result<Option<Machine>> {
        let is_cpu = launch.device == DeviceKind::Cpu;
        let saved = || default_path().filter(|path| is_cpu && path.exists());
        let path = self.machine.clone().or_else(|| variable("HEADSPAN_MACHINE")).or_else(saved);
        let Some(path) = path.filter(|path| path != Path::new(BUILT_IN)) else { return Ok(None) };
        let mut machine = parse(&input::read_text(&path, MAX_BYTES)?)
            .with_context(|| format!("{} does not describe a machine", path.display()))?;
        if machine.name.is_empty() {
            machine.name = path.display().to_string();
        }
        Ok(Some(machine))
    }
}

/// A description on its way to a file.
pub(super) struct Saving {
    pub(super) path: PathBuf,
    file: OutputFile,
}

impl Saving {
    /// Opens `path`, or else the file that `auto` reads.
    pub(super) fn to(path: Option<&Path>) -> Result<Self> {
        let path = match path {
            Some(path) => path.to_owned(),
            None => {
                let path = default_path().context("there is no home folder: give --save a file")?;
                let folder = path.parent().unwrap_or(&path);
                fs::create_dir_all(folder)
                    .with_context(|| format!("cannot make {}", folder.display()))?;
                path
            }
        };
        Ok(Self { file: OutputFile::create(&path)?, path })
    }

    pub(super) fn finish(mut self, machine: &Machine) -> Result<()> {
        writeln!(self.file, "{}", serde_json::to_string_pretty(machine)?)?;
        self.file.commit()
    }
}

fn parse(text: &str) -> Result<Machine> {
    // A list would be read as the fields in their order.
    ensure!(text.trim_start().starts_with('{'), "it is not a JSON object");
    let machine: Machine = serde_json::from_str(text)?;
    machine.check()?;
    Ok(machine)
}

fn default_path() -> Option<PathBuf> {
    let config = variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")))?;
    Some(config.join("headspan").join("machine.json"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::tests::seeded())]

    #[test]
    fn a_damaged_description_is_sound_or_refused(at: usize, cut in 0..8_usize, put in "[-0-9e.,:\"{}\\[a-z]{0,6}") {
        let mut text = serde_json::to_string(&Machine::default()).unwrap();
        let at = at % text.len();
        text.replace_range(at..text.len().min(at + cut), &put);
        proptest::prop_assert!(!parse(&text).is_ok_and(|machine| machine.check().is_err()));
    }
}
