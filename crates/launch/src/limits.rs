//! What Linux's cgroups, in either version, allow this process.

use std::fs;
use std::path::{Path, PathBuf};

/// What one version calls its files, and the lines of `memory.stat` that count cached files.
struct MemoryFiles {
    limit: &'static str,
    used: &'static str,
    cached: &'static [&'static str],
}

const MEMORY_FILES: [MemoryFiles; 2] = [
    MemoryFiles {
        limit: "memory.max",
        used: "memory.current",
        cached: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    MemoryFiles {
        limit: "memory.limit_in_bytes",
        used: "memory.usage_in_bytes",
        cached: &["total_active_file", "total_inactive_file"],
    },
];

pub(crate) struct Cgroups {
    root: PathBuf,
    /// The process's groups, as `/proc/self/cgroup` lists them.
    list: String,
}

impl Cgroups {
    pub(crate) fn of_this_process() -> Self {
        let list = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { root: "/sys/fs/cgroup".into(), list }
    }

    /// How many CPUs' worth of time the process may use.
    pub(crate) fn cpu_quota(&self) -> Option<f64> {
        let quota = |folder: PathBuf| {
            let number = |file, field| field_of::<f64>(&folder.join(file), field);
            let version_2 = || Some(number("cpu.max", 0)? / number("cpu.max", 1)?);
            let version_1 =
                || Some(number("cpu.cfs_quota_us", 0)? / number("cpu.cfs_period_us", 0)?);
            version_2().or_else(version_1).filter(|quota| *quota > 0.0 && quota.is_finite())
        };
        self.folders("cpu").filter_map(quota).reduce(f64::min)
    }

    /// What the groups' memory limits leave, after all that their processes hold. Cached files do
    /// not count, since they give way. Where a group does not tell its use, that is `own_use`.
    pub(crate) fn free_memory(&self, own_use: u64) -> Option<u64> {
        let free = |folder: PathBuf| {
            MEMORY_FILES.iter().find_map(|names| {
                let limit: u64 = field_of(&folder.join(names.limit), 0)?;
                let stat = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
                let counts = stat.lines().filter_map(|line| line.split_once(' '));
                let cached = counts.filter(|(name, _)| names.cached.contains(name));
                let cached: u64 = cached.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
                let used = field_of::<u64>(&folder.join(names.used), 0);
                Some(limit.saturating_sub(used.map_or(own_use, |used| used.saturating_sub(cached))))
            })
        };
        self.folders("memory").filter_map(free).min()
    }

    /// The folders of the process's groups and of their ancestors, whose limits hold too. In a
    /// container the group's own folder may be mounted as the root.
    fn folders(&self, controller: &str) -> impl Iterator<Item = PathBuf> {
        let mounts = self.list.lines().filter_map(move |line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            let applies = controllers.split(',').any(|name| name.is_empty() || name == controller);
            applies.then(|| (self.root.join(controllers), Path::new(group)))
        });
        mounts.flat_map(|(mount, group)| group.ancestors().map(move |group| mount.join(group)))
    }
}

fn field_of<T: std::str::FromStr>(file: &Path, index: usize) -> Option<T> {
    fs::read_to_string(file).ok()?.split_whitespace().nth(index)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_of_either_version_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/cpu.max", "250000 100000\n"),
            ("pod/memory.max", "max\n"),
            ("pod/box/cpu.max", "max 100000\n"),
            ("pod/box/memory.max", "4096\n"),
            ("cpu,cpuacct/cpu.cfs_quota_us", "300000\n"),
            ("cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ("memory/memory.limit_in_bytes", "8192\n"),
            ("memory/memory.usage_in_bytes", "8000\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 1000\n"),
            // Others fill this group, partly with files in memory, which cannot give way.
            ("full/memory.max", "9000\n"),
            ("full/memory.current", "8900\n"),
            ("full/memory.stat", "file 5000\nshmem 4700\ninactive_file 100\nactive_file 200\n"),
            ("full/box/memory.max", "4096\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limits = |list: &str| {
            let groups = Cgroups { root: root.path().into(), list: list.into() };
            (groups.cpu_quota(), groups.free_memory(96))
        };
        assert_eq!(limits("0::/pod/box\n"), (Some(2.5), Some(4000)));
        assert_eq!(limits("0::/full/box\n"), (None, Some(400)));
        assert_eq!(limits("3:memory:/a\n2:cpu,cpuacct:/docker/1\n"), (Some(3.0), Some(1192)));
        assert_eq!(limits("0::/\n"), (None, None));
    }
}
