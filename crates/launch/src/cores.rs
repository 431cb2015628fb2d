use std::{fmt, fs, thread};

use serde::{Deserialize, Serialize};

use crate::limits::Cgroups;

/// The CPUs that a rank may use. They are numbered as the operating system does, so a core with
/// two hardware threads is two of them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cores {
    /// The CPUs that the rank is bound to, in rising order.
    pub allowed: Vec<usize>,
    /// The number of CPUs in the host.
    pub online: usize,
    /// The hardware threads of one core.
    pub per_core: usize,
    /// How many CPUs' worth of time the rank's cgroup may use, if that is limited.
    pub quota: Option<f64>,
}

impl Cores {
    /// Those of the calling thread. Outside Linux only their number is known.
    pub fn of_this_thread() -> Self {
        let list = |path: &str| parse_list(&fs::read_to_string(path).ok()?);
        let allowed = affinity().unwrap_or_else(|| {
            (0..thread::available_parallelism().map_or(1, usize::from)).collect()
        });
        let siblings = format!("/sys/devices/system/cpu/cpu{}/topology/core_cpus_list", allowed[0]);
        Self {
            online: list("/sys/devices/system/cpu/online").map_or(allowed.len(), |all| all.len()),
            per_core: list(&siblings).map_or(1, |siblings| siblings.len()),
            quota: Cgroups::of_this_process().cpu_quota(),
            allowed,
        }
    }

    /// The threads that fit beside the ranks of the `node`, this one among them: each CPU divided
    /// among the ranks that may use it, and the quota among all.
    pub fn share(&self, node: &[&Self]) -> usize {
        (self.fraction(node) as usize).max(1)
    }

    /// The share before rounding, which is below one where ranks outnumber CPUs.
    pub fn fraction(&self, node: &[&Self]) -> f64 {
        let users =
            |cpu| node.iter().filter(|rank| rank.allowed.binary_search(cpu).is_ok()).count();
        let cpus: f64 = self.allowed.iter().map(|cpu| 1.0 / users(cpu).max(1) as f64).sum();
        let time = self.quota.map_or(f64::INFINITY, |quota| quota / node.len() as f64);
        // Three thirds must make one.
        cpus.min(time) + 1e-6
    }

    /// Whether the rank is bound to one core of a host that has more.
    pub fn is_one_of_many(&self) -> bool {
        self.allowed.len() <= self.per_core && self.allowed.len() < self.online
    }

    /// What to tell the user of a rank that [`is_one_of_many`](Self::is_one_of_many).
    pub fn binding_hint(&self) -> String {
        format!(
            "a binding allows only {} of the host's {} CPUs to this rank and its threads; \
             `mpirun --bind-to none` or `srun --cpus-per-task N` gives more",
            self.allowed.len(),
            self.online
        )
    }
}

/// The allowed CPUs, as in `0-3,8`.
impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.allowed.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

fn affinity() -> Option<Vec<usize>> {
    let status = fs::read_to_string("/proc/thread-self/status").ok()?;
    let mut allowed =
        parse_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    // A virtual machine's mask may list CPUs that could be plugged in later.
    let online = fs::read_to_string("/sys/devices/system/cpu/online").ok();
    if let Some(online) = online.as_deref().and_then(parse_list) {
        allowed.retain(|cpu| online.binary_search(cpu).is_ok());
    }
    Some(allowed).filter(|allowed| !allowed.is_empty())
}

/// Reads the kernel's form of a set of CPUs, as in `0-3,8`.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for run in text.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        cpus.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(usize::from));
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn cores(list: &str, quota: Option<f64>) -> Cores {
        Cores { allowed: parse_list(list).unwrap(), online: 16, per_core: 2, quota }
    }

    fn shares(lists: &[&str], quota: Option<f64>) -> Vec<usize> {
        let ranks: Vec<_> = lists.iter().map(|list| cores(list, quota)).collect();
        let node: Vec<_> = ranks.iter().collect();
        ranks.iter().map(|rank| rank.share(&node)).collect()
    }

    #[test]
    fn threads_fit_the_binding_and_the_quota() {
        assert_eq!(shares(&["0-14"; 3], None), [5; 3]);
        assert_eq!(shares(&["0-7", "0-7", "8-15"], None), [4, 4, 8]);
        assert_eq!(shares(&["0,8", "1,9"], None), [2, 2]);
        assert_eq!(shares(&["0-1"; 4], None), [1; 4]);
        assert_eq!(shares(&["0-7", "8-15"], Some(6.5)), [3, 3]);
        assert!(cores("0,8", None).is_one_of_many() && !cores("0-3", None).is_one_of_many());
    }

    proptest! {
        #[test]
        fn a_list_reads_back(cpus in prop::collection::btree_set(0..40usize, 1..30)) {
            let cores = Cores { allowed: cpus.into_iter().collect(), ..cores("0", None) };
            prop_assert_eq!(parse_list(&cores.to_string()), Some(cores.allowed));
        }

        #[test]
        fn any_text_is_a_short_list_or_none(text in "[-0-9, x]{0,12}") {
            prop_assert!(parse_list(&text).is_none_or(|cpus| cpus.len() < 1 << 17));
        }
    }
}
