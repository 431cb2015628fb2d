//! Resolving the strategy `auto` for the ranks of a launch.

use headspan_comm::{Comm, Op};
use headspan_parallel::cost::{Machine, Placement, Workload};
use headspan_parallel::{Split, Strategy};

use crate::{Cores, DeviceKind, HostComm, LaunchOptions, Rank, available_memory};

/// The built-in description, with the cores and the memory that this process may use.
pub fn this_host() -> Machine {
    let (mut machine, cores) = (Machine::default(), Cores::of_this_thread());
    machine.name = "built-in figures".into();
    machine.cores = cores.share(&[&cores]);
    machine.memory_gb = available_memory().map(|bytes| bytes as f64 / 1e9);
    machine
}

/// `split` as rank 0 resolves it, from its description of the machine. All ranks call this together.
pub fn resolve(
    Rank { comm, cpu, .. }: &Rank,
    launch: &LaunchOptions,
    split: &Split,
    workload: &Workload,
) -> headspan_comm::Result<Split> {
    // What is chosen must fit the node with the least memory.
    let mut least_memory = [available_memory().unwrap_or(u64::MAX)];
    comm.all_reduce(None, &mut least_memory[..], Op::Min)?;
    let mut choice = [0_u8; 2];
    if comm.rank() == 0 {
        let is_gpu = launch.device == DeviceKind::Cuda;
        let threads = if is_gpu { 1 } else { cpu.threads() };
        let mut placement = Placement::new(comm.size(), comm.local_size(), threads);
        placement.processes = is_gpu || !matches!(comm, HostComm::Shm(_));
        let machine = match &launch.machine {
            Some(described) => Machine::clone(described),
            None if is_gpu => Machine::gpus(),
            None => {
                // A launcher may have bound this process to a part of its node.
                let mut machine = this_host();
                machine.cores = placement.node_ranks * placement.threads;
                machine.memory_gb = Some(least_memory[0] as f64 / 1e9);
                machine
            }
        };
        let Split { strategy, slow_link, .. } = workload.resolve(split, &machine, placement);
        tracing::debug!(%strategy, slow_link, "resolved {} for {placement:?}", split.strategy);
        let index = Strategy::ALL.iter().position(|&known| known == strategy);
        choice = [index.unwrap_or(0) as u8, slow_link.into()];
    }
    comm.broadcast(&mut choice[..], 0)?;
    let mut split = split.clone().with_slow_link(choice[1] == 1);
    split.strategy = Strategy::ALL[usize::from(choice[0])];
    Ok(split)
}
