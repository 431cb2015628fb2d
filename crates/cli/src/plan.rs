//! `headspan plan`.

pub(crate) mod machine;
mod report;

use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::Result;
use headspan_engine::launch::auto::this_host;
use headspan_engine::launch::{CommKind, DeviceKind, LaunchOptions};
use headspan_engine::{Algorithm, Config, EngineOptions, ModelSource};
use headspan_parallel::Shares;
use headspan_parallel::cost::{Machine, Placement, Prediction, Request, Workload};
use headspan_tools::measure::{Measured, measure};

use self::machine::{MachineArgs, Saving};
use self::report::{Report, Row};
use crate::attend::MaskArgs;
use crate::bench::attention::ShapeArgs;
use crate::compute::ComputeArgs;
use crate::model::PrecisionArgs;
use crate::strategy::{SharesArg, one_of};
use crate::{exit, output};

/// Up to here every rank count is predicted, and beyond it the powers of two.
const EVERY_COUNT: usize = 8;

/// With less of the CPUs' time than this, a measurement shared them with other work.
const IDLE_CPU_SHARE: f64 = 0.85;

const HELP: &str = "\
Nothing runs and no weights are read. Predictions come from the machine's description, which
--parallel-strategy auto uses too. Under mpirun, --measure describes those nodes and their link.

Examples:
  headspan plan --measure --save
  headspan plan --model qwen3-8b --seq-len 8192 --decode 256
  headspan plan --machine cluster.json --nodes 4 --ranks 8
  headspan plan attention --heads 16 --kv-heads 8 --queries 4096 --causal";

const ATTENTION_EXAMPLE: &str = "\
Example:
  headspan plan attention --heads 16 --kv-heads 8 --queries 4096 --causal --ranks 8";

#[derive(clap::Args)]
#[command(after_help = HELP, args_conflicts_with_subcommands = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    attention: Option<Attention>,
    /// Measure and describe this machine, in a few seconds, instead of predicting
    #[arg(long, conflicts_with_all = ["machine", "nodes"])]
    measure: bool,
    /// Write the description there [default: ~/.config/headspan/machine.json, where auto finds it]
    #[arg(long, value_name = "FILE", requires = "measure")]
    save: Option<Option<PathBuf>>,
    /// A shape from qwen3-0.6b to qwen3-235b-a22b, a hub repository, a folder, a GGUF file or a config.json
    #[arg(long, value_name = "NAME", default_value = "qwen3-0.6b", value_hint = clap::ValueHint::AnyPath)]
    model: String,
    /// Tokens in each prompt
    #[arg(long, value_name = "N", default_value = "512")]
    seq_len: NonZeroUsize,
    /// Tokens to decode after each prompt
    #[arg(long, value_name = "N", default_value = "32")]
    decode: usize,
    /// Prompts that run together
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// The relative amount of work for each rank, such as 2,1,1, which also gives their number
    /// [default: auto, by the description's each_node]
    #[arg(long, value_name = "LIST", conflicts_with = "measure")]
    shares: Option<SharesArg>,
    #[command(flatten)]
    precision: PrecisionArgs,
    #[command(flatten)]
    survey: SurveyArgs,
}

#[derive(clap::Subcommand)]
enum Attention {
    /// Predict attention alone, as bench attention would run it
    #[command(after_help = ATTENTION_EXAMPLE)]
    Attention {
        #[command(flatten)]
        shape: ShapeArgs,
        #[command(flatten)]
        mask: MaskArgs,
        #[command(flatten)]
        survey: SurveyArgs,
    },
}

/// Which ways to run the work are compared.
#[derive(clap::Args)]
#[command(mut_arg("ranks", |ranks| ranks.help(
    "The most ranks to predict for, spread over the nodes [default: as many as fill the cores]"
)))]
struct SurveyArgs {
    #[command(flatten)]
    machine: MachineArgs,
    /// The number of nodes, instead of the description's
    #[arg(long, value_name = "N")]
    nodes: Option<NonZeroU16>,
    /// Predict this algorithm alone [default: all three]
    #[arg(long, value_name = "ALGORITHM",
        value_parser = one_of::<Algorithm>(&Vec::from_iter(Algorithm::ALL.iter().map(|each| each.name()))))]
    attention_algo: Option<Algorithm>,
    /// Print one JSON object for each strategy, algorithm and rank count
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.measure {
        return describe(&args);
    }
    if !args.survey.compute.holds_root() {
        return Ok(());
    }
    match &args.attention {
        Some(Attention::Attention { shape, mask, survey }) => {
            shape.shape().check().map_err(exit::usage)?;
            survey.run(&shape.shape().workload(shape.precision(), mask.mask()), false, None)
        }
        None => {
            let shares = args.shares.as_ref().and_then(SharesArg::list);
            args.survey.run(&args.workload()?, true, shares)
        }
    }
}

