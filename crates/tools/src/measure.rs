//! Describing the machine that the ranks of a launch run on.

mod ceilings;
mod error;
mod kernels;
mod rates;
mod rounds;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use headspan_comm::{Comm, Counts};
use headspan_parallel::cost::{Link, Machine, Node};
use headspan_simd::Target;
use headspan_tensor::Cpu;

use headspan_launch::auto::this_host;
use headspan_launch::{
    DeviceKind, HostComm, LaunchOptions, Rank, Ranks, agree, all_gather_values, processor_name,
};

pub use self::error::MeasureError;
use self::error::Result;
use self::rates::{Rates, by_node, least};
use self::rounds::median;

/// What a node reads, far more than its caches hold, and what a thread reads at a time.
const READ_VALUES: usize = 128 << 20;
const PIECE_VALUES: usize = 2 << 20;
/// The bytes that each of two ranks gives, and how often: few, and as many as a step of prefill.
const SHORT_MESSAGES: (usize, usize) = (64, 200);
const LONG_MESSAGES: (usize, usize) = (2 << 20, 9);

/// Nodes whose speeds and memories are all closer than this are described as equal.
const NOISE: f64 = 1.15;

/// What [`measure`] found.
#[derive(Debug, Clone)]
pub struct Measured {
    /// The description.
    pub machine: Machine,
    /// The least part of a CPU's time that any rank's threads got while all of them multiplied. It
    /// is near 1 on an idle machine.
    pub cpu_share: f64,
}

/// Measures the nodes of a launch, its links and the kernels, in a few seconds. Only the process of
/// rank 0 gets the result.
///
/// A node's cores are the threads of its ranks. The ceilings are the slowest node's, and a link that
/// no two ranks have keeps its default.
pub fn measure(options: &LaunchOptions) -> Result<Option<Measured>> {
    if options.device != DeviceKind::Cpu {
        return Err(MeasureError::Gpu);
    }
    let Some((mut measured, is_solo)) = Ranks::run(options, describe)? else { return Ok(None) };
    if is_solo {
        let mut pair = options.clone();
        (pair.ranks, pair.threads) = (Some(2), Some(1));
        let within_node = Ranks::run(&pair, |rank| link(&rank.comm, 1))?;
        measured.machine.within_node = within_node.unwrap_or(measured.machine.within_node);
    }
    Ok(Some(measured))
}

/// The result, which is whole on rank 0, and whether that is a rank without a transport.
fn describe(Rank { comm, cpu, isa, .. }: Rank) -> Result<(Measured, bool)> {
    agree(&comm, &[("the command", "plan --measure".into())])?;
    let (mut machine, target) = (this_host(), Target::new(isa)?);
    let threads = by_node(&comm, cpu.threads() as f64)?;
    machine.name =
        format!("{} with {isa}, over {}", processor_name(), comm.name().replace("solo", "shm"));
    machine.nodes = threads.len();
    machine.cores = least(&threads) as usize;
    machine.rank_processes = comm.name() == "mpi";

    let fma = Rates::of(&comm, &cpu, |_| ceilings::multiply_and_add(target))?;
    let reads = memory_rates(&comm, &cpu, target)?;
    (machine.fma_gflops, machine.memory_gb_per_s) = (fma.ceiling(), reads.ceiling());
    let own_gb = machine.memory_gb.filter(|_| comm.local_rank() == 0).unwrap_or(0.0);
    machine.each_node =
        unequal_nodes(&fma.all_threads, &reads.all_threads, &by_node(&comm, own_gb)?);
    if comm.rank() == 0 {
        let [flops, bytes] = [&fma, &reads].map(|rates| rates.one_thread[0] * 1e9);
        machine.efficiency = kernels::efficiency(isa, flops, bytes)?;
    }
    for (is_near, figures) in
        [(true, &mut machine.within_node), (false, &mut machine.between_nodes)]
    {
        let peer =
            (1..comm.size()).find(|&peer| (comm.node_of(peer) == comm.node_of(0)) == is_near);
        *figures = peer.map_or(Ok(*figures), |peer| link(&comm, peer))?;
    }
    let cpu_share = least(&all_gather_values(&comm, &fma.cpu_share)?);
    Ok((Measured { machine, cpu_share }, matches!(comm, HostComm::Solo(_))))
}

/// Each node beside the slowest, unless they are alike. A memory of zero is unknown.
fn unequal_nodes(fma: &[f64], reads: &[f64], memories_gb: &[f64]) -> Vec<Node> {
    let speed = |node: usize| (fma[node] / least(fma) * reads[node] / least(reads)).sqrt();
    let speeds = Vec::from_iter((0..fma.len()).map(speed));
    let are_alike = |values: &[f64]| values.iter().all(|&value| value <= least(values) * NOISE);
    if are_alike(&speeds) && are_alike(memories_gb) {
        return Vec::new();
    }
    let node = |(speed, &gb): (f64, &f64)| {
        let mut node = Node::default();
        (node.speed, node.memory_gb) = (speed, (gb > 0.0).then_some(gb));
        node
    };
    speeds.into_iter().zip(memories_gb).map(node).collect()
}

fn memory_rates(comm: &HostComm, cpu: &Cpu, target: Target) -> Result<Rates> {
    // A node's first rank also reads on its own.
    let sharers = if comm.local_rank() == 0 { 1 } else { comm.local_size() };
    let pieces = (READ_VALUES / PIECE_VALUES / sharers).max(2 * cpu.threads());
    let (values, next) = (vec![1.0_f32; PIECE_VALUES].repeat(pieces), AtomicUsize::new(0));
    Rates::of(comm, cpu, |round| {
        let piece = next.fetch_add(1, Ordering::Relaxed) % pieces;
        ceilings::read(target, &values[piece * PIECE_VALUES..][..PIECE_VALUES], round % 2 == 1)
    })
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

#[cfg(test)]
mod tests {
    use super::unequal_nodes;

    #[test]
    fn nodes_are_listed_only_if_they_differ() {
        assert_eq!(unequal_nodes(&[100.0, 105.0], &[20.0, 19.0], &[16.0, 15.0]), []);
        let nodes = unequal_nodes(&[100.0, 400.0], &[20.0, 20.0], &[0.0, 0.0]);
        assert_eq!([nodes[0].speed, nodes[1].speed], [1.0, 2.0]);
        assert_eq!(unequal_nodes(&[1.0; 2], &[1.0; 2], &[8.0, 32.0])[1].memory_gb, Some(32.0));
    }
}
