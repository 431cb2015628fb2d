//! Several hosts on one machine: network namespaces, each with its own name and cores, joined
//! through a switch by links of a limited rate.
//!
//! The namespaces have no names, and nothing is added to the machine's own network. Each lives as
//! long as a process that reads a pipe from this one, so the kernel removes it however we end.

use std::fmt::{self, Write};
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::binary::Diagnosis;
use crate::process::Run;
use crate::tools::{Tools, entries};

const SUBNET: &str = "10.77.0";
pub(super) const MOST_HOSTS: i64 = 64;

/// An idle link lets this much time's worth of bytes through at once, where a real one would not.
/// Less would make the rate depend on how promptly timers fire.
const BURST_SECONDS: f64 = 250e-6;
const LEAST_BURST_BYTES: u64 = 8192;
/// The largest packet that Linux hands to a device.
const LARGEST_PACKET: u64 = 65536;

/// The speed of a link in each direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rate {
    bits_per_second: f64,
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_lowercase();
        let in_unit = |(unit, scale)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * scale);
        let rate = [("mbit", 1e6), ("gbit", 1e9)].into_iter().find_map(in_unit);
        let rate = rate.filter(|rate| (1e6..=1e12).contains(rate));
        let rate = rate.ok_or("expected a rate from 1mbit to 1000gbit, such as 2.5gbit")?;
        Ok(Self { bits_per_second: rate })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bits_per_second {
            rate @ 1e9.. => write!(f, "{} Gbit/s", rate / 1e9),
            rate => write!(f, "{} Mbit/s", rate / 1e6),
        }
    }
}

pub(super) struct Network {
    /// `mpirun` runs here, so that every host is remote to it.
    switch: Namespace,
    hosts: Vec<Namespace>,
    /// Holds the agent, and Open MPI's own files.
    folder: TempDir,
    pub(super) rate: Rate,
    /// Whether there were fewer cores than hosts.
    pub(super) shares_cores: bool,
}

impl Network {
    /// Divides the cores that `machine` found evenly among `count` hosts.
    pub(super) fn new(
        tools: &Tools,
        machine: &Diagnosis,
        count: usize,
        rate: Rate,
    ) -> Result<Self> {
        ensure!(machine.mpi.is_some(), "emulated hosts need a headspan that was built with MPI");
        for program in ["unshare", "nsenter", "taskset", "ip", "tc", "mpirun"] {
            ensure!(tools.finds(&[program]), "emulated hosts need `{program}` on the PATH");
        }
        let switch = Namespace::new("switch")?;
        switch.run("ip link add bridge0 up type bridge")?;
        switch.run(&format!("ip address add {SUBNET}.254/24 dev bridge0"))?;

        let cores = &machine.ranks[0].cores.allowed;
        let mut agent = String::from("#!/bin/sh\nhost=$1\nshift\ncase $host in\n");
        let mut hosts = Vec::new();
        for index in 0..count {
            let host = Namespace::new(&format!("host{index}"))?;
            connect(&switch, &host, index, rate)?;
            writeln!(
                agent,
                "{}) exec nsenter --target {} --net --uts taskset -c {} sh -c \"$*\" ;;",
                address(index),
                host.holder.id(),
                cores_of(index, count, cores)
            )?;
            hosts.push(host);
        }
        let folder = tempfile::Builder::new().prefix("headspan-hosts").tempdir()?;
        let network = Self { switch, hosts, folder, rate, shares_cores: cores.len() < count };
        fs::write(network.agent(), agent + "esac\nexit 1\n")?;
        fs::set_permissions(network.agent(), fs::Permissions::from_mode(0o700))?;
        Ok(network)
    }

    /// What Open MPI calls in place of `ssh`.
    fn agent(&self) -> PathBuf {
        self.folder.path().join("enter-host")
    }

    /// An `mpirun` that lacks only its program, with neighbouring ranks on the same host.
    pub(super) fn mpirun(&self, tools: &Tools, ranks: usize) -> Command {
        let count = self.hosts.len().min(ranks);
        let slots = |index| ranks / count + usize::from(index < ranks % count);
        let hosts: Vec<_> =
            (0..count).map(|index| format!("{}:{}", address(index), slots(index))).collect();
        let mut command = tools.command("nsenter");
        self.switch.enter(&mut command);
        // Inside these namespaces we are always root.
        command.args(["mpirun", "--allow-run-as-root", "--bind-to", "none"]);
        command.args(["--mca", "pml", "ob1", "--mca", "btl", "tcp,vader,self"]);
        command.args(["--mca", "plm_rsh_agent"]).arg(self.agent());
        command.args(["-H", &hosts.join(","), "-n", &ranks.to_string()]);
        command.env("TMPDIR", self.folder.path());
        command
    }
}

