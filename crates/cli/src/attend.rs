//! `headspan attend`, and what `bench attention` shares with it.

mod input;
mod verify;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use headspan_parallel::Work;
use headspan_tensor::Element;
use headspan_tools::attend::{AttendOptions, Mask, Outcome, Rung, attend_later};
use serde_json::{Value, json};

use self::input::Input;
use self::verify::Worst;
use crate::compute::ComputeArgs;
use crate::files::{self, npy, safetensors};
use crate::output_file::OutputFile;
use crate::profile::ProfileArgs;
use crate::strategy::StrategyArgs;
use crate::{exit, output};

const HELP: &str = "\
The input is a .bin case, or a .npz or .safetensors with arrays q, k and v, shaped [tokens, d],
[heads, tokens, d] or [batch, heads, tokens, d], and perhaps mask (or attn_mask) and expected. The
result is verified if the input holds an expected one.

Examples:
  headspan attend qkv.npz --causal --output result.npy
  mpirun -np 4 headspan attend case.bin --parallel-strategy rows";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub(crate) struct Args {
    /// A .bin, .npz or .safetensors file
    input: PathBuf,
    /// Write the result to this .npy or .safetensors file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// What each score is multiplied by [default: 1/√dk]
    #[arg(long, value_name = "X", value_parser = finite, allow_negative_numbers = true)]
    scale: Option<f64>,
    /// Turn each score into X · tanh(score / X), before the mask is added
    #[arg(long, value_name = "X", value_parser = softcap, allow_negative_numbers = true)]
    softcap: Option<f64>,
    #[command(flatten)]
    attention: AttentionArgs,
}

/// The options of every command that computes attention alone.
#[derive(clap::Args)]
pub(crate) struct AttentionArgs {
    #[command(flatten)]
    mask: MaskArgs,
    /// The largest absolute error that passes
    #[arg(long, value_name = "X", default_value = "0.02", value_parser = not_negative)]
    pub(crate) tolerance: f64,
    /// Use only this CUDA kernel, or fail if it cannot take the problem [default: the fastest]
    #[arg(long, value_name = "KERNEL", value_parser = rung_parser())]
    cuda_kernel: Option<Rung>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: ComputeArgs,
    #[command(flatten)]
    strategy: StrategyArgs,
    #[command(flatten)]
    profile: ProfileArgs,
}

#[derive(clap::Args)]
pub(crate) struct MaskArgs {
    /// Hide the keys after each query's own position; the last query sees every key
    #[arg(long)]
    causal: bool,
    /// Show each query only its own position and the N − 1 before it
    #[arg(long, value_name = "N")]
    window: Option<NonZeroUsize>,
    /// Keep the first N keys visible from outside the window
    #[arg(long, value_name = "N", requires = "window")]
    sinks: Option<usize>,
}

impl MaskArgs {
    pub(crate) fn mask(&self) -> Mask {
        match self.window {
            Some(window) => Mask::window(window.get()).with_sinks(self.sinks.unwrap_or(0)),
            None if self.causal => Mask::causal(),
            None => Mask::none(),
        }
    }
}

impl AttentionArgs {
    pub(crate) fn options(&self) -> Result<AttendOptions> {
        let mut options = AttendOptions::default();
        options.launch = self.compute.options()?;
        let work = Work::Attention { kv_heads: 1, queries: 1 };
        (options.split, options.algorithm) = self.strategy.resolve(work, &mut options.launch)?;
        options.launch.profiler = self.profile.profiler(&options.launch)?;
        options.rung = self.cuda_kernel;
        options.check().map_err(exit::usage)?;
        Ok(options)
    }

    pub(crate) fn mask(&self) -> Mask {
        self.mask.mask()
    }

