use std::{env, fmt};

use crate::LaunchError;

/// The variables in which a launcher gives each process its place.
struct Variables {
    launcher: &'static str,
    /// Set by this launcher alone.
    mark: &'static str,
    rank: &'static str,
    size: &'static str,
}

/// Launchers nest, and the others inherit an allocation's variables, so Slurm comes last. Only its
/// steps count: a batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, and is one process.
const LAUNCHERS: [Variables; 5] = [
    Variables {
        launcher: "Open MPI's mpirun",
        mark: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
    },
    Variables { launcher: "a PMI launcher", mark: "PMI_RANK", rank: "PMI_RANK", size: "PMI_SIZE" },
    Variables { launcher: "a PMI launcher", mark: "PMI_PORT", rank: "PMI_ID", size: "PMI_SIZE" },
    Variables { launcher: "torchrun", mark: "LOCAL_WORLD_SIZE", rank: "RANK", size: "WORLD_SIZE" },
    Variables {
        launcher: "srun",
        mark: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
    },
];

/// What the program that started this process says about the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launcher {
    /// The launcher, as a sentence would name it.
    pub name: &'static str,
    /// This process's rank.
    pub rank: usize,
    /// The number of processes, if it tells.
    pub size: Option<usize>,
}

impl Launcher {
    /// Reads the variables of Open MPI, MPICH's Hydra, torchrun and Slurm.
    pub fn detect() -> Option<Self> {
        Self::from_variables(|name| env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name| variable(name)?.trim().parse().ok();
        LAUNCHERS.iter().filter(|names| variable(names.mark).is_some()).find_map(|names| {
            Some(Self { name: names.launcher, rank: number(names.rank)?, size: number(names.size) })
        })
    }

    /// Whether there may be other processes.
    pub(crate) fn has_peers(&self) -> bool {
        self.size.is_none_or(|size| size > 1)
    }

    /// Fails unless MPI found the processes that the launcher started.
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub(crate) fn check(self, size: usize) -> Result<(), LaunchError> {
        if self.size.is_none_or(|expected| expected == size) && self.rank < size {
            return Ok(());
        }
        let remedy = "the launcher does not start the MPI library of this build; use that \
                      library's mpirun, or srun with an --mpi type that it supports; or give \
                      `--comm shm` to run this process alone, as in a shell inside `srun --pty`";
        Err(LaunchError::LauncherMismatch { launcher: self, size, remedy })
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.size {
            Some(1) => write!(f, "{} started 1 rank", self.name),
            Some(size) => write!(f, "{} started {size} ranks", self.name),
            None => {
                write!(f, "{} started at least {} ranks", self.name, self.rank.saturating_add(1))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Option<Launcher> {
        Launcher::from_variables(|name| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn the_innermost_launcher_gives_all_the_values() {
        let slurm = "SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4";
        assert_eq!(detect(slurm), Some(Launcher { name: "srun", rank: 3, size: Some(4) }));
        let nested = detect(&format!("{slurm} OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"));
        assert_eq!(nested.map(|launcher| (launcher.rank, launcher.size)), Some((1, Some(2))));
    }

    #[test]
    fn a_batch_script_or_a_stray_variable_is_no_launcher() {
        assert_eq!(detect("SLURM_PROCID=0 SLURM_NTASKS=8"), None);
        assert_eq!(detect("RANK=0 WORLD_SIZE=2"), None);
        assert_eq!(detect("PMI_RANK=first PMI_SIZE=2"), None);
    }

    #[test]
    fn a_launcher_without_a_size_is_checked_by_its_rank() {
        let launcher = detect("PMI_PORT=node:1 PMI_ID=2").unwrap();
        assert!(launcher.has_peers() && launcher.check(3).is_ok());
        let error = launcher.check(1).unwrap_err().to_string();
        assert!(error.contains("at least 3 ranks, but the communicator has 1"), "{error}");
    }
}
