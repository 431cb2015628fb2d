//! `doctor`: checks a launch.

use anyhow::{Result, ensure};
use clap::Args;
use headspan_tools::doctor::{self, Diagnosis, Part, RankReport};

use crate::compute::ComputeArgs;
use crate::output;

#[derive(Args, Debug)]
#[command(after_help = "Examples:\n  headspan doctor --ranks 2\n  mpirun -np 4 headspan doctor")]
pub(crate) struct DoctorArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: DoctorArgs) -> Result<()> {
    let Some(diagnosis) = doctor::diagnose(&args.compute.options()?)? else { return Ok(()) };
    let printed =
        if args.json { output::json(&diagnosis) } else { output::text(report(&diagnosis)) };
    ensure!(diagnosis.wrong == 0, "the trial all-reduce gave wrong results");
    printed
}

fn report(diagnosis: &Diagnosis) -> String {
    let Diagnosis { comm, launcher, mpi, nvidia, ranks, elements, wrong, advice, .. } = diagnosis;
    let nodes = ranks.iter().filter(|rank| rank.local_rank == 0).count();
    let no_mpi = "not in this build; `cargo xtask setup` and `cargo xtask build` add it";
    let verdict = if *wrong == 0 { "right on every rank".into() } else { format!("{wrong} WRONG") };
    let advice: String = match &advice[..] {
        [] => "Nothing to change.\n".into(),
        _ => advice.iter().map(|advice| format!("hint: {advice}\n")).collect(),
    };
    let [cuda, nvrtc, cublas, nccl] = [&nvidia.cuda, &nvidia.nvrtc, &nvidia.cublas, &nvidia.nccl]
        .map(|(Part::Found(text) | Part::Missing(text))| text);
    // Without a GPU, the libraries would be of no use.
    let libraries = match nvidia.cuda {
        Part::Found(_) => format!("NVRTC       {nvrtc}\ncuBLAS      {cublas}\n"),
        Part::Missing(_) => String::new(),
    };
    format!(
        "headspan    {}\n\
         launcher    {}\n\
         MPI         {}\n\
         CUDA        {cuda}\n{libraries}\
         NCCL        {nccl}\n\
         ranks       {} on {nodes} {}, over {comm}\n\
         all-reduce  {elements} sums, {verdict}\n\n{}\n{advice}",
        env!("CARGO_PKG_VERSION"),
        launcher.unwrap_or("none"),
        mpi.as_deref().unwrap_or(no_mpi),
        ranks.len(),
        if nodes == 1 { "node" } else { "nodes" },
        table(ranks),
    )
}

fn table(ranks: &[RankReport]) -> String {
    let gpu = if ranks.iter().any(|rank| rank.gpu.is_some()) { "gpu" } else { "" };
    let heading =
        ["rank", "host", "local rank", "cores", "binding", "quota", "threads", "isa", gpu];
    let cells = |(index, rank): (usize, &RankReport)| {
        let cores = &rank.cores;
        [
            index.to_string(),
            rank.host.clone(),
            rank.local_rank.to_string(),
            format!("{} of {}", cores.allowed.len(), cores.online),
            if cores.allowed.len() < cores.online { cores.to_string() } else { "none".into() },
            cores.quota.map_or("none".into(), |quota| format!("{quota:.2}")),
            rank.threads.to_string(),
            rank.isa.clone(),
            rank.gpu.as_ref().map_or(String::new(), |gpu| {
                format!("{}: {}, {:.1} GB free", gpu.ordinal, gpu.name, gpu.free_bytes as f64 / 1e9)
            }),
        ]
    };
    let mut rows = vec![heading.map(String::from)];
    rows.extend(ranks.iter().enumerate().map(cells));
    let widths: [usize; 9] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; 9]| {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