    /// Prints `fields` or else `summary`, with the time and what ran.
    pub(crate) fn report(
        &self,
        options: &AttendOptions,
        outcome: &Outcome,
        mut fields: Value,
        summary: &str,
    ) -> Result<()> {
        let Outcome { seconds, ranks, threads, isa, partition, gpu, .. } = outcome;
        let (strategy, algorithm) = (partition.strategy(), options.algorithm);
        if let Some(profile) = self.profile.report(options.runs)? {
            fields["profile"] = profile;
        }
        if !self.json {
            let unit = gpu.clone().unwrap_or_else(|| isa.to_string());
            return output::line(format_args!(
                "{:.3} ms, {summary}\n{algorithm} on {unit}; strategy: {strategy}; ranks: {ranks}; \
                 threads per rank: {threads}",
                1e3 * seconds
            ));
        }
        fields["seconds"] = json!(seconds);
        fields["algorithm"] = json!(algorithm.to_string());
        fields["isa"] = json!(isa.to_string());
        fields["gpu"] = json!(gpu);
        fields["strategy"] = json!(strategy.to_string());
        fields["ranks"] = json!(ranks);
        fields["threads"] = json!(threads);
        output::json(&fields)
    }
}

fn rung_parser() -> impl TypedValueParser<Value = Rung> {
    PossibleValuesParser::new(Rung::ALL.iter().map(|rung| rung.name())).try_map(|name| {
        Rung::ALL.iter().copied().find(|rung| rung.name() == name).ok_or("there is no such kernel")
    })
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a finite number")
}

fn softcap(text: &str) -> Result<f64, &'static str> {
    let cap = text.parse().ok().filter(|cap| (1e-30..=1e30).contains(cap));
    cap.ok_or("expected a number from 1e-30 to 1e30")
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|&number| number >= 0.0).ok_or("expected a number from zero up")
}

pub(crate) fn run(args: Args) -> Result<()> {
    let options = args.attention.options()?;
    let format = args.output.as_deref().map(Format::of).transpose()?;
    if let Some(output) = args.output.as_deref().filter(|output| is_same_file(output, &args.input))
    {
        return Err(exit::usage(format!("--output {} would replace the input", output.display())));
    }
    let mut prepared = None;
    let outcome = attend_later(&options, || -> Result<_> {
        let Input { case, result_shape, is_f64, expected } =
            Input::read(&args.input, args.attention.mask())?;
        let file = args.output.as_deref().map(OutputFile::create).transpose()?;
        prepared = Some((result_shape, is_f64, expected, file));
        Ok(Arc::new(case.with_scale(args.scale).with_softcap(args.softcap)))
    })?;
    let Some((outcome, (result_shape, is_f64, expected, file))) = outcome.zip(prepared) else {
        return Ok(());
    };

    if let Some((mut file, format)) = file.zip(format) {
        if is_f64 {
            format.write(&mut file, &result_shape, &outcome.values)?;
        } else {
            let singles: Vec<_> = outcome.values.iter().map(|&value| value as f32).collect();
            format.write(&mut file, &result_shape, &singles)?;
        }
        file.commit()?;
    } else if expected.is_none() {
        output::warn("the result is neither verified nor kept: --output writes it to a file");
    }

    let tolerance = args.attention.tolerance;
    let worst = expected.map(|expected| Worst::of(&outcome.values, &expected, &result_shape));
    let mut fields = json!({"shape": result_shape});
    let mut summary = format!("shape {result_shape:?}");
    if let Some(worst) = &worst {
        let passed = worst.error <= tolerance;
        (fields["max_error"], fields["passed"]) = (json!(worst.error), json!(passed));
        let verdict = if passed { "passed" } else { "failed" };
        summary += &format!(", verification {verdict}, largest error {:.3e}", worst.error);
    }
    // A closed pipe must not hide a failed verification.
    let reported = args.attention.report(&options, &outcome, fields, &summary);
    if let Some(worst) = worst {
        ensure!(
            worst.error <= tolerance,
            "verification failed: {worst}, over the tolerance of {tolerance}"
        );
    }
    reported
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    matches!((one.canonicalize(), other.canonicalize()), (Ok(one), Ok(other)) if one == other)
}

#[derive(Clone, Copy)]
enum Format {
    Npy,
    Safetensors,
}

impl Format {
    fn of(path: &Path) -> Result<Self> {
        match files::extension(path).as_str() {
            "npy" => Ok(Self::Npy),
            "safetensors" => Ok(Self::Safetensors),
            _ => Err(exit::usage(format!(
                "--output {} must end in .npy or .safetensors",
                path.display()
            ))),
        }
    }

    fn write<T: Element>(self, file: &mut OutputFile, shape: &[usize], values: &[T]) -> Result<()> {
        match self {
            Self::Npy => npy::write(file, shape, values),
            Self::Safetensors => safetensors::write(file, shape, values),
        }
    }
}