fn address(host: usize) -> String {
    format!("{SUBNET}.{}", host + 1)
}

/// The cores of a host, as `taskset` lists them. Hosts share only where there are too few.
fn cores_of(host: usize, hosts: usize, cores: &[usize]) -> String {
    let each = (cores.len() / hosts).max(1);
    let own = cores.iter().cycle().skip(host * each).take(each);
    own.map(usize::to_string).collect::<Vec<_>>().join(",")
}

fn connect(switch: &Namespace, host: &Namespace, index: usize, rate: Rate) -> Result<()> {
    let (port, bits) = (format!("port{index}"), rate.bits_per_second);
    let burst = ((bits / 8.0 * BURST_SECONDS) as u64).max(LEAST_BURST_BYTES);
    let id = host.holder.id();
    switch.run(&format!("ip link add {port} type veth peer name eth0 netns {id}"))?;
    switch.run(&format!("ip link set {port} master bridge0 up"))?;
    host.run(&format!("ip address add {}/24 dev eth0", address(index)))?;
    // A packet larger than the burst would be cut up in software, on a core that should compute.
    host.run(&format!("ip link set eth0 gso_max_size {} up", (burst / 2).min(LARGEST_PACKET)))?;
    let limit = format!("root tbf rate {bits:.0}bit burst {burst} latency 50ms");
    host.run(&format!("tc qdisc add dev eth0 {limit}"))?;
    switch.run(&format!("tc qdisc add dev {port} {limit}"))
}

/// A network and a host name.
struct Namespace {
    holder: Child,
}

impl Namespace {
    fn new(name: &str) -> Result<Self> {
        let script = "echo \"$0\" > /proc/sys/kernel/hostname && echo ready && exec cat";
        let mut holder = Command::new("unshare")
            .args(["--net", "--uts", "sh", "-c", script, name])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .context("cannot start unshare")?;
        let mut answer = String::new();
        BufReader::new(holder.stdout.take().context("no pipe")?).read_line(&mut answer)?;
        ensure!(
            answer == "ready\n",
            "cannot make a network namespace ({}): this needs root",
            holder.wait()?
        );
        let namespace = Self { holder };
        namespace.run("ip link set lo up")?;
        Ok(namespace)
    }

    fn enter(&self, nsenter: &mut Command) {
        nsenter.args(["--target", &self.holder.id().to_string(), "--net", "--uts"]);
    }

    fn run(&self, words: &str) -> Result<()> {
        let mut command = Command::new("nsenter");
        self.enter(&mut command);
        command.args(words.split(' ')).read().map(drop)
    }
}

/// Ends the holder, and any rank that outlived its `mpirun` and would keep the namespace alive.
impl Drop for Namespace {
    fn drop(&mut self) {
        let network_of = |id: &str| fs::read_link(format!("/proc/{id}/ns/net")).ok();
        let ours = network_of(&self.holder.id().to_string());
        if ours.is_some() && ours != network_of("self") {
            let names = entries("/proc".as_ref())
                .filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
            let inside = names.filter(|name| network_of(name) == ours);
            for id in inside.filter_map(|name| Pid::from_raw(name.parse().ok()?)) {
                let _ = kill_process(id, Signal::KILL);
            }
        }
        let _ = self.holder.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_read_with_their_unit() {
        let shown = |text: &str| text.parse::<Rate>().ok().map(|rate| rate.to_string());
        assert_eq!(shown("2.5Gbit").as_deref(), Some("2.5 Gbit/s"));
        assert_eq!(shown("100mbit").as_deref(), Some("100 Mbit/s"));
        for wrong in ["", "1", "gbit", "0gbit", "-1gbit", "nangbit", "infgbit", "1gbit burst 1"] {
            assert_eq!(shown(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn hosts_get_equal_cores_and_share_only_when_they_must() {
        let lists = |hosts, cores: &[usize]| -> Vec<_> {
            (0..hosts).map(|host| cores_of(host, hosts, cores)).collect()
        };
        assert_eq!(lists(2, &[0, 1, 4, 5, 6]), ["0,1", "4,5"]);
        assert_eq!(lists(3, &[2, 3]), ["2", "3", "2"]);
    }
}
