//! `bench collective`: a stand-in for nccl-tests.

mod args;
mod table;

use anyhow::{Result, ensure};
use headspan_comm::{Comm, Op};
use headspan_engine::launch::{self, GpuComm, Rank, Ranks};
use headspan_tools::collective_bench::{Measurement, Row, Summary, Sweep};
use serde_json::json;

pub(crate) use self::args::CollectiveArgs;
use crate::{exit, output};

/// nccl-tests lets the average fall this far short of `NCCL_TESTS_MIN_BW`.
const MIN_BW_SLACK: f64 = 0.9;

pub(crate) fn run(args: CollectiveArgs) -> Result<()> {
    let (options, sweep, json) = (args.compute.options()?, args.sweep()?, args.json);
    let floor = args::minimum_bandwidth()?.map(|minimum| MIN_BW_SLACK * minimum);
    let collective = sweep.collective;
    let Some(summary) = Ranks::run(&options, move |rank| measure(&rank, sweep.clone(), json))?
    else {
        return Ok(());
    };
    let fast_enough = floor.map(|floor| summary.mean_busbw >= floor);
    let printed =
        if json { Ok(()) } else { output::text(table::closing(collective, &summary, fast_enough)) };
    ensure!(summary.failures == 0, "{collective} gave wrong results");
    ensure!(
        fast_enough != Some(false),
        "the average bus bandwidth, {} GB/s, is below {MIN_BW_SLACK} times NCCL_TESTS_MIN_BW",
        table::significant(summary.mean_busbw)
    );
    printed
}

fn measure(rank: &Rank, mut sweep: Sweep, json: bool) -> Result<Summary> {
    let Rank { comm, cpu, gpu, .. } = rank;
    launch::agree(comm, &args::facts(&sweep))?;
    if let Some(root) =
        sweep.root.filter(|&root| sweep.collective.has_root() && root >= comm.size())
    {
        return Err(exit::usage(format!("--root {root} is not one of the {} ranks", comm.size())));
    }
    fit_in_memory(rank, &mut sweep)?;
    let place = table::rank(comm.rank(), std::process::id(), &launch::host_name(), gpu.as_ref());
    let places = launch::all_gather_text(comm, &place)?;
    if comm.rank() == 0 && !json {
        output::text(table::opening(&sweep, rank.transport(), &places))?;
    }
    let mut nodes = [u64::from(comm.local_rank() == 0)];
    comm.all_reduce(None, &mut nodes[..], Op::Sum)?;
    let report = |row: &Row| match (comm.rank(), json) {
        (0, true) => output::json(&object(&sweep, rank, nodes[0], row)),
        (0, false) => output::line(table::row(sweep.collective, row)),
        _ => Ok(()),
    };
    match gpu {
        Some(gpu) => sweep.run(&gpu.comm, &gpu.device, report),
        None => sweep.run(comm, cpu, report),
    }
}

/// Cuts the largest size to a third of a rank's memory: two buffers, and the transport's own.
fn fit_in_memory(Rank { comm, gpu, .. }: &Rank, sweep: &mut Sweep) -> Result<()> {
    let available = launch::node_memory(comm).unwrap_or(u64::MAX);
    let on_host = available / comm.local_size() as u64;
    let room = match gpu {
        Some(gpu) if matches!(gpu.comm, GpuComm::Nccl(_)) => gpu.memory_share()? as u64,
        Some(gpu) => on_host.min(gpu.memory_share()? as u64),
        None => on_host,
    };
    let mut most = [room / 3];
    comm.all_reduce(None, &mut most[..], Op::Min)?;
    let most = usize::try_from(most[0]).unwrap_or(usize::MAX);
    ensure!(
        sweep.min_bytes <= most,
        "--minbytes {} does not fit in memory, which allows {most} bytes",
        sweep.min_bytes
    );
    if sweep.max_bytes > most {
        sweep.max_bytes = most;
        if comm.rank() == 0 {
            output::warn(format_args!("--maxbytes is cut to {most} to fit in memory"));
        }
    }
    Ok(())
}

/// The top level has the figures out of place, and the wrong elements of both forms.
fn object(sweep: &Sweep, rank: &Rank, nodes: u64, row: &Row) -> serde_json::Value {
    let Row { out_of_place, in_place, .. } = row;
    let microseconds = |measurement: &Measurement| measurement.seconds * 1e6;
    json!({
        "collective": sweep.collective.name(),
        "comm": rank.transport(),
        "ranks": rank.comm.size(),
        "nodes": nodes,
        "size": row.size,
        "count": row.count,
        "type": args::name_of(&args::TYPES, row.dtype),
        "redop": row.op.map(|op| args::name_of(&args::OPS, op)),
        "root": row.root,
        "time_us": microseconds(out_of_place),
        "algbw": out_of_place.algbw,
        "busbw": out_of_place.busbw,
        "wrong": out_of_place.wrong.map(|wrong| wrong + in_place.wrong.unwrap_or(0)),
        "in_place": {
            "time_us": microseconds(in_place),
            "algbw": in_place.algbw,
            "busbw": in_place.busbw,
            "wrong": in_place.wrong,
        },
    })
}
