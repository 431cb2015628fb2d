//! A model's prefill and decode by strategy, algorithm, ranks and length.

use anyhow::Result;
use serde_json::Value;

use super::{Design, Point, given_or, positive, read_profile, words};
use crate::bench::launch::{Launch, Transport};
use crate::bench::row::{FLASH, Row, Study, Varies};

/// The first three are those that a quick sweep has time for.
const STRATEGIES: [&str; 6] = ["headwise", "sequence", "auto", "hybrid", "data", "pipeline"];
/// Qwen3 has eight KV heads to divide.
const MOST_RANKS: usize = 8;

pub(super) fn points(design: &Design) -> Vec<Point> {
    let lengths = design.sizes(&[128, 512], &[128, 512, 4096]);
    let mut points = Vec::new();
    for length in lengths {
        for transport in design.testbed.transports() {
            points.extend(on_transport(design, transport, length));
        }
    }
    points
}

fn on_transport(design: &Design, transport: Transport, length: usize) -> Vec<Point> {
    let Design { testbed, args, .. } = design;
    let most = testbed.capacity(transport).clamp(2, args.quick_or(MOST_RANKS / 2, MOST_RANKS));
    let rank_counts = design.rank_counts(most);
    // Each rank brings the same cores, and the most ranks that fit use them all.
    let cores = |transport, ranks| testbed.cores_per_rank(Launch { transport, ranks });
    let fitting = rank_counts.iter().map(|&ranks| cores(transport, ranks)).filter(|&each| each > 0);
    let both = [fitting.min().unwrap_or(1), cores(transport.for_one_rank(), 1)];
    let mut threads = given_or(&args.threads, if testbed.on_gpus() { [1, 1] } else { both });
    let least = threads.pop_first().unwrap_or(1);
    let strategies = match &args.strategies[..] {
        [] => STRATEGIES[..args.quick_or(3, STRATEGIES.len())].to_vec(),
        given => given.iter().map(String::as_str).collect(),
    };

    let mut points = Vec::new();
    for algorithm in &args.algorithms {
        let is_main = algorithm == FLASH || args.algorithms.len() == 1;
        let mut add = |launch, threads, varies, strategy: &str| {
            let row = Row {
                study: Study::Strategies,
                varies,
                model: args.model.clone(),
                strategy: strategy.into(),
                algorithm: algorithm.clone(),
                size: length,
                unit: "tokens/s".into(),
                ..testbed.row(launch, threads)
            };
            points.push(point(design, launch, row));
        };
        add(Launch { transport, ranks: 1 }, least, None, "");
        for &ranks in &rank_counts {
            for &strategy in &strategies {
                // A prime number of ranks makes a grid that is just `headwise`.
                let is_prime = (2..ranks).all(|factor| ranks % factor != 0);
                let adds_nothing =
                    (strategy == "hybrid" && is_prime) || (strategy == "auto" && !is_main);
                if !adds_nothing || !args.strategies.is_empty() {
                    add(Launch { transport, ranks }, least, Some(Varies::Ranks), strategy);
                }
            }
        }
        // What the same cores give as threads of one rank is the yardstick for the strategies.
        for &threads in threads.iter().filter(|_| is_main) {
            let whole = Launch { transport: transport.for_one_rank(), ranks: 1 };
            add(whole, least, None, "");
            add(whole, threads, Some(Varies::Threads), "");
        }
    }
    points
}

fn point(design: &Design, launch: Launch, blank: Row) -> Point {
    let Row { size, ref model, ref strategy, ref algorithm, .. } = blank;
    let decode = design.args.decode.unwrap_or(design.args.quick_or(8, 32));
    // `data` divides prompts, so it needs one for each rank.
    let batch = if strategy == "data" { launch.ranks } else { 1 };
    let mut work = words(&format!(
        "--seq-len={size} --decode={decode} --batch={batch} --attention-algo={algorithm}"
    ));
    work.push(format!("--model={model}"));
    let mut arguments = [words("model --iters=1"), work.clone()].concat();
    work.extend(design.args.extra.iter().cloned());
    arguments.extend((!strategy.is_empty()).then(|| format!("--parallel-strategy={strategy}")));
    let phases = ["prefill"].into_iter().chain((decode > 0).then_some("decode"));
    let rows = phases.map(|phase| Row { case: phase.into(), batch, ..blank.clone() }).collect();
    let tokens = size as f64;
    let on_one_core = tokens / 300.0 * (1.0 + tokens / 4096.0) + decode as f64 / 20.0;
    let guess = 1.0 + on_one_core * batch as f64 / blank.cores();
    Point { work, ..design.point(launch, rows, arguments, guess, read) }
}

fn read(row: &mut Row, _: usize, objects: &[Value]) -> Result<()> {
    let object = &objects[0];
    let rate = positive(object, &format!("{}_tokens_per_s", row.case))?;
    let is_prefill = row.case == "prefill";
    row.rate = Some(rate);
    row.seconds = Some(row.batch as f64 * if is_prefill { row.size as f64 } else { 1.0 } / rate);
    row.peak_memory_bytes = object["peak_memory_bytes"].as_f64();
    row.chosen = object["strategy"].as_str().unwrap_or_default().into();
    if is_prefill {
        read_profile(row, &object["profile"]);
    }
    Ok(())
}
