//! Describing the machine that the ranks of a launch run on.

mod ceilings;
mod error;
mod kernels;
mod rounds;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use headspan_comm::{Comm, Counts};
use headspan_parallel::cost::{Ceiling, Link, Machine};
use headspan_simd::Target;
use headspan_tensor::Cpu;

use headspan_launch::auto::this_host;
use headspan_launch::{
    DeviceKind, HostComm, LaunchOptions, Rank, Ranks, agree, all_gather_values, processor_name,
};

pub use self::error::MeasureError;
use self::error::Result;
use self::rounds::{ROUND, ROUNDS, median};

/// What a node reads, far more than its caches hold, and what a thread reads at a time.
const READ_VALUES: usize = 128 << 20;
const PIECE_VALUES: usize = 2 << 20;
/// The bytes that each of two ranks gives, and how often: few, and as many as a step of prefill.
const SHORT_MESSAGES: (usize, usize) = (64, 200);
const LONG_MESSAGES: (usize, usize) = (2 << 20, 9);

/// Measures the nodes of a launch, its links and the kernels, in a few seconds. Only the process of
/// rank 0 gets the description.
///
/// A node's cores are the threads of its ranks. The slowest node stands for all, and a link that
/// no two ranks have keeps its default.
pub fn measure(options: &LaunchOptions) -> Result<Option<Machine>> {
    if options.device != DeviceKind::Cpu {
        return Err(MeasureError::Gpu);
    }
    let Some((mut machine, is_solo)) = Ranks::run(options, describe)? else { return Ok(None) };
    if is_solo {
        let mut pair = options.clone();
        (pair.ranks, pair.threads) = (Some(2), Some(1));
        let within_node = Ranks::run(&pair, |rank| link(&rank.comm, 1))?;
        machine.within_node = within_node.unwrap_or(machine.within_node);
    }
    Ok(Some(machine))
}

/// The description, which is whole on rank 0, and whether that is a rank without a transport.
fn describe(Rank { comm, cpu, isa, .. }: Rank) -> Result<(Machine, bool)> {
    agree(&comm, &[("the command", "plan --measure".into())])?;
    let (mut machine, target) = (this_host(), Target::new(isa)?);
    let threads = by_node(&comm, cpu.threads() as f64)?;
    machine.name =
        format!("{} with {isa}, over {}", processor_name(), comm.name().replace("solo", "shm"));
    machine.nodes = threads.len();
    machine.cores = threads.into_iter().fold(f64::INFINITY, f64::min) as usize;
    machine.rank_processes = comm.name() == "mpi";

    machine.fma_gflops = ceiling(&comm, &cpu, |_| ceilings::multiply_and_add(target))?;
    machine.memory_gb_per_s = memory_ceiling(&comm, &cpu, target)?;
    if comm.rank() == 0 {
        let [flops, bytes] =
            [machine.fma_gflops, machine.memory_gb_per_s].map(|c| c.one_thread * 1e9);
        machine.efficiency = kernels::efficiency(isa, flops, bytes)?;
    }
    for (is_near, figures) in
        [(true, &mut machine.within_node), (false, &mut machine.between_nodes)]
    {
        let peer =
            (1..comm.size()).find(|&peer| (comm.node_of(peer) == comm.node_of(0)) == is_near);
        *figures = peer.map_or(Ok(*figures), |peer| link(&comm, peer))?;
    }
    Ok((machine, matches!(comm, HostComm::Solo(_))))
}

fn memory_ceiling(comm: &HostComm, cpu: &Cpu, target: Target) -> Result<Ceiling> {
    // A node's first rank also reads on its own.
    let sharers = if comm.local_rank() == 0 { 1 } else { comm.local_size() };
    let pieces = (READ_VALUES / PIECE_VALUES / sharers).max(2 * cpu.threads());
    let (values, next) = (vec![1.0_f32; PIECE_VALUES].repeat(pieces), AtomicUsize::new(0));
    ceiling(comm, cpu, |round| {
        let piece = next.fetch_add(1, Ordering::Relaxed) % pieces;
        ceilings::read(target, &values[piece * PIECE_VALUES..][..PIECE_VALUES], round % 2 == 1)
    })
}

/// The best rate of `work`, which takes the round and returns how much it did, in billions a second.
fn ceiling(comm: &HostComm, cpu: &Cpu, work: impl Fn(usize) -> f64 + Sync) -> Result<Ceiling> {
    let best_on = |threads: usize| {
        (0..ROUNDS).try_fold(0.0, |best: f64, round| -> Result<f64> {
            comm.barrier()?;
            let (start, mut amounts) = (Instant::now(), vec![0.0; threads]);
            cpu.for_each_chunk(&mut amounts, 1, |_, amount| {
                while amount[0] == 0.0 || start.elapsed() < ROUND {
                    amount[0] += work(round);
                }
            });
            let amount = amounts.iter().sum::<f64>();
            let rate = if threads == 0 { 0.0 } else { amount / start.elapsed().as_secs_f64() };
            Ok(best.max(by_node(comm, rate / 1e9)?.into_iter().fold(f64::INFINITY, f64::min)))
        })
    };
    let one_thread = best_on((comm.local_rank() == 0).into())?;
    Ok(Ceiling { one_thread, all_threads: Some(best_on(cpu.threads())?) })
}

/// For each node, the sum of its ranks' values.
fn by_node(comm: &HostComm, value: f64) -> Result<Vec<f64>> {
    let mut sums = BTreeMap::new();
    for (rank, value) in all_gather_values(comm, &value)?.into_iter().enumerate() {
        *sums.entry(comm.node_of(rank)).or_default() += value;
    }
    Ok(sums.into_values().collect())
}

/// On rank 0, its link to `peer`, from all-gathers between the two.
fn link(comm: &HostComm, peer: usize) -> Result<Link> {
    let takes_part = [0, peer].contains(&comm.rank());
    let pair = comm.split(if takes_part { 0 } else { comm.rank() }, comm.rank())?;
    let seconds = |(bytes, times): (usize, usize)| -> Result<f64> {
        let mut whole = vec![0_u8; pair.size() * bytes];
        let swap = |time: usize| {
            // What a rank sends, it has just written.
            whole[pair.rank() * bytes..][..bytes].fill(time as u8);
            pair.barrier()?;
            let start = Instant::now();
            pair.all_gather(None, &mut whole[..], Counts::Equal)?;
            Ok(start.elapsed().as_secs_f64())
        };
        // The rank that leaves the barrier last finds the other's message on its way.
        let own = median((0..times).map(swap).collect::<Result<_>>()?);
        Ok(all_gather_values(&pair, &own)?.iter().sum::<f64>() / pair.size() as f64)
    };
    let (latency, long) = (seconds(SHORT_MESSAGES)?, seconds(LONG_MESSAGES)?);
    comm.barrier()?;
    let gb_per_s = LONG_MESSAGES.0 as f64 / (long - latency).max(long / 2.0) / 1e9;
    Ok(Link { latency_us: latency * 1e6, gb_per_s })
}
