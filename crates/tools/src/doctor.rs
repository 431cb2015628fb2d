//! Checks a launch, and says what to change about it.

use headspan_comm::conformance::Pattern;
use headspan_comm::{Comm, Op};
use headspan_cuda::{Cuda, cublas_version, nvrtc_version};
use headspan_simd::Isa;
use headspan_tensor::Device;
use serde::{Deserialize, Serialize};

use headspan_launch::{
    Cores, LaunchError, LaunchOptions, Rank, Ranks, agree, all_gather_values, host_name,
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
    /// What rank 0's process finds of NVIDIA's software.
    pub nvidia: Nvidia,
    /// Each rank, in order.
    pub ranks: Vec<RankReport>,
    /// The number of elements that the trial all-reduce summed.
    pub elements: usize,
    /// How many of them were wrong, over all ranks.
    pub wrong: usize,
    /// What to change, a sentence each.
    pub advice: Vec<String>,
}

/// The parts that `--device cuda` uses, each with its version or with why it is missing.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Nvidia {
    /// The driver, with the number of GPUs that it shows.
    pub cuda: Part,
    /// What compiles the kernels.
    pub nvrtc: Part,
    /// What multiplies a model's matrices.
    pub cublas: Part,
    /// What joins GPUs.
    pub nccl: Part,
}

/// Whether something that is found at run time is there.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// What was found.
    Found(String),
    /// Why it cannot be used.
    Missing(String),
}

impl Nvidia {
    fn find() -> Self {
        fn part(found: Result<String, impl ToString>) -> Part {
            found.map_or_else(|error| Part::Missing(error.to_string()), Part::Found)
        }
        let version = |(major, minor)| format!("{major}.{minor}");
        let gpus = |count| format!("{count} {}", if count == 1 { "GPU" } else { "GPUs" });
        Self {
            cuda: part(Cuda::count().map(gpus)),
            nvrtc: part(nvrtc_version().map(version)),
            cublas: part(cublas_version().map(version)),
            nccl: part(headspan_comm_nccl::version().map(|version| version.to_string())),
        }
    }
}

/// A rank's GPU.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuReport {
    /// Its number among those that the rank sees.
    pub ordinal: usize,
    /// Its model.
    pub name: String,
    /// What tells it from every other, in hexadecimal.
    pub uuid: String,
    /// The bytes of its memory that are free.
    pub free_bytes: usize,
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
    /// Its GPU, if the device is CUDA.
    pub gpu: Option<GpuReport>,
    /// The wrong elements in its result of the trial.
    pub wrong: usize,
}

/// The name and version of this build's MPI library, if it has one.
pub fn mpi_library() -> Option<String> {
    #[cfg(feature = "mpi")]
    return Some(headspan_comm_mpi::version());
    #[cfg(not(feature = "mpi"))]
    None
}

/// Starts ranks and examines them. Only the process of rank 0 gets the result.
pub fn diagnose(options: &LaunchOptions) -> Result<Option<Diagnosis>, LaunchError> {
    let (isa_was_chosen, launcher) = (options.isa.is_some(), options.launcher());
    Ranks::run(options, move |rank| {
        agree(&rank.comm, &[("the command", "doctor".into())])?;
        let ranks = all_gather_values(&rank.comm, &examine(&rank)?)?;
        Ok(Diagnosis {
            comm: rank.transport(),
            launcher: launcher.map(|launcher| launcher.name),
            mpi: mpi_library(),
            nvidia: Nvidia::find(),
            elements: TRIAL_LEN,
            wrong: ranks.iter().map(|rank| rank.wrong).sum(),
            advice: advice(&ranks, isa_was_chosen),
            ranks,
        })
    })
}

/// The wrong elements of an all-reduce.
fn trial<D: Device>(device: &D, comm: &impl Comm<D>) -> Result<usize, LaunchError> {
    let pattern = Pattern::new(Some(Op::Sum), comm.size(), 0);
    let terms: Vec<f32> = (0..TRIAL_LEN).map(|index| pattern.input(comm.rank(), index)).collect();
    let mut sums = device.buffer(&terms)?;
    comm.all_reduce::<f32>(None, &mut sums, Op::Sum)?;
    comm.wait()?;
    let sums = device.to_vec::<f32>(&sums)?;
    Ok((0..TRIAL_LEN).filter(|&index| !pattern.is_reduction(index, sums[index])).count())
}

fn describe(gpu: &Cuda) -> Result<GpuReport, LaunchError> {
    let card = gpu.card();
    Ok(GpuReport {
        ordinal: card.ordinal,
        name: card.name.clone(),
        uuid: format!("{:032x}", u128::from_be_bytes(card.uuid)),
        free_bytes: gpu.free_memory()?,
    })
}

fn examine(Rank { comm, cpu, isa, gpu, .. }: &Rank) -> Result<RankReport, LaunchError> {
    let wrong = match gpu {
        Some(gpu) => trial(&gpu.device, &gpu.comm)?,
        None => trial(cpu, comm)?,
    };
    Ok(RankReport {
        host: host_name(),
        node: comm.node_of(comm.rank()),
        local_rank: comm.local_rank(),
        cores: Cores::of_this_thread(),
        threads: cpu.threads(),
        isa: isa.to_string(),
        best_isa: Isa::best().to_string(),
        gpu: gpu.as_ref().map(|gpu| describe(&gpu.device)).transpose()?,
        wrong,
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
            let fault =
                "the all-reduce gave wrong sums; suspect the transport's library or the network";
            (rank.wrong > 0).then(|| fault.into())
        }),
        first(&|rank| {
            let uuid = &rank.gpu.as_ref()?.uuid;
            let users =
                ranks.iter().flat_map(|peer| &peer.gpu).filter(|gpu| gpu.uuid == *uuid).count();
            (users > 1).then(|| format!("{users} ranks share its GPU; start one rank for each GPU"))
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
