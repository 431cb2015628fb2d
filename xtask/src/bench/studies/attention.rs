//! Strong and weak scaling of `rows` on one head in f64.

use super::{Design, Point, given_or, read_attention, words};
use crate::bench::launch::{Launch, Transport};
use crate::bench::row::{FLASH, Row, Study, Varies};

const HEAD_DIM: usize = 64;
/// Even a small machine goes this far, to show what more ranks than cores cost.
const LEAST_REACH: usize = 4;

pub(super) fn points(design: &Design) -> Vec<Point> {
    let Design { testbed, args, .. } = design;
    let mut layouts = Vec::new();
    for transport in testbed.transports() {
        let whole = Launch { transport: transport.for_one_rank(), ranks: 1 };
        let reach =
            if testbed.on_gpus() { 1 } else { testbed.cores_per_rank(whole).max(LEAST_REACH) };
        let mut threads = given_or(&args.threads, design.doublings(reach));
        let least = threads.pop_first().unwrap_or(1);
        let most = match transport {
            Transport::Emulated => testbed.capacity(transport),
            _ => testbed.capacity(transport).max(LEAST_REACH),
        };
        layouts.push((Launch { transport, ranks: 1 }, least, None));
        for ranks in design.rank_counts(most) {
            layouts.push((Launch { transport, ranks }, least, Some(Varies::Ranks)));
        }
        layouts.extend(threads.first().map(|_| (whole, least, None)));
        layouts.extend(threads.into_iter().map(|threads| (whole, threads, Some(Varies::Threads))));
    }
    let least = layouts[0].1;

    let mut points = Vec::new();
    for case in ["strong", "weak"] {
        for size in design.sizes(&[64, 256, 1024, 4096], &[64, 128, 256, 512, 1024, 2048, 4096]) {
            for &(launch, threads, varies) in &layouts {
                let row = Row {
                    study: Study::Attention,
                    case: case.into(),
                    varies,
                    strategy: "rows".into(),
                    algorithm: FLASH.into(),
                    dtype: if testbed.on_gpus() { "bf16" } else { "f64" }.into(),
                    size,
                    unit: "GFLOP/s".into(),
                    ..testbed.row(launch, threads)
                };
                let grown = size.saturating_mul(launch.ranks).saturating_mul(threads) / least;
                points.push(point(design, launch, row, if case == "weak" { grown } else { size }));
            }
        }
    }
    points
}

fn point(design: &Design, launch: Launch, row: Row, queries: usize) -> Point {
    let Row { size, ref dtype, .. } = row;
    // A core does about 50 GFLOP/s, and the iterations should fill a fraction of a second.
    let each = (4 * HEAD_DIM) as f64 * size as f64 * size as f64 / 50e9;
    let iters = (design.args.quick_or(0.05, 0.5) / each).clamp(3.0, 300.0).round();
    let work = words(&format!(
        "attention --heads=1 --head-dim={HEAD_DIM} --queries={queries} --keys={size} \
         --dtype={dtype}"
    ));
    let arguments = [work.clone(), words(&format!("--parallel-strategy=rows --iters={iters}"))];
    let guess = 0.05 + each * iters;
    Point { work, ..design.point(launch, vec![row], arguments.concat(), guess, read_attention) }
}
