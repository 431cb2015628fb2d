//! Time and bus bandwidth by size and transport.

use std::iter;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Design, Point, positive, words};
use crate::bench::launch::{Launch, Transport};
use crate::bench::row::{Row, Study};

/// The first three are those that a quick sweep has time for.
const COLLECTIVES: [&str; 5] = ["all_gather", "all_reduce", "sendrecv", "broadcast", "alltoall"];
/// One element for each of 64 ranks.
const LEAST_BYTES: usize = 256;
const FACTOR: usize = 4;

pub(super) fn points(design: &Design) -> Vec<Point> {
    let Design { testbed, args, .. } = design;
    let mut transports = testbed.transports();
    if args.comm.is_empty() && transports == [Transport::Shm] && testbed.has_mpi() {
        transports.push(Transport::Mpi);
    }
    // One command covers sizes that grow by a factor; any others need one each.
    let grown = iter::successors(Some(LEAST_BYTES), |size| Some(size * FACTOR));
    let commands: Vec<Vec<usize>> = match &args.sizes[..] {
        [] => vec![grown.take(args.quick_or(8, 10)).collect()],
        _ => design.sizes(&[], &[]).into_iter().map(|size| vec![size]).collect(),
    };

    let mut points = Vec::new();
    for name in &COLLECTIVES[..args.quick_or(3, COLLECTIVES.len())] {
        for &transport in &transports {
            for ranks in design.rank_counts(testbed.capacity(transport).max(2)) {
                let launch = Launch { transport, ranks };
                points.extend(commands.iter().map(|sizes| point(design, launch, name, sizes)));
            }
        }
    }
    points
}

fn point(design: &Design, launch: Launch, name: &str, sizes: &[usize]) -> Point {
    let blank = Row {
        study: Study::Collectives,
        case: name.into(),
        dtype: "f32".into(),
        unit: "GB/s".into(),
        ..design.testbed.row(launch, design.args.threads.iter().copied().min().unwrap_or(1))
    };
    let rows = sizes.iter().map(|&size| Row { size, ..blank.clone() }).collect();
    let (first, last, iters) = (sizes[0], sizes[sizes.len() - 1], design.args.quick_or(20, 30));
    let arguments = format!("collective {name} -b {first} -e {last} -f {FACTOR} -n {iters} -w 5");
    design.point(launch, rows, words(&arguments), 0.3 + last as f64 * 4e-8, read)
}

fn read(row: &mut Row, index: usize, objects: &[Value]) -> Result<()> {
    let object = objects.get(index).context("it printed too few sizes")?;
    // A size is rounded down to whole elements for each rank.
    row.size = object["size"].as_u64().context("its result has no `size`")? as usize;
    row.seconds = Some(positive(object, "time_us")? / 1e6);
    row.rate = object["busbw"].as_f64();
    row.error = object["wrong"].as_f64();
    ensure!(row.error.is_none_or(|wrong| wrong == 0.0), "some elements were wrong");
    Ok(())
}
