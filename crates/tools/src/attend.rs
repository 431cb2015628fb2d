//! Attention alone, on any back end and any number of ranks, from data in this process.
//!
//! ```
//! use headspan_tools::attend::{AttendOptions, Case, Mask, Precision, Shape, attend};
//!
//! let shape = Shape { queries: 5, keys: 9, ..Shape::default() };
//! let case = Case::random(shape, Precision::F64, 1)?.with_mask(Mask::causal());
//! let mut options = AttendOptions::default();
//! options.launch.ranks = Some(2);
//! let outcome = attend(&options, Some(case.into()))?.expect("rank 0 is in this process");
//! assert_eq!(outcome.values.len(), 5 * shape.value_dim);
//! # Ok::<(), headspan_tools::attend::AttendError>(())
//! ```

mod case;
mod reference;
mod share;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use headspan_attention::{Attention, Order, Output, Problem, Storage};
pub use headspan_attention::{DenseMask, DenseValues, Mask};
pub use headspan_attention_cpu::Algorithm;
use headspan_attention_cpu::CpuAttention;
use headspan_attention_cuda::CudaAttention;
pub use headspan_attention_cuda::Rung;
use headspan_comm::{Comm, progress};
use headspan_cuda::Stopwatch;
use headspan_parallel::{Call, Partition, Split, SplitAttention};
use headspan_simd::Isa;
use headspan_tensor::{Device, Element};

pub use self::case::{Case, Data, Precision, Shape};
use self::case::{Typed, with_types};
use headspan_launch::{
    DeviceKind, Gpu, LaunchError, LaunchOptions, Rank, Ranks, agree, check_memory,
};
use headspan_launch::{auto, profile};

