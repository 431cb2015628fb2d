//! The `headspan` command: arguments, environment, progress and printing.

mod attend;
mod bench;
mod compute;
mod doctor;
mod exit;
mod files;
mod gke;
mod input;
mod logging;
mod make_case;
mod memory;
mod model;
mod output;
mod output_file;
mod plan;
mod profile;
mod signals;
mod size;
mod strategy;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  headspan generate \"Why is the sky blue?\"
  headspan chat --model HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2
  headspan bench model --model qwen3-0.6b --seq-len 512 --decode 32
  mpirun -np 4 headspan generate --parallel-strategy sequence --prompt-file report.txt

Results go to standard output, and everything else to standard error. RUST_LOG=debug logs more.
The exit status is 0 for success, 2 for wrong usage and 1 for any other failure.";

const BENCH_EXAMPLES: &str = "\
Examples:
  headspan bench model --seq-len 512 --decode 32
  headspan bench attention --heads 16 --kv-heads 8 --queries 2048 --causal
  headspan bench collective all_reduce --ranks 2 -b 8 -e 16M -f 2";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  headspan completions bash > ~/.local/share/bash-completion/completions/headspan
  headspan completions fish > ~/.config/fish/completions/headspan.fish

For the current bash alone: source <(headspan completions bash)";

/// Exact attention and Qwen3 on any number of CPU or GPU ranks
#[derive(Parser)]
#[command(name = "headspan", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Stream a reply to each prompt
    Generate(model::generate::Args),
    /// Talk with a model, keeping the cache between turns
    Chat(model::chat::Args),
    /// Serve OpenAI's API over HTTP
    Serve(model::serve::Args),
    /// Answer a file of requests, and resume where an earlier run stopped
    Batch(model::batch::Args),
    /// Print the embedding of each text
    Embed(model::embed::Args),
    /// Print the token ids of each text
    Tokenize(model::tokenize::Args),
    /// Write the logits after each of some tokens
    Logits(model::logits::Args),
    /// Measure how well a model predicts a text
    Perplexity(model::perplexity::Args),
    /// Compute attention over a file, and verify or write the result
    Attend(attend::Args),
    /// Write a random attention case with its expected result
    MakeCase(make_case::Args),
    /// Measure attention, a model or a collective
    #[command(subcommand, after_help = BENCH_EXAMPLES)]
    Bench(Bench),
    /// Predict time and memory for each strategy and rank count, and recommend one
    Plan(plan::Args),
    /// Check a launch: ranks, hosts, cores, instruction set, MPI, CUDA and one verified all-reduce
    Doctor(doctor::DoctorArgs),
    /// Set up, write, check and verify GPUDirect jobs on GKE
    #[command(subcommand, after_help = gke::EXAMPLES)]
    Gke(gke::Command),
    /// Print a completion script for a shell
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
enum Bench {
    /// Time a model's prefill and decode
    Model(model::bench::Args),
    /// Time and verify attention on random inputs
    Attention(bench::attention::Args),
    /// Time and verify a collective, with the flags and table of nccl-tests
    Collective(bench::collective::CollectiveArgs),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    signals::explain_failed_allocations();
    logging::start();
    exit::status(run(cli.command))
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Generate(args) => model::generate::run(args),
        Command::Chat(args) => model::chat::run(args),
        Command::Serve(args) => model::serve::run(args),
        Command::Batch(args) => model::batch::run(args),
        Command::Embed(args) => model::embed::run(args),
        Command::Tokenize(args) => model::tokenize::run(args),
        Command::Logits(args) => model::logits::run(args),
        Command::Perplexity(args) => model::perplexity::run(args),
        Command::Bench(Bench::Model(args)) => model::bench::run(args),
        Command::Attend(args) => attend::run(args),
        Command::MakeCase(args) => make_case::run(args),
        Command::Bench(Bench::Attention(args)) => bench::attention::run(args),
        Command::Bench(Bench::Collective(args)) => bench::collective::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Gke(command) => gke::run(command),
        Command::Completions { shell } => completions(shell),
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if its writer fails, so it gets one that cannot.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "headspan", &mut script);
    output::text(String::from_utf8_lossy(&script))
}
