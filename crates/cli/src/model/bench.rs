//! `headspan bench model`.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{RangedU64ValueParser, TypedValueParser};
use headspan_engine::{Config, Engine, ModelSource, Setup, Timing};
use headspan_parallel::cost::Request;
use indicatif::HumanBytes;
use serde_json::json;

use super::ModelArgs;
use crate::output;

/// An untimed first run this short starts the threads and touches every weight.
const WARM_UP_PROMPT: usize = 32;
const WARM_UP_DECODE: usize = 2;

/// Far more sequences than any machine has cache for.
const MAX_BATCH: u64 = 1 << 16;

const DETAILS: &str = "\
--model also takes qwen3-0.6b (the default here), qwen3-1.7b, qwen3-4b, qwen3-8b, qwen3-14b,
qwen3-32b, qwen3-30b-a3b and qwen3-235b-a22b: those shapes with seeded random bf16 weights, and no
download.

Example:
  headspan bench model --model qwen3-0.6b --seq-len 512 --decode 32 --weights q8";

#[derive(clap::Args)]
#[command(after_help = DETAILS, mut_arg("model", |model| model.default_value("qwen3-0.6b")))]
pub(crate) struct Args {
    /// Tokens in each prompt
    #[arg(long, value_name = "N", default_value = "512")]
    seq_len: NonZeroUsize,
    /// Tokens to decode after each prompt
    #[arg(long, value_name = "N", default_value = "32")]
    decode: usize,
    /// Prompts that run together
    #[arg(long, value_name = "N", default_value = "1", value_parser = batch_parser())]
    batch: NonZeroUsize,
    /// Timed runs, of which the median counts
    #[arg(long, value_name = "N", default_value = "3")]
    iters: NonZeroUsize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

fn batch_parser() -> impl TypedValueParser<Value = NonZeroUsize> {
    RangedU64ValueParser::<usize>::new().range(1..=MAX_BATCH).try_map(NonZeroUsize::try_from)
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    let (batch, prompt, decode) = (args.batch.get(), args.seq_len.get(), args.decode);
    args.model.request = Request::new(batch, prompt, decode);
    let shape = Config::named(&args.model.model).map(ModelSource::Random);
    let source = shape.unwrap_or_else(|| args.model.source());
    let measure = |engine: &mut Engine, ()| {
        engine.time(1, prompt.min(WARM_UP_PROMPT), decode.min(WARM_UP_DECODE))?;
        engine.restart_profile()?;
        let runs = (0..args.iters.get()).map(|_| engine.time(batch, prompt, decode));
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        Ok((runs, engine.peak_memory()?, engine.setup().clone()))
    };
    let measured = args.model.run_to_end(source, Some(args.batch), || Ok(()), measure)?;
    measured.map_or(Ok(()), |(runs, memory, setup)| report(&args, &runs, memory, &setup))
}

fn report(args: &Args, runs: &[Timing], memory: u64, setup: &Setup) -> Result<()> {
    let (batch, seq_len, decode) = (args.batch.get(), args.seq_len.get(), args.decode);
    let prefill_seconds = median(runs.iter().map(|run| run.prefill));
    let decode_seconds = median(runs.iter().map(|run| run.decode));
    let prefill_rate = (batch * seq_len) as f64 / prefill_seconds;
    let decode_rate = (decode > 0).then(|| (batch * decode) as f64 / decode_seconds);
    let profile = args.model.profile.report(runs.len())?;

    if args.json {
        let mut fields = json!({
            "prefill_tokens_per_s": prefill_rate,
            "decode_tokens_per_s": decode_rate,
            "peak_memory_bytes": memory,
            "seconds": prefill_seconds + decode_seconds,
            "model": args.model.model,
            "seq_len": seq_len,
            "decode": decode,
            "batch": batch,
            "ranks": setup.ranks,
            "threads": setup.threads,
            "strategy": setup.strategy.to_string(),
            "algorithm": args.model.strategy.algorithm().name(),
            "gpu": setup.gpu,
            "isa": setup.isa.to_string(),
            "weights": setup.weights.to_string(),
            "kv_cache": setup.kv_cache.to_string(),
            "activations": setup.activations.to_string(),
        });
        if let Some(profile) = profile {
            fields["profile"] = profile;
        }
        return output::json(&fields);
    }
    output::line(format_args!("{}: {setup}", args.model.model))?;
    output::line(format_args!("prefill of {batch} x {seq_len}: {prefill_rate:.1} tokens/s"))?;
    if let Some(rate) = decode_rate {
        output::line(format_args!("decode of {batch} x {decode}: {rate:.1} tokens/s"))?;
    }
    output::line(format_args!("peak memory: {}", HumanBytes(memory)))
}

fn median(times: impl Iterator<Item = Duration>) -> f64 {
    let mut times: Vec<_> = times.collect();
    times.sort();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() / 2.0
}
