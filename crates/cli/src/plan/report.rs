//! The predictions of `plan`, and why one of them is best.

use anyhow::Result;
use headspan_engine::Algorithm;
use headspan_parallel::cost::{Ceiling, Cost, Link, MARGIN, Machine, Placement, Prediction};
use headspan_parallel::{Shares, Strategy};
use indicatif::DecimalBytes;
use serde_json::json;

use crate::output;

pub(super) struct Row {
    pub(super) algorithm: Algorithm,
    pub(super) prediction: Prediction,
    /// Whether `auto` takes this strategy, with this algorithm on these ranks.
    pub(super) is_auto: bool,
}

pub(super) struct Report<'a> {
    pub(super) machine: &'a Machine,
    /// In order of preference, so from the fewest ranks.
    pub(super) rows: Vec<Row>,
    pub(super) is_model: bool,
}

impl Report<'_> {
    pub(super) fn print_json(&self) -> Result<()> {
        let best = self.best();
        self.rows.iter().enumerate().try_for_each(|(index, row)| {
            let prediction @ Prediction { prefill, decode, placement, .. } = &row.prediction;
            let mut object = json!({
                "strategy": prediction.strategy.name(),
                "algorithm": row.algorithm.name(),
                "ranks": placement.ranks,
                "threads": placement.threads,
                "nodes": nodes(*placement),
                "grid": prediction.grid.to_string(),
                "seconds": prediction.seconds(),
                "communication_seconds": prefill.communication + decode.communication,
                "memory_bytes": prediction.process_bytes as u64,
                "node_memory_bytes": prediction.node_bytes as u64,
                "fits": prediction.fits,
                "auto": row.is_auto,
                "recommended": index == best,
            });
            if self.is_model {
                object["shares"] = json!(prediction.shares.as_ref().map(Shares::weights));
                object["prefill_seconds"] = json!(prefill.seconds());
                object["decode_seconds"] = json!(decode.seconds());
            }
            output::json(&object)
        })
    }

    pub(super) fn print(&self) -> Result<()> {
        output::line(describe(self.machine))?;
        let times = if self.is_model { "     prefill      decode" } else { "" };
        output::line(format_args!(
            "\nPredictions, not measurements:\n\
             ranks  threads  strategy    algorithm     {times}       total  communication      memory"
        ))?;
        let best = &self.rows[self.best()];
        for row in self.rows.iter().filter(|row| self.is_shown(row)) {
            let prediction @ Prediction { prefill, decode, placement, .. } = &row.prediction;
            let parts = [prefill, decode].map(|part| format!("{:>12}", time(part.seconds())));
            let notes = [
                (row.is_auto && placement.ranks > 1, "  auto"),
                (std::ptr::eq(row, best), "  recommended"),
                (!prediction.fits, "  does not fit"),
            ];
            output::line(format_args!(
                "{:>5}  {:>7}  {:<12}{:<14}{}{:>12}{:>14.0}%{:>12}{}",
                placement.ranks,
                placement.threads,
                label(prediction),
                row.algorithm,
                if self.is_model { parts.concat() } else { String::new() },
                time(prediction.seconds()),
                100.0 * (prefill.communication + decode.communication) / prediction.seconds(),
                DecimalBytes(prediction.process_bytes as u64).to_string(),
                notes.map(|(holds, note)| if holds { note } else { "" }).concat(),
            ))?;
        }
        output::line(format_args!("\n{}", recommendation(best)))?;
        self.reasons(best).iter().try_for_each(|reason| output::line(format_args!("- {reason}")))
    }

    fn best(&self) -> usize {
        Prediction::best(self.rows.iter().map(|row| &row.prediction)).unwrap_or(0)
    }

    /// One rank has nothing to split, and a grid of one row or column has a name of its own.
    fn is_shown(&self, Row { prediction, is_auto, .. }: &Row) -> bool {
        let is_repeat = prediction.placement.ranks == 1
            || (prediction.strategy == Strategy::Hybrid
                && prediction.grid.heads.min(prediction.grid.spans) == 1);
        *is_auto || !is_repeat
    }

    fn reasons(&self, Row { prediction: best, algorithm, .. }: &Row) -> Vec<String> {
        let mut reasons = Vec::new();
        if !best.fits {
            let needed = DecimalBytes(best.node_bytes as u64);
            reasons.push(format!("Nothing fits. This needs the least memory, {needed} on a node."));
        }
        let first = if self.is_model { "Prefill" } else { "Attention" };
        for (name, cost) in [(first, best.prefill), ("Decoding", best.decode)] {
            reasons
                .extend((cost.seconds() > 0.0).then(|| format!("{name} takes {}.", parts(cost))));
        }
        if best.slow_link && best.decode.seconds() > 0.0 {
            reasons.push(
                "The link is too slow to share the linear layers of decoding, so each span computes \
                 them whole."
                    .into(),
            );
        }

        let rivals =
            self.rows.iter().filter(|row| row.algorithm == *algorithm && self.is_shown(row));
        let rivals = rivals.map(|row| &row.prediction).filter(|&rival| rival != best);
        let ranks = best.placement.ranks;
        let fastest_on = |wanted: &dyn Fn(usize) -> bool| {
            let these = rivals.clone().filter(|rival| wanted(rival.placement.ranks));
            these.min_by(|a, b| a.seconds().total_cmp(&b.seconds()))
        };
        let nearest = [
            fastest_on(&|other| other == 1),
            fastest_on(&|other| other == ranks),
            fastest_on(&|other| other > ranks),
        ];
        reasons.extend(nearest.into_iter().flatten().map(|rival| why_not(rival, best)));
        reasons
    }
}

