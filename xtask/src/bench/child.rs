//! Child processes that end when they run too long, or when this process is told to stop.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// Rare enough not to disturb a benchmark that has every core.
const POLL: Duration = Duration::from_millis(20);
/// `mpirun` takes about two seconds to end its ranks.
const GRACE: Duration = Duration::from_secs(5);
/// How much of a failed command's standard error is kept.
const MESSAGE_CHARACTERS: usize = 600;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on Ctrl-C and its kin only make [`interrupted`] true, so that there is time to tidy up.
pub(super) fn catch_interrupts() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

pub(super) fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// Runs `command` to its end. It is an error if an interrupt or the `limit` comes first.
pub(super) fn status(command: &mut Command, limit: Duration) -> Result<ExitStatus> {
    ensure!(!interrupted(), "interrupted");
    let program = command.get_program().to_owned();
    let mut child =
        command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
    if let Some(status) = wait(&mut child, limit, interrupted)? {
        return Ok(status);
    }
    for signal in [Signal::TERM, Signal::KILL] {
        let id = Pid::from_child(&child);
        // Only a child that was given a group of its own leads one.
        kill_process_group(id, signal).or_else(|_| kill_process(id, signal))?;
        if wait(&mut child, GRACE, || false)?.is_some() {
            break;
        }
    }
    ensure!(!interrupted(), "interrupted");
    bail!("stopped after {:.0} s", limit.as_secs_f64())
}

fn wait(child: &mut Child, limit: Duration, give_up: fn() -> bool) -> Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        let status = child.try_wait()?;
        if status.is_some() || give_up() || start.elapsed() >= limit {
            return Ok(status);
        }
        thread::sleep((start.elapsed() / 4).min(POLL));
    }
}

/// The standard output of `command`, or an error with the start of its standard error.
pub(super) fn output(command: &mut Command, limit: Duration) -> Result<String> {
    // Unlike a pipe, a file never blocks the writer, nor the reader behind a stray grandchild.
    let files = [tempfile::tempfile()?, tempfile::tempfile()?];
    command.stdin(Stdio::null()).stdout(files[0].try_clone()?).stderr(files[1].try_clone()?);
    let status = status(command.process_group(0), limit)?;
    let [output, errors] = files.map(|mut file| {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
    });
    let errors = errors?;
    let words: Vec<_> = errors.split_whitespace().filter(|word| !word.starts_with("---")).collect();
    let message: String = words.join(" ").chars().take(MESSAGE_CHARACTERS).collect();
    ensure!(status.success(), "{message} ({status})");
    Ok(output?)
}

/// The JSON objects that `command` prints, at least one. A launcher's own lines are passed over.
pub(super) fn objects(command: &mut Command, limit: Duration) -> Result<Vec<Value>> {
    let output = output(command, limit)?;
    let values = output.lines().filter_map(|line| serde_json::from_str(line).ok());
    let objects: Vec<_> = values.filter(Value::is_object).collect();
    ensure!(!objects.is_empty(), "it printed no JSON object");
    Ok(objects)
}
