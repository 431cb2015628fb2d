//! What Linux's cgroups, in either version, allow this process.

use std::fs;
use std::path::{Path, PathBuf};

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

    pub(crate) fn memory(&self) -> Option<u64> {
        let files = self.folders("memory").flat_map(|folder| {
            ["memory.max", "memory.limit_in_bytes"].map(|file| folder.join(file))
        });
        files.filter_map(|file| field_of(&file, 0)).min()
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
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limits = |list: &str| {
            let groups = Cgroups { root: root.path().into(), list: list.into() };
            (groups.cpu_quota(), groups.memory())
        };
        assert_eq!(limits("0::/pod/box\n"), (Some(2.5), Some(4096)));
        assert_eq!(limits("3:memory:/a\n2:cpu,cpuacct:/docker/1\n"), (Some(3.0), Some(8192)));
        assert_eq!(limits("0::/\n"), (None, None));
    }
}