/// Why attention could not be computed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AttendError {
    /// A size is outside what a [`Case`] takes.
    #[error("{what} is {actual}, but must be from 1 to {most}")]
    Range {
        /// The size in question.
        what: &'static str,
        /// Its value.
        actual: usize,
        /// Its limit.
        most: usize,
    },
    /// The process that holds rank 0 gave no case.
    #[error("rank 0 has no input")]
    NoInput,
    /// The kernel that was asked for belongs to the other device.
    #[error("the {0} kernel does not run on {1}")]
    Kernel(String, DeviceKind),
    /// The problem contradicts itself, or a kernel failed.
    #[error(transparent)]
    Attention(#[from] headspan_attention::Error),
    /// The problem cannot be split as asked, or its ranks failed.
    #[error(transparent)]
    Parallel(#[from] headspan_parallel::Error),
    /// The ranks could not start, or did not end well.
    #[error(transparent)]
    Launch(#[from] LaunchError),
    /// Communication failed.
    #[error(transparent)]
    Comm(#[from] headspan_comm::Error),
    /// The device failed.
    #[error(transparent)]
    Device(#[from] headspan_tensor::Error),
}

type Result<T, E = AttendError> = std::result::Result<T, E>;

/// Where and how attention runs.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct AttendOptions {
    /// The ranks.
    pub launch: LaunchOptions,
    /// How the work is divided among them.
    pub split: Split,
    /// The kernel. CUDA has only the online softmax.
    pub algorithm: Algorithm,
    /// The only CUDA kernel to use. A problem that it cannot take is an error.
    pub rung: Option<Rung>,
    /// Runs before those that are timed.
    pub warm_up: usize,
    /// Timed runs. There is always at least one.
    pub runs: usize,
}

impl AttendOptions {
    /// Fails if the device does not have the kernel.
    pub fn check(&self) -> Result<()> {
        let device = self.launch.device;
        let foreign = if device == DeviceKind::Cuda {
            (self.algorithm != Algorithm::OnlineSoftmax).then(|| self.algorithm.to_string())
        } else {
            self.rung.map(|rung| rung.to_string())
        };
        foreign.map_or(Ok(()), |kernel| Err(AttendError::Kernel(kernel, device)))
    }
}

/// A result, and how it came about.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// `[batch, heads, queries, value_dim]`. Unless the case is f64, each is exactly an f32.
    pub values: Vec<f64>,
    /// The median time from the inputs on rank 0's device to the whole result there. One rank on a
    /// GPU is timed by the GPU, from a cleared L2 cache.
    pub seconds: f64,
    /// The strategy and the grid, with `auto` resolved.
    pub partition: Partition,
    /// The number of ranks.
    pub ranks: usize,
    /// Rank 0's threads.
    pub threads: usize,
    /// The CPU's instruction set.
    pub isa: Isa,
    /// Rank 0's GPU, if the device is CUDA.
    pub gpu: Option<String>,
}

/// Starts the ranks and computes `case`. Only the process that
/// [holds the root](LaunchOptions::holds_root) needs to give it,
/// and only that process gets the outcome.
pub fn attend(options: &AttendOptions, case: Option<Arc<Case>>) -> Result<Option<Outcome>> {
    attend_later(options, || case.ok_or(AttendError::NoInput))
}

/// Like [`attend`], but calls `make` for the case once the ranks have met, and only in the process
/// of rank 0. However long it takes, the other processes do not give up on this one.
pub fn attend_later<E: From<AttendError>>(
    options: &AttendOptions,
    make: impl FnOnce() -> Result<Arc<Case>, E>,
) -> Result<Option<Outcome>, E> {
    options.check()?;
    let slot = Arc::new(OnceLock::<Option<Arc<Case>>>::new());
    let (shared, awaited) = (options.clone(), Arc::clone(&slot));
    let ranks = Ranks::start(&options.launch, move |rank| {
        let case = progress::excused(|| awaited.wait());
        run_rank(rank, &shared, case.as_deref())
    })?;
    let case = ranks.holds_root().then(make).transpose();
    slot.get_or_init(|| case.as_ref().ok().cloned().flatten());
    let outcome = ranks.join();
    Ok(case.map(|_| outcome)??)
}

fn run_rank(rank: Rank, options: &AttendOptions, case: Option<&Case>) -> Result<Outcome> {
    let Rank { comm, cpu, isa, gpu, .. } = &rank;
    let facts = [
        ("the strategy", format!("{:?}", options.split)),
        ("--attention-algo", options.algorithm.to_string()),
        ("--cuda-kernel", format!("{:?}", options.rung)),
        ("the number of runs", format!("{} + {}", options.warm_up, options.runs)),
    ];
    agree(comm, &facts)?;
    let case = if comm.rank() == 0 { Some(case.ok_or(AttendError::NoInput)?) } else { None };
    let outline = share::outline(comm, case)?;
    let case = case.unwrap_or(&outline);

    let workload = case.workload().with_algorithm(options.algorithm);
    let split = auto::resolve(&rank, &options.launch, &options.split, &workload)?;
    let options = &AttendOptions { split, ..options.clone() };

    let problem = case.problem();
    let (values, seconds, partition) = if let Some(Gpu { device, comm, .. }) = gpu {
        let mut kernel = CudaAttention::new(device.clone())?;
        if let Some(rung) = options.rung {
            kernel = kernel.with_rung(rung)?;
        }
        let mut stopwatch = (comm.size() == 1).then(|| Stopwatch::new(device)).transpose()?;
        let time = |work: Work| match &mut stopwatch {
            Some(stopwatch) => stopwatch.time(work),
            None => time_on_host(device, comm, work),
        };
        with_types!(case, |typed| run_on(kernel, comm, &problem, typed, options, time)?)
    } else {
        let kernel = CpuAttention::new(cpu.clone()).with_algorithm(options.algorithm);
        let kernel = kernel.with_isa(*isa).map_err(LaunchError::from)?;
        let time = |work: Work| time_on_host(cpu, comm, work);
        with_types!(case, |typed| run_on(kernel, comm, &problem, typed, options, time)?)
    };
    let (ranks, threads) = (comm.size(), cpu.threads());
    let gpu = gpu.as_ref().map(|gpu| gpu.device.card().name.clone());
    Ok(Outcome { values, seconds, partition, ranks, threads, isa: *isa, gpu })
}

/// Queues one run.
type Work<'a> = &'a mut dyn FnMut() -> Result<()>;

/// The time from when all ranks are ready until this one's work is done.
fn time_on_host<D: Device>(device: &D, comm: &impl Comm<D>, work: Work) -> Result<Duration> {
    comm.barrier()?;
    comm.wait()?;
    let start = Instant::now();
    work()?;
    comm.wait()?;
    device.synchronize()?;
    Ok(start.elapsed())
}

/// One rank's part on one back end. `host` is empty except on the root.
fn run_on<D: Device, Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
    kernel: impl Attention<D>,
    comm: &impl Comm<D>,
    problem: &Problem,
    host: Typed<'_, headspan_tensor::Cpu, Q, K>,
    options: &AttendOptions,
    mut time: impl FnMut(Work) -> Result<Duration>,
) -> Result<(Vec<f64>, f64, Partition)> {
    let (device, is_root) = (kernel.device().clone(), comm.rank() == 0);
    let mut attention = SplitAttention::new(kernel, comm, problem, &options.split)?;
    let len = if is_root { problem.rows().saturating_mul(problem.heads.value_dim) } else { 0 };
    if options.launch.device == DeviceKind::Cpu {
        // The device's copy of the inputs, and the result as computed and as returned.
        let inputs = size_of_val(host.q) + size_of_val(host.k) + size_of_val(host.v);
        let results = len.saturating_mul(2 * size_of::<Q::Accumulator>() + size_of::<f64>());
        check_memory(results.saturating_add(inputs))?;
    }
    let (q, k, v) = (device.buffer(host.q)?, device.buffer(host.k)?, device.buffer(host.v)?);
    let scales = [device.buffer(host.scales[0])?, device.buffer(host.scales[1])?];
    let scales = scales.each_ref().map(|scales| &**scales);
    let (q, k, v) = Typed::<D, Q, K> { shape: host.shape, q: &q, k: &k, v: &v, scales }.operands();
    let mut result = device.zeros::<Q::Accumulator>(len)?;

    let mut work = || {
        let out = Output::<D, _>::new(&mut result).in_order(Order::HeadMajor);
        Ok(attention.attend_from_root(is_root.then_some(Call { q, k, v, out }))?)
    };
    let mut run = || time(&mut work).map(|time| time.as_secs_f64());
    // A GPU's first run compiles its kernels.
    let warm_up = options.warm_up.max(usize::from(options.launch.device == DeviceKind::Cuda));
    (0..warm_up).try_for_each(|_| run().map(drop))?;
    profile::restart();
    let mut seconds = (0..options.runs.max(1)).map(|_| run()).collect::<Result<Vec<_>>>()?;
    seconds.sort_by(f64::total_cmp);
    let median = f64::midpoint(seconds[(seconds.len() - 1) / 2], seconds[seconds.len() / 2]);

    let values = device.to_vec::<Q::Accumulator>(&result)?;
    Ok((values.into_iter().map(Element::to_f64).collect(), median, attention.partition().clone()))
}
