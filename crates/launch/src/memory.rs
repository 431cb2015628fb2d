//! How much memory this process may take, and how much it has taken.

use std::{fs, mem};

use crate::limits::Cgroups;

/// The bytes that this process could add without swapping or passing its cgroup's limit, if the
/// system tells.
pub fn available_memory() -> Option<u64> {
    let free = bytes_in("/proc/meminfo", "MemAvailable:")?;
    let taken = bytes_in("/proc/self/status", "RssAnon:").unwrap_or(0);
    let limit = Cgroups::of_this_process().memory();
    Some(limit.map_or(free, |limit| limit.saturating_sub(taken).min(free)))
}

/// Fails if writing so many more bytes would get this process killed.
pub fn check_memory(needed: usize) -> headspan_tensor::Result<()> {
    match available_memory().map(|free| free as usize).filter(|&free| needed > free) {
        None => Ok(()),
        free => Err(headspan_tensor::Error::OutOfMemory { needed, free }),
    }
}

/// The most that this process has had resident, in bytes.
pub fn peak_memory() -> u64 {
    // `getrusage` also counts what the parent held before `exec`, so Linux's own figure comes first.
    bytes_in("/proc/self/status", "VmHWM:").unwrap_or_else(|| {
        // SAFETY: zeros are a valid `rusage`, which the call fills.
        let usage = unsafe {
            let mut usage: libc::rusage = mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage
        };
        usage.ru_maxrss as u64 * if cfg!(target_os = "macos") { 1 } else { 1024 }
    })
}

/// Reads a line such as `VmHWM:  1024 kB`.
fn bytes_in(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
