//! How much memory this process may take, and how much it has taken.

use std::fs;

use crate::limits::Cgroups;
use crate::{Comm, HostComm};

/// The mode in which Linux grants no more memory than it has.
const STRICT_OVERCOMMIT: &str = "2";

/// The bytes that this process could add without swapping or passing a limit, if the system tells.
pub fn available_memory() -> Option<u64> {
    memory_for(1)
}

/// The same for all the ranks on this rank's node together.
pub fn node_memory(comm: &HostComm) -> Option<u64> {
    memory_for(if matches!(comm, HostComm::Shm(_)) { 1 } else { comm.local_size() })
}

/// Processes share the node's memory and a cgroup's, whereas `ulimit` holds for each.
fn memory_for(processes: usize) -> Option<u64> {
    let system = |label| bytes_in("/proc/meminfo", label);
    let taken = |label| bytes_in("/proc/self/status", label).unwrap_or(0);
    let mode = fs::read_to_string("/proc/sys/vm/overcommit_memory").unwrap_or_default();
    let uncommitted = || Some(system("CommitLimit:")?.saturating_sub(system("Committed_AS:")?));
    let ulimits = [("Max address space", "VmSize:"), ("Max data size", "VmData:")];
    let ulimits = ulimits.map(|(limit, used)| {
        let left = number_in("/proc/self/limits", limit)?.saturating_sub(taken(used));
        Some(left.saturating_mul(processes as u64))
    });
    let shared = [
        system("MemAvailable:"),
        Cgroups::of_this_process().free_memory(taken("RssAnon:")),
        (mode.trim() == STRICT_OVERCOMMIT).then(uncommitted).flatten(),
    ];
    shared.into_iter().chain(ulimits).flatten().min()
}

/// Fails if writing so many more bytes would get this process killed.
pub fn check_memory(needed: usize) -> headspan_tensor::Result<()> {
    match available_memory().map(|free| free as usize).filter(|&free| needed > free) {
        None => Ok(()),
        free => Err(headspan_tensor::Error::OutOfMemory { needed, free }),
    }
}

/// The most that this process has had resident, in bytes, or 0 where the system does not tell.
pub fn peak_memory() -> u64 {
    // `getrusage` also counts what the parent held before `exec`, so Linux's own figure comes first.
    bytes_in("/proc/self/status", "VmHWM:").unwrap_or_else(most_resident)
}

#[cfg(unix)]
fn most_resident() -> u64 {
    // SAFETY: zeros are a valid `rusage`, which the call fills.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_maxrss as u64 * if cfg!(target_os = "macos") { 1 } else { 1024 }
}

#[cfg(not(unix))]
fn most_resident() -> u64 {
    0
}

/// Reads a line such as `VmHWM:  1024 kB`.
fn bytes_in(file: &str, label: &str) -> Option<u64> {
    Some(number_in(file, label)? << 10)
}

/// The number after a label, and `None` where that is `unlimited`.
fn number_in(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(label))?;
    line.split_whitespace().next()?.parse().ok()
}
