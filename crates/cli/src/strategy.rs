//! The options that say how work is split among ranks, and how attention is computed.

use std::error::Error;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use headspan_engine::launch::LaunchOptions;
use headspan_parallel::{GridShape, Partition, Shares, Split, Strategy, Work};
use headspan_tools::attend::Algorithm;

use crate::plan::machine::MachineArgs;
use crate::{exit, output};

#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Strategy")]
pub(crate) struct StrategyArgs {
    /// What to split among the ranks; rows is only for attention, and data and pipeline only for models
    #[arg(long, value_name = "STRATEGY", default_value = "auto",
        value_parser = one_of::<Strategy>(&Vec::from_iter(Strategy::ALL.iter().map(|each| each.name()))))]
    parallel_strategy: Strategy,
    /// The head groups and sequence groups of hybrid, such as 4x2
    #[arg(long, value_name = "HxS")]
    grid: Option<GridShape>,
    /// The relative amount of work for each rank, such as 2,1,1; for models also auto, by measured
    /// speed and free memory [default: auto if the nodes differ, and else equal]
    #[arg(long, value_name = "LIST")]
    shares: Option<SharesArg>,
    /// The flash kernel, three passes over the scores, or the plain reference
    #[arg(long, value_name = "ALGORITHM", default_value = "online_softmax",
        value_parser = one_of::<Algorithm>(&Vec::from_iter(Algorithm::ALL.iter().map(|each| each.name()))))]
    attention_algo: Algorithm,
    /// Deprecated: headwise, with online_softmax (streaming) or standard
    #[arg(long, value_enum, conflicts_with_all = ["parallel_strategy", "attention_algo"])]
    attention: Option<Deprecated>,
    #[command(flatten)]
    machine: MachineArgs,
}

#[derive(Debug, Clone)]
pub(crate) enum SharesArg {
    Auto,
    List(Shares),
}

impl SharesArg {
    pub(crate) const fn list(&self) -> Option<&Shares> {
        match self {
            Self::Auto => None,
            Self::List(shares) => Some(shares),
        }
    }
}

impl FromStr for SharesArg {
    type Err = headspan_parallel::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "auto" { Ok(Self::Auto) } else { text.parse().map(Self::List) }
    }
}

#[derive(ValueEnum, Debug, Clone, Copy)]
enum Deprecated {
    Streaming,
    Standard,
}

impl StrategyArgs {
    pub(crate) fn algorithm(&self) -> Algorithm {
        match self.attention {
            None => self.attention_algo,
            Some(Deprecated::Streaming) => Algorithm::OnlineSoftmax,
            Some(Deprecated::Standard) => Algorithm::Standard,
        }
    }

    /// The split and the algorithm, or an error of usage if they do not suit this kind of `work`
    /// or the number of ranks. The sizes in `work` do not matter. Rank 0's `launch` gets the
    /// machine's description.
    pub(crate) fn resolve(
        &self,
        work: Work,
        launch: &mut LaunchOptions,
    ) -> Result<(Split, Algorithm)> {
        let strategy = self.attention.map_or(self.parallel_strategy, |_| Strategy::Headwise);
        let algorithm = self.algorithm();
        let launcher = launch.launcher();
        if self.attention.is_some() && launch.holds_root() {
            output::warn(format_args!(
                "--attention is deprecated: use --parallel-strategy {strategy} --attention-algo {algorithm}"
            ));
        }
        let mut split = Split::new(strategy);
        split.grid = self.grid;
        match &self.shares {
            Some(SharesArg::List(shares)) => split.shares = Some(shares.clone()),
            Some(SharesArg::Auto) if work == Work::Model => split.measures_shares = true,
            Some(SharesArg::Auto) => return Err(exit::usage("--shares auto is only for models")),
            None => {}
        }
        let ranks = match launcher.map(|launcher| launcher.size) {
            None | Some(Some(1)) => Some(launch.ranks.unwrap_or(1)),
            Some(launched) => launched,
        };
        match ranks {
            Some(ranks) => Partition::new(&split, ranks, ranks, work).map(drop),
            // This launcher does not tell, so the ranks will check the rest.
            None => work.check(strategy),
        }
        .map_err(exit::usage)?;
        if launcher.is_none_or(|launcher| launcher.rank == 0) {
            launch.machine = self.machine.read(launch)?.map(Arc::new);
        }
        Ok((split, algorithm))
    }
}

/// Parses one of `names`, which the help and the completions then list.
pub(crate) fn one_of<T>(names: &[&'static str]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: FromStr<Err: Into<Box<dyn Error + Send + Sync>>> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| name.parse::<T>())
}
