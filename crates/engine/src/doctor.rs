//! Checks a launch, and says what to change about it.

use headspan_comm::conformance::Pattern;
use headspan_comm::{Comm, Op};
use headspan_simd::Isa;
use serde::{Deserialize, Serialize};

use crate::launch::{
    Cores, LaunchError, LaunchOptions, Launcher, Rank, Ranks, agree, all_gather_values, host_name,
};

/// The length of the trial all-reduce: past every transport's limit for small messages.
const TRIAL_LEN: usize = 20_011;

/// What was found.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The transport's name.
    pub comm: &'static str,
    /// The program that started the processes.
    pub launcher: Option<&'static str>,
    /// The MPI library of this build.
    pub mpi: Option<String>,
    /// Each rank, in order.
    pub ranks: Vec<RankReport>,
    /// The number of elements that the trial all-reduce summed.
    pub elements: usize,
    /// How many of them were wrong, over all ranks.
    pub wrong: usize,
    /// What to change, a sentence each.
    pub advice: Vec<String>,
}

/// Where one rank runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankReport {
    /// The name of its host.
    pub host: String,
    /// The lowest rank that it shares memory with.
    pub node: usize,
    /// Its index among those ranks.
    pub local_rank: usize,
    /// The CPUs that it may use.
    pub cores: Cores,
    /// The threads that it computes on.
    pub threads: usize,
    /// The instruction set that it uses.
    pub isa: String,
    /// The best that its CPU has.
    pub best_isa: String,
    /// The wrong elements in its result of the trial.
    pub wrong: usize,
}

/// The name and version of this build's MPI library, if it has one.
pub fn mpi_library() -> Option<String> {
    #[cfg(feature = "mpi")]
    return Some(headspan_comm_mpi::library_version());
    #[cfg(not(feature = "mpi"))]
    None
}

/// Starts ranks and examines them. Only the process of rank 0 gets the result.
pub fn diagnose(options: &LaunchOptions) -> Result<Option<Diagnosis>, LaunchError> {
    let isa_was_chosen = options.isa.is_some();
    Ranks::run(options, move |rank| {
        agree(&rank.comm, &[("the command", "doctor".into())])?;
        let ranks = all_gather_values(&rank.comm, &examine(&rank)?)?;
        Ok(Diagnosis {
            comm: rank.comm.name(),
            launcher: Launcher::detect().map(|launcher| launcher.name),
            mpi: mpi_library(),
            elements: TRIAL_LEN,
            wrong: ranks.iter().map(|rank| rank.wrong).sum(),
            advice: advice(&ranks, isa_was_chosen),
            ranks,
        })
    })
}

fn examine(Rank { comm, cpu, isa, .. }: &Rank) -> Result<RankReport, LaunchError> {
    let pattern = Pattern::new(Some(Op::Sum), comm.size(), 0);
    let mut sums: Vec<f32> =
        (0..TRIAL_LEN).map(|index| pattern.input(comm.rank(), index)).collect();
    comm.all_reduce(None, &mut sums[..], Op::Sum)?;
    Ok(RankReport {
        host: host_name(),
        node: comm.node_of(comm.rank()),
        local_rank: comm.local_rank(),
        cores: Cores::of_this_thread(),
        threads: cpu.threads(),
        isa: isa.to_string(),
        best_isa: Isa::best().to_string(),
        wrong: (0..TRIAL_LEN).filter(|&index| !pattern.is_reduction(index, sums[index])).count(),
    })
}

/// A piece of advice for each kind of fault, about the first rank that has it.
fn advice(ranks: &[RankReport], isa_was_chosen: bool) -> Vec<String> {
    let node = |rank: &RankReport| -> Vec<&Cores> {
        ranks.iter().filter(|peer| peer.node == rank.node).map(|peer| &peer.cores).collect()
    };
    let first = |fault: &dyn Fn(&RankReport) -> Option<String>| {
        ranks
            .iter()
            .enumerate()
            .find_map(|(index, rank)| Some(format!("rank {index}: {}", fault(rank)?)))
    };
    let found = [
        first(&|rank| {
            let fault = "the all-reduce gave wrong sums; suspect the MPI library or the network";
            (rank.wrong > 0).then(|| fault.into())
        }),
        first(&|rank| rank.cores.is_one_of_many().then(|| rank.cores.binding_hint())),
        first(&|rank| {
            let fault = "ranks outnumber the CPUs that they may use; start fewer on this host";
            (rank.cores.fraction(&node(rank)) < 1.0).then(|| fault.into())
        }),
        first(&|rank| {
            let (threads, share) = (rank.threads, rank.cores.share(&node(rank)));
            (threads > share).then(|| {
                format!("{threads} threads exceed its share of the CPUs; use --threads {share}")
            })
        }),
        first(&|RankReport { isa, best_isa, .. }| {
            let remedy = if isa_was_chosen { "leave out --isa" } else { "another rank lacks that" };
            (isa != best_isa)
                .then(|| format!("it uses {isa} though its CPU has {best_isa}; {remedy}"))
        }),
        first(&|rank| {
            let twin =
                ranks.iter().position(|peer| peer.host == rank.host && peer.node != rank.node)?;
            Some(format!(
                "its host has the name of rank {twin}'s, but MPI sees two nodes; if they are one \
                 machine, set --threads, since each counts all the CPUs as its own"
            ))
        }),
    ];
    found.into_iter().flatten().collect()
}
