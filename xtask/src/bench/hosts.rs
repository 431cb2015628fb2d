//! `cargo xtask hosts`: one `headspan` command on emulated hosts.

use std::env;
use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;

use super::binary::{BinaryArgs, Diagnosis};
use super::child;
use super::network::{MOST_HOSTS, Network, Rate};
use crate::tools::Tools;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    cargo xtask hosts --hosts 2 --rate 1gbit -- bench model --seq-len 4096 --decode 0")]
pub(crate) struct Args {
    /// Hosts to emulate; the cores are divided evenly among them
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(1..=MOST_HOSTS))]
    hosts: u8,
    /// The speed of each host's link, in each direction
    #[arg(long, default_value = "1gbit")]
    rate: Rate,
    /// Ranks in all [default: one on each host]
    #[arg(long, value_name = "N")]
    ranks: Option<NonZeroUsize>,
    #[command(flatten)]
    binary: BinaryArgs,
    /// What follows `headspan`
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(tools: &Tools, args: &Args) -> Result<()> {
    let binary = args.binary.find_or_build(tools)?;
    child::catch_interrupts()?;
    let machine = Diagnosis::from(tools.command(&binary).arg("doctor"))?;
    let hosts = usize::from(args.hosts);
    let network = Network::new(tools, &machine, hosts, args.rate)?;
    if network.shares_cores {
        eprintln!("warning: there are fewer cores than hosts, so some hosts share one");
    }
    let mut mpirun = network.mpirun(tools, args.ranks.map_or(hosts, usize::from));
    mpirun.arg(binary).args(&args.command).current_dir(env::current_dir()?);
    let status = child::status(&mut mpirun, Duration::MAX)?;
    ensure!(status.success(), "headspan failed on the emulated {} link ({status})", network.rate);
    Ok(())
}
