//! The ladder from serial to flash on one rank, and one query on a long cache.

use anyhow::Result;
use serde_json::Value;

use super::{Design, PYTORCH_SCRIPT, Point, given_or, read_attention, with_command, words};
use crate::bench::launch::Launch;
use crate::bench::row::{FLASH, Row, Study};

const HEADS: usize = 8;
const HEAD_DIM: usize = 128;
/// Even in 16 bits the keys and values take 128 MiB, more than a core's caches hold.
const DECODE_KEYS: usize = 32768;

pub(super) fn points(design: &Design) -> Vec<Point> {
    let Design { testbed, args, .. } = design;
    let launch = Launch { transport: testbed.transports()[0].for_one_rank(), ranks: 1 };
    let all_cores = testbed.cores_per_rank(launch);
    let threads = if args.quick || testbed.on_gpus() { vec![1] } else { vec![1, all_cores] };
    let mut points = Vec::new();
    for threads in given_or(&args.threads, threads) {
        let blank = Row { study: Study::Kernels, ..testbed.row(launch, threads) };
        let case = |case: &str, size, unit: &str| Row {
            case: case.into(),
            size,
            unit: unit.into(),
            ..blank.clone()
        };
        for size in design.sizes(&[512], &[512, 2048]) {
            points.extend(ladder(design, launch, &case("prefill", size, "GFLOP/s")));
        }
        points.extend(ladder(design, launch, &case("decode", DECODE_KEYS, "GB/s")));
    }
    points
}

fn ladder(design: &Design, launch: Launch, blank: &Row) -> Vec<Point> {
    let (is_decode, on_gpus) = (blank.case == "decode", design.testbed.on_gpus());
    let dtypes = match (on_gpus, is_decode) {
        (true, _) => &["f16", "bf16"][..],
        (false, true) => &["f32", "bf16"],
        (false, false) => &["f64", "f32", "f16", "bf16"],
    };
    let best = &*blank.isa;
    let mut rungs = vec![(FLASH, best)];
    if !is_decode && !on_gpus {
        let lesser = match best {
            "avx512" => &["portable", "avx2"][..],
            "portable" => &[],
            _ => &["portable"],
        };
        let on_each =
            |algorithm| lesser.iter().copied().chain([best]).map(move |isa| (algorithm, isa));
        rungs =
            [("serial", "")].into_iter().chain(on_each("standard")).chain(on_each(FLASH)).collect();
    }

    let (queries, keys) = (if is_decode { 1 } else { blank.size }, blank.size);
    let shape = format!("--heads={HEADS} --head-dim={HEAD_DIM} --queries={queries} --keys={keys}");
    let gigaflops = (4 * HEADS * HEAD_DIM) as f64 * queries as f64 * keys as f64 / 1e9;
    let reader = if is_decode { read_bandwidth } else { read_attention };
    let iters = design.args.quick_or(5, 20);
    let mut points = Vec::new();
    for &dtype in dtypes {
        for &(algorithm, isa) in &rungs {
            let (iters, speed) = if algorithm == "serial" { (1, 3.0) } else { (iters, 50.0) };
            let arguments = format!(
                "attention {shape} --dtype={dtype} --attention-algo={algorithm} --isa={} \
                 --iters={iters}",
                if isa.is_empty() { "auto" } else { isa }
            );
            let (dtype, algorithm, isa) = (dtype.into(), algorithm.into(), isa.into());
            let rows = vec![Row { dtype, algorithm, isa, ..blank.clone() }];
            let guess = 0.1 + f64::from(iters + 1) * gigaflops / speed;
            points.push(design.point(launch, rows, words(&arguments), guess, reader));
        }
    }

    if !on_gpus && design.testbed.tools.program("peers", "python").is_file() {
        // One process times every type, since importing PyTorch takes seconds.
        let (threads, types) = (blank.threads, dtypes.join(" "));
        let arguments =
            words(&format!("{shape} --threads={threads} --iters={iters} --dtypes {types}"));
        let peer = Row { program: "pytorch".into(), isa: String::new(), ..blank.clone() };
        let rows = dtypes.iter().map(|&dtype| Row { dtype: dtype.into(), ..peer.clone() });
        let rows = with_command(rows.collect(), PYTORCH_SCRIPT, &arguments);
        let guess = 3.0 + f64::from(iters) * gigaflops / 15.0;
        points.push(Point {
            rows,
            launch,
            guess,
            work: Vec::new(),
            is_pytorch: true,
            arguments,
            reader,
        });
    }
    points
}

/// Decode is bound by memory, so its rate is that of reading the keys and values.
fn read_bandwidth(row: &mut Row, index: usize, objects: &[Value]) -> Result<()> {
    read_attention(row, index, objects)?;
    let width = if row.dtype == "f32" { 4 } else { 2 };
    let bytes = 2 * HEADS * HEAD_DIM * row.size * width;
    row.rate = row.seconds.map(|seconds| bytes as f64 / seconds / 1e9);
    Ok(())
}
