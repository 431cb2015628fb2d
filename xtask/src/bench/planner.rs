//! What `headspan plan` adds to the points before they run: ceilings and predicted times.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::binary::PROBE_LIMIT;
use super::child;
use super::grouping::groups;
use super::launch::{Launch, Testbed, Transport};
use super::row::{Row, Study};
use super::studies::Point;

const HERE: Launch = Launch { transport: Transport::Shm, ranks: 1 };

/// Leaves a description of the machine in `out` for each transport. A sweep is worth running
/// without one, so a failure is only a warning. `plan` cannot measure GPUs.
pub(super) fn annotate(testbed: &Testbed, points: &mut [Point], out: &Path) {
    let wanted = |point: &&mut Point| point.rows[0].study != Study::Collectives;
    let points = points.iter_mut().filter(wanted).filter(|_| !testbed.on_gpus());
    for (_, mut points) in groups(points, |point| point.launch.transport) {
        if let Err(error) = annotate_transport(testbed, &mut points, out) {
            eprintln!("warning: some ceilings or predictions are missing: {error:#}");
        }
    }
}

fn annotate_transport(testbed: &Testbed, points: &mut [&mut Point], out: &Path) -> Result<()> {
    // The most ranks reach the most nodes, and the link between them.
    let fitting = points.iter().filter(|point| !point.rows[0].oversubscribed);
    let widest = fitting.map(|point| point.launch).max_by_key(|launch| launch.ranks);
    let Some(widest) = widest else { return Ok(()) };
    let is_emulated = widest.transport == Transport::Emulated;
    let name = if is_emulated { "emulated" } else { widest.transport.comm() };
    let file = std::path::absolute(out.join(format!("machine-{name}.json")))?;

    eprintln!("Measuring the machine for {name}");
    let mut measure = testbed.headspan(widest);
    measure.args(["plan", "--measure", "--json", "--save"]).arg(&file);
    let machine = child::objects(&mut measure, PROBE_LIMIT).context("`plan --measure` failed")?;
    for point in points.iter_mut() {
        if point.rows[0].study == Study::Kernels {
            point.rows.iter_mut().for_each(|row| row.ceiling = ceiling(&machine[0], row));
        } else {
            point.use_machine(&file);
        }
    }
    points.iter_mut().try_for_each(|point| predict(testbed, point, &file))
}

fn ceiling(machine: &Value, row: &Row) -> Option<f64> {
    let figures = &machine[if row.case == "decode" { "memory_gb_per_s" } else { "fma_gflops" }];
    let all = figures["all_threads"].as_f64().unwrap_or(f64::INFINITY);
    let ceiling = all.min(figures["one_thread"].as_f64()? * row.threads as f64);
    // A vector holds half as many f64 as f32.
    Some(if row.dtype == "f64" { ceiling / 2.0 } else { ceiling })
}

fn predict(testbed: &Testbed, point: &mut Point, machine: &Path) -> Result<()> {
    let Row { ranks, threads, oversubscribed, .. } = point.rows[0];
    if point.work.is_empty() || oversubscribed {
        return Ok(());
    }
    let mut plan = testbed.headspan(HERE);
    plan.arg("plan").args(&point.work).arg("--machine").arg(machine);
    plan.args([format!("--ranks={ranks}"), format!("--threads={threads}"), "--json".into()]);
    let predictions = child::objects(&mut plan, PROBE_LIMIT).context("`plan` failed")?;

    let decode = point.work.iter().find_map(|word| word.strip_prefix("--decode=")?.parse().ok());
    for row in &mut point.rows {
        let found = predictions.iter().find(|prediction| {
            let is_chosen = match &*row.strategy {
                "" | "auto" => prediction["auto"] == true,
                strategy => prediction["strategy"] == strategy,
            };
            is_chosen && prediction["ranks"] == ranks && prediction["algorithm"] == row.algorithm
        });
        let (field, steps) = match &*row.case {
            "prefill" => ("prefill_seconds", 1.0),
            "decode" => ("decode_seconds", decode.unwrap_or(1.0)),
            _ => ("seconds", 1.0),
        };
        row.predicted_seconds = found.and_then(|found| Some(found[field].as_f64()? / steps));
    }
    Ok(())
}