/// The machine in a few lines.
pub(super) fn describe(machine: &Machine) -> String {
    let ceiling = |Ceiling { one_thread, all_threads }, unit| {
        let all = all_threads.unwrap_or(f64::INFINITY).min(one_thread * machine.cores as f64);
        format!("{one_thread:.0} {unit} on one thread and {all:.0} on all")
    };
    let link = |Link { latency_us, gb_per_s }| format!("{latency_us:.1} µs and {gb_per_s:.3} GB/s");
    let memory = |gb: Option<f64>| gb.map_or(String::new(), |gb| format!(", {gb:.1} GB"));
    let mut text = format!(
        "Machine: {} (nodes: {}; each: {} cores{})\n  FMA: {}\n  reads: {}\n  within a node: {}",
        machine.name.escape_debug(),
        machine.nodes,
        machine.cores,
        memory(machine.memory_gb),
        ceiling(machine.fma_gflops, "GFLOP/s"),
        ceiling(machine.memory_gb_per_s, "GB/s"),
        link(machine.within_node),
    );
    if machine.nodes > 1 {
        text += &format!("\n  between nodes: {}", link(machine.between_nodes));
    }
    for index in 0..machine.each_node.len().min(machine.nodes) {
        let node = machine.node(index);
        text +=
            &format!("\n  node {index}: {:.2} times as fast{}", node.speed, memory(node.memory_gb));
    }
    text
}

fn recommendation(Row { prediction, algorithm, .. }: &Row) -> String {
    let Placement { ranks, node_ranks, threads, processes, .. } = prediction.placement;
    let mut options = format!("--threads {threads} --attention-algo {algorithm}");
    if ranks == 1 {
        return format!("Recommended: one rank\n  headspan ... {options}");
    }
    if let Some(shares) = &prediction.shares {
        let rounded = shares.weights().iter().map(|share| format!("{share:.3}"));
        options += &format!(" --shares {}", Vec::from_iter(rounded).join(","));
    }
    let launch = match processes {
        true => {
            format!("mpirun -np {ranks} --map-by ppr:{node_ranks}:node --bind-to none headspan ...")
        }
        false => format!("headspan ... --ranks {ranks}"),
    };
    let (label, strategy) = (label(prediction), prediction.strategy);
    format!(
        "Recommended: {label} on {ranks} ranks\n  {launch} --parallel-strategy {strategy} {options}"
    )
}

fn why_not(rival: &Prediction, best: &Prediction) -> String {
    let name = match rival.placement.ranks {
        1 => "One rank".into(),
        ranks => format!("On {ranks} ranks, {}", label(rival)),
    };
    let ratio = rival.seconds() / best.seconds();
    if !rival.fits {
        format!("{name} needs {} on a node, which has less.", DecimalBytes(rival.node_bytes as u64))
    } else if ratio <= 1.0 + MARGIN {
        format!(
            "{name} is within {:.0}%, so fewer ranks or one rank's bits decide.",
            100.0 * MARGIN
        )
    } else {
        format!("{name} takes {ratio:.2} times as long, {}.", parts(rival.prefill + rival.decode))
    }
}

/// A time, and what it is made of.
fn parts(cost: Cost) -> String {
    let [arithmetic, memory, communication] = [cost.arithmetic, cost.memory, cost.communication]
        .map(|part| 100.0 * part / cost.seconds());
    let mut text = format!(
        "{}: {arithmetic:.0}% bound by arithmetic, {memory:.0}% by memory",
        time(cost.seconds())
    );
    if cost.traffic > 0.0 {
        let traffic = DecimalBytes(cost.traffic as u64);
        text += &format!(", {communication:.0}% by moving {traffic} for rank 0");
    }
    text
}

fn label(prediction: &Prediction) -> String {
    match prediction.strategy {
        _ if prediction.placement.ranks == 1 => "-".into(),
        Strategy::Hybrid => format!("hybrid {}", prediction.grid),
        strategy => strategy.to_string(),
    }
}

fn nodes(placement: Placement) -> usize {
    placement.ranks.div_ceil(placement.node_ranks)
}

fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.2} s"),
        1e-3.. => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{:.1} µs", seconds * 1e6),
    }
}