fn describe(args: &Args) -> Result<()> {
    let options = args.survey.compute.options()?;
    let save = args.save.as_ref().filter(|_| options.holds_root());
    let saving = save.map(|path| Saving::to(path.as_deref())).transpose()?;
    let Some(Measured { machine, cpu_share }) = measure(&options)? else { return Ok(()) };
    if cpu_share < IDLE_CPU_SHARE {
        output::warn(format_args!(
            "the machine was busy: a thread got only {:.0}% of a CPU, so these figures are too low. \
             Measure again when it is idle, with no more threads than CPUs",
            100.0 * cpu_share
        ));
    }
    if let Some(saving) = saving {
        let path = saving.path.clone();
        saving.finish(&machine)?;
        output::note(format_args!("saved {}", path.display()));
    }
    if args.survey.json { output::json(&machine) } else { output::line(report::describe(&machine)) }
}

impl Args {
    fn workload(&self) -> Result<Workload> {
        let published = Config::named(self.model.to_lowercase().trim_start_matches("qwen/"));
        let outline = match published.filter(|_| !Path::new(&self.model).exists()) {
            Some(published) => ModelSource::Random(published).outline()?,
            None => ModelSource::from(self.model.as_str()).outline()?,
        };
        let mut config = outline.config().clone();
        let request = Request::new(self.batch.get(), self.seq_len.get(), self.decode);
        let tokens = request.prompt.saturating_add(request.decode);
        if tokens > config.context {
            output::warn(format_args!(
                "{tokens} tokens are more than the model's {} positions, so a run needs --rope-scaling",
                config.context
            ));
            config.context = tokens;
        }
        let mut options = EngineOptions::default();
        self.precision.apply(&mut options);
        options.request = request;
        options.launch.device = self.survey.compute.options()?.device;
        Ok(headspan_engine::plan::workload(&config, outline.checkpoint(), &options))
    }
}

impl SurveyArgs {
    fn run(&self, workload: &Workload, is_model: bool, shares: Option<&Shares>) -> Result<()> {
        let launch = self.compute.options()?;
        let machine = self.machine(&launch)?;
        let threads = launch.threads.or((launch.device == DeviceKind::Cuda).then_some(1));
        let filling = machine.nodes * (machine.cores / threads.unwrap_or(1)).max(1);
        let sharing = shares.map(|shares| shares.weights().len());
        let most = launch.ranks.or(sharing).unwrap_or(filling).min(LaunchOptions::MOST_THREADS);
        if let Some(shares) = sharing.filter(|&shares| shares != most) {
            return Err(exit::usage(headspan_parallel::Error::ShareCount { shares, ranks: most }));
        }
        let is_usual = |ranks: usize| {
            ranks <= EVERY_COUNT || ranks.is_power_of_two() || ranks == machine.nodes
        };
        let is_listed = |&ranks: &usize| ranks == most || (shares.is_none() && is_usual(ranks));
        let is_wanted = |&known: &Algorithm| self.attention_algo.is_none_or(|only| only == known);

        let mut rows = Vec::new();
        for ranks in (1..=most).filter(is_listed) {
            for algorithm in Algorithm::ALL.iter().copied().filter(is_wanted) {
                let workload = workload.clone().with_algorithm(algorithm);
                let placement = Placement::spread(&machine, ranks, threads);
                let all = workload.compare_with_shares(shares, &machine, placement)?;
                let auto = Prediction::auto(&all);
                rows.extend(all.into_iter().enumerate().map(|(index, prediction)| Row {
                    is_auto: auto == Some(index),
                    algorithm,
                    prediction,
                }));
            }
        }
        let report = Report { machine: &machine, rows, is_model };
        if self.json { report.print_json() } else { report.print() }
    }

    fn machine(&self, launch: &LaunchOptions) -> Result<Machine> {
        let built_in = if launch.device == DeviceKind::Cuda { Machine::gpus } else { this_host };
        let mut machine = self.machine.read(launch)?.unwrap_or_else(built_in);
        machine.nodes = self.nodes.map_or(machine.nodes, |nodes| nodes.get().into());
        machine.rank_processes |= launch.comm == CommKind::Mpi;
        Ok(machine)
    }
}
