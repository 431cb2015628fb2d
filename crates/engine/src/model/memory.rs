//! How much memory this process has used, and how much it may still take.

use std::path::Path;
use std::{fs, mem};

/// The most that this process has had resident, in bytes.
pub(super) fn peak() -> u64 {
    // `getrusage` also counts what the parent held before `exec`, so Linux's own figure comes first.
    kibibytes("/proc/self/status", "VmHWM:").unwrap_or_else(|| {
        // SAFETY: zeros are a valid `rusage`, which the call fills.
        let usage = unsafe {
            let mut usage: libc::rusage = mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage
        };
        usage.ru_maxrss as u64 * if cfg!(target_os = "macos") { 1 } else { 1024 }
    })
}

/// The bytes that can be taken without swapping or passing a container's limit, where known.
///
/// Asking is the only way to fail cleanly: Linux grants any allocation, and kills the process
/// when the pages are written.
pub(super) fn available() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = limits(&groups, Path::new("/sys/fs/cgroup"));
    limits.chain(kibibytes("/proc/meminfo", "MemAvailable:")).min()
}

/// The limits of this process's control groups and their ancestors, in versions 1 and 2.
fn limits(groups: &str, root: &Path) -> impl Iterator<Item = u64> {
    let located =
        groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => Some(("", group, "memory.max")),
            ("memory", group) => Some(("memory", group, "memory.limit_in_bytes")),
            _ => None,
        });
    located.flat_map(move |(controller, group, file)| {
        Path::new(group).ancestors().filter_map(move |group| {
            let limit = fs::read_to_string(root.join(controller).join(group).join(file)).ok()?;
            limit.trim().parse().ok()
        })
    })
}

fn kibibytes(file: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

#[test]
fn a_limit_is_found_on_any_ancestor_group() {
    let root = tempfile::tempdir().unwrap();
    for (file, limit) in [
        ("job/step/memory.max", "max\n"),
        ("job/memory.max", "2000\n"),
        ("memory/memory.limit_in_bytes", "3000\n"),
    ] {
        fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
        fs::write(root.path().join(file), limit).unwrap();
    }
    assert!(limits("5:cpu:/job\n4:memory:/host\n0::/job/step\n", root.path()).eq([3000, 2000]));
}
