//! How the ranks of a point are started, and where they land.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::{env, iter};

use anyhow::Result;

use super::args::{Args, Comm};
use super::binary::{Diagnosis, PROBE_LIMIT, Rank};
use super::child;
use super::grouping::groups;
use super::network::Network;
use super::row::Row;
use crate::process::Run;
use crate::tools::Tools;

/// Without these Open MPI refuses a container's root user, and more ranks than cores.
const OPEN_MPI: [(&str, &str); 4] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Transport {
    Shm,
    Mpi,
    Nccl,
    /// MPI over TCP, between emulated hosts.
    Emulated,
}

impl Transport {
    pub(super) fn comm(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Mpi | Self::Emulated => "mpi",
            Self::Nccl => "nccl",
        }
    }

    /// Where one rank can have a whole machine, of which an emulated host is only a part.
    pub(super) fn for_one_rank(self) -> Self {
        if self == Self::Emulated { Self::Shm } else { self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Launch {
    pub(super) transport: Transport,
    pub(super) ranks: usize,
}

/// The binary, and the machines that it can be started on.
pub(super) struct Testbed<'a> {
    pub(super) tools: &'a Tools,
    args: &'a Args,
    binary: PathBuf,
    revision: String,
    local: Diagnosis,
    network: Option<Network>,
    /// The name of each CPU or GPU of a node.
    processors: Vec<String>,
    placements: RefCell<HashMap<Launch, Vec<Rank>>>,
}

impl<'a> Testbed<'a> {
    pub(super) fn new(tools: &'a Tools, args: &'a Args, binary: PathBuf) -> Result<Self> {
        let local = Diagnosis::from(tools.command(&binary).arg("doctor"))?;
        let network = args.hosts.map(|hosts| Network::new(tools, &local, hosts.into(), args.rate));
        let described = || tools.command("git").args(["describe", "--always", "--dirty"]).read();
        let revision = match args.binary.headspan {
            Some(_) => args.revision.clone(),
            None => described().map_or("unknown".into(), |text| text.trim().into()),
        };
        let mut testbed = Self {
            tools,
            args,
            binary,
            revision,
            local,
            network: network.transpose()?,
            processors: Vec::new(),
            placements: RefCell::default(),
        };
        testbed.processors = testbed.find_processors();
        Ok(testbed)
    }

    /// Asks through the launcher, since a login node need not resemble the others.
    fn find_processors(&self) -> Vec<String> {
        let transport = if self.args.launcher.is_some() { Transport::Mpi } else { Transport::Shm };
        let ask = |program: &str, arguments: &[&str]| {
            let mut command = self.start(Launch { transport, ranks: 1 }, program);
            child::output(command.args(arguments).env("LC_ALL", "C"), PROBE_LIMIT)
                .unwrap_or_default()
        };
        let names = if self.on_gpus() {
            ask("nvidia-smi", &["--query-gpu=name", "--format=csv,noheader"])
        } else if cfg!(target_os = "macos") {
            ask("sysctl", &["-n", "machdep.cpu.brand_string"])
        } else {
            let facts = ask("lscpu", &[]);
            facts.lines().find_map(|line| line.strip_prefix("Model name:")).unwrap_or("").into()
        };
        names.lines().map(|name| name.trim().to_owned()).collect()
    }

    pub(super) fn on_gpus(&self) -> bool {
        self.args.device == "cuda"
    }

    /// The transports that were asked for, or the one that the other options imply.
    pub(super) fn transports(&self) -> Vec<Transport> {
        let asked = self.args.comm.iter().map(|comm| match comm {
            Comm::Shm => Transport::Shm,
            Comm::Mpi => Transport::Mpi,
            Comm::Nccl => Transport::Nccl,
        });
        let all: Vec<_> = asked.chain(self.network.as_ref().map(|_| Transport::Emulated)).collect();
        match (all.is_empty(), &self.args.launcher) {
            (false, _) => all,
            (true, Some(_)) => vec![Transport::Mpi],
            (true, None) => vec![Transport::Shm],
        }
    }

    pub(super) fn has_mpi(&self) -> bool {
        self.local.mpi.is_some() && self.tools.finds(&["mpirun"])
    }

    pub(super) fn is_launched(&self, transport: Transport) -> bool {
        match transport {
            Transport::Shm => false,
            Transport::Nccl => self.args.launcher.is_some(),
            Transport::Mpi | Transport::Emulated => true,
        }
    }

    /// `program`, under the launcher if the transport has one.
    pub(super) fn start(&self, launch: Launch, program: impl AsRef<OsStr>) -> Command {
        let mut command = if self.is_launched(launch.transport) {
            let mut launcher = self.launcher(launch);
            launcher.arg(program);
            launcher
        } else {
            self.tools.command(program)
        };
        // A host file or a model's folder may be named relative to here.
        command.current_dir(env::current_dir().unwrap_or_else(|_| ".".into()));
        command
    }

    fn launcher(&self, Launch { transport, ranks }: Launch) -> Command {
        if let (Transport::Emulated, Some(network)) = (transport, &self.network) {
            return network.mpirun(self.tools, ranks);
        }
        let given = self.args.launcher.as_ref().and_then(|words| words.0.split_first());
        let mut command = self.tools.command(given.map_or("mpirun", |(program, _)| program));
        match given {
            Some((_, options)) => command.args(options),
            None => command.args(["--bind-to", "none"]).envs(OPEN_MPI),
        };
        command.args(["-n", &ranks.to_string()]);
        command
    }

    /// `headspan` alone, with no options for ranks.
    pub(super) fn headspan(&self, launch: Launch) -> Command {
        self.start(launch, &self.binary)
    }

    /// The options that put a command on the ranks of `launch`.
    pub(super) fn options(&self, launch: Launch) -> Vec<String> {
        let comm = format!("--comm={}", launch.transport.comm());
        let ranks = format!("--ranks={}", launch.ranks);
        let ranks = (!self.is_launched(launch.transport)).then_some(ranks);
        iter::once(comm).chain(ranks).collect()
    }

    /// Where `doctor` finds the ranks. If it cannot start them, the point will fail and say why.
    fn placement(&self, launch: Launch) -> Vec<Rank> {
        let here = || vec![self.local.ranks[0].clone(); launch.ranks];
        if !self.is_launched(launch.transport) {
            return here();
        }
        let ask = || Diagnosis::from(self.headspan(launch).arg("doctor"));
        let mut known = self.placements.borrow_mut();
        known.entry(launch).or_insert_with(|| ask().map_or_else(|_| here(), |it| it.ranks)).clone()
    }

    /// The whole cores that each rank can have to itself, which may be none.
    pub(super) fn cores_per_rank(&self, launch: Launch) -> usize {
        let ranks = self.placement(launch);
        let share = |ranks: &[&Rank]| {
            let cores: BTreeSet<_> = ranks.iter().flat_map(|rank| &rank.cores.allowed).collect();
            let quota = ranks[0].cores.quota.map_or(usize::MAX, |quota| (quota as usize).max(1));
            cores.len().min(quota) / ranks.len()
        };
        let mut sharers: Vec<_> =
            groups(&ranks, |rank| rank.node).into_iter().map(|(_, node)| node).collect();
        if launch.transport == Transport::Emulated {
            sharers.push(ranks.iter().collect());
        }
        sharers.iter().map(|ranks| share(ranks)).min().unwrap_or(0)
    }

    /// The most ranks that are worth starting, unless the user says otherwise.
    pub(super) fn capacity(&self, transport: Transport) -> usize {
        match (transport, self.args.hosts) {
            (Transport::Emulated, Some(hosts)) => hosts.into(),
            _ if self.on_gpus() => self.processors.len().max(1),
            _ => self.cores_per_rank(Launch { transport: Transport::Shm, ranks: 1 }),
        }
    }

    /// A row that says where it runs, and nothing else yet.
    pub(super) fn row(&self, launch: Launch, threads: usize) -> Row {
        let ranks = self.placement(launch);
        let nodes = groups(&ranks, |rank| rank.node);
        let network = self.network.as_ref().filter(|_| launch.transport == Transport::Emulated);
        let hosts: Vec<_> = nodes.iter().map(|(_, node)| &*node[0].host).collect();
        let most_on_a_machine = match network {
            Some(_) => launch.ranks,
            None => nodes.iter().map(|(_, node)| node.len()).max().unwrap_or(0),
        };
        let shares_a_gpu = self.on_gpus() && most_on_a_machine > self.processors.len();
        Row {
            revision: self.revision.clone(),
            host: network.map_or_else(|| hosts.join(" "), |_| self.local.ranks[0].host.clone()),
            processor: self.processors.first().map_or("unknown", |name| name).into(),
            device: self.args.device.clone(),
            isa: if self.on_gpus() { String::new() } else { ranks[0].isa.clone() },
            program: "headspan".into(),
            transport: launch.transport.comm().into(),
            emulated_link: network.map_or(String::new(), |network| network.rate.to_string()),
            hosts: nodes.len(),
            ranks: launch.ranks,
            threads,
            oversubscribed: threads > self.cores_per_rank(launch) || shares_a_gpu,
            batch: 1,
            ..Row::default()
        }
    }
}
