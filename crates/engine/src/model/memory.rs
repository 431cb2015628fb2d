//! How much memory this process has used.

use std::{fs, mem};

/// The most that this process has had resident, in bytes.
pub(super) fn peak() -> u64 {
    // `getrusage` also counts what the parent held before `exec`, so Linux's own figure comes first.
    high_water_mark().unwrap_or_else(|| {
        // SAFETY: zeros are a valid `rusage`, which the call fills.
        let usage = unsafe {
            let mut usage: libc::rusage = mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage
        };
        usage.ru_maxrss as u64 * if cfg!(target_os = "macos") { 1 } else { 1024 }
    })
}

fn high_water_mark() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}
