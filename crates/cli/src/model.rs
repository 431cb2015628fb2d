//! The commands that run a model, and the options that they share.

pub(crate) mod batch;
pub(crate) mod bench;
pub(crate) mod chat;
pub(crate) mod embed;
pub(crate) mod generate;
pub(crate) mod logits;
pub(crate) mod perplexity;
mod prompts;
mod reply;
pub(crate) mod serve;
mod texts;
pub(crate) mod tokenize;

use std::num::NonZeroUsize;
use std::str::FromStr;

use anyhow::Result;
use headspan_engine::text::Speculation;
use headspan_engine::text::hub::Progress;
use headspan_engine::{
    Activations, Engine, EngineOptions, Error as EngineError, Job, KvCache, ModelSource,
    RopeScaling, SharedEngine, WeightFormat,
};
use headspan_parallel::Work;
use headspan_parallel::cost::Request;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::compute::ComputeArgs;
use crate::profile::ProfileArgs;
use crate::strategy::{StrategyArgs, one_of};
use crate::{exit, output, size};

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
struct ModelArgs {
    /// A folder, a GGUF file, or a repository of the Hugging Face hub: OWNER/REPO, with :QUANT for
    /// a GGUF, or its address
    #[arg(long, value_name = "NAME", default_value = "Qwen/Qwen3-0.6B", value_hint = clap::ValueHint::AnyPath)]
    model: String,
    /// The repository's branch, tag or commit [default: main]
    #[arg(long)]
    revision: Option<String>,
    #[command(flatten)]
    precision: PrecisionArgs,
    /// The most tokens in a sequence [default: the model's]
    #[arg(long, value_name = "N")]
    context: Option<NonZeroUsize>,
    /// Lengthen the model's context; add :N for the length that it was trained on
    #[arg(long, value_name = "yarn:FACTOR")]
    rope_scaling: Option<RopeScaling>,
    /// The most KV cache on a rank, such as 2G [default: most of the free memory]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    cache_memory: Option<usize>,
    /// Draft tokens by lookup in the context; auto does wherever that cannot change a reply
    #[arg(long, value_name = "HOW", default_value = "auto",
        value_parser = one_of::<Speculation>(&["auto", "off", "lookup"]))]
    speculate: Speculation,
    /// A smaller model with the same tokenizer, to draft tokens
    #[arg(long, value_name = "NAME")]
    draft_model: Option<String>,
    #[command(flatten)]
    strategy: StrategyArgs,
    #[command(flatten)]
    compute: ComputeArgs,
    #[command(flatten)]
    profile: ProfileArgs,
    /// What `auto` is chosen for.
    #[arg(skip)]
    request: Request,
}

#[derive(clap::Args)]
pub(crate) struct PrecisionArgs {
    /// The checkpoint's own type, or 8-bit blocks made while loading
    #[arg(long, value_name = "TYPE", default_value = "native",
        value_parser = one_of::<WeightFormat>(&["native", "q8"]))]
    weights: WeightFormat,
    /// The type of cached keys and values; auto has 16 bits
    #[arg(long, value_name = "TYPE", default_value = "auto",
        value_parser = one_of::<KvCache>(&["auto", "f32", "f16", "bf16", "q8"]))]
    kv_cache: KvCache,
    /// What linear layers and a prefill's attention round their inputs to; auto is q8 for a
    /// GGUF's block weights, and for others bf16 where that is faster
    #[arg(long, value_name = "TYPE", default_value = "auto",
        value_parser = one_of::<Activations>(&["auto", "f32", "bf16", "q8"]))]
    activations: Activations,
}

impl PrecisionArgs {
    pub(crate) fn apply(&self, options: &mut EngineOptions) {
        options.weights = self.weights;
        options.kv_cache = self.kv_cache;
        options.activations = self.activations;
    }
}

impl ModelArgs {
    fn source(&self) -> ModelSource {
        self.model.as_str().into()
    }

    /// Runs `work` on the loaded model, in the process of rank 0. That process first runs
    /// `prepare`, so that a wrong path fails before a long download, and not after it.
    fn run<T>(
        &self,
        source: ModelSource,
        sequences: Option<NonZeroUsize>,
        prepare: impl FnOnce() -> Result<T>,
        work: impl FnOnce(&mut Engine, T) -> Result<()>,
    ) -> Result<()> {
        self.run_to_end(source, sequences, prepare, work)?;
        self.profile.report(1).map(drop)
    }

    /// Like [`run`](Self::run), for an engine that serves many threads.
    fn run_shared<T>(
        &self,
        source: ModelSource,
        max_queue: usize,
        prepare: impl FnOnce() -> Result<T>,
        work: impl FnOnce(&SharedEngine, T) -> Result<()>,
    ) -> Result<()> {
        if let Some((engine, prepared)) = self.load(source, None, prepare)? {
            let engine = engine.share(max_queue)?;
            let worked = work(&engine, prepared);
            // A rank's failure is the cause of whatever went wrong with the work.
            engine.close()?;
            worked?;
        }
        self.profile.report(1).map(drop)
    }

    /// Like [`run`](Self::run), but returns what `work` gave and leaves the profile to the caller.
    fn run_to_end<T, R>(
        &self,
        source: ModelSource,
        sequences: Option<NonZeroUsize>,
        prepare: impl FnOnce() -> Result<T>,
        work: impl FnOnce(&mut Engine, T) -> Result<R>,
    ) -> Result<Option<R>> {
        let Some((mut engine, prepared)) = self.load(source, sequences, prepare)? else {
            return Ok(None);
        };
        let result = work(&mut engine, prepared)?;
        engine.close()?;
        Ok(Some(result))
    }

    /// Gives the engine and what `prepare` gave, in the process of rank 0.
    fn load<T>(
        &self,
        source: ModelSource,
        sequences: Option<NonZeroUsize>,
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<Option<(Engine, T)>> {
        let source = at_revision(source, self.revision.as_ref())?;
        let mut options = self.options()?;
        options.sequences = sequences.unwrap_or(options.sequences);
        let job = Job::start(&options).map_err(|error| match error {
            EngineError::CpuOnly { .. } | EngineError::Range { .. } => exit::usage(error),
            error => error.into(),
        })?;
        let prepared = job.holds_root().then(prepare).transpose()?;
        let mut download = DownloadBar::default();
        let engine = job.load(&source, &mut |progress| {
            if prepared.is_some() {
                download.show(progress);
            }
        });
        drop(download);
        Ok(engine?.zip(prepared))
    }

    fn options(&self) -> Result<EngineOptions> {
        let mut options = EngineOptions::default();
        options.launch = self.compute.options()?;
        (options.split, options.algorithm) =
            self.strategy.resolve(Work::Model, &mut options.launch)?;
        options.launch.profiler = self.profile.profiler(&options.launch)?;
        options.request = self.request;
        self.precision.apply(&mut options);
        options.context = self.context;
        options.rope_scaling = self.rope_scaling;
        options.cache_memory = self.cache_memory.map(|bytes| bytes as u64);
        options.speculation = self.speculate;
        options.draft_model = self.draft_model.as_ref().map(ModelSource::from);
        Ok(options)
    }
}

fn at_revision(mut source: ModelSource, asked: Option<&String>) -> Result<ModelSource> {
    match (&mut source, asked) {
        (ModelSource::Hub { revision, .. }, Some(asked)) => revision.clone_from(asked),
        (_, Some(_)) => return Err(exit::usage("--revision is only for a model on the hub")),
        (_, None) => {}
    }
    Ok(source)
}

/// A bar for the file being downloaded, or off a terminal one line for each file.
#[derive(Default)]
struct DownloadBar(Option<ProgressBar>);

impl DownloadBar {
    fn show(&mut self, progress: Progress<'_>) {
        self.0.take_if(|bar| bar.message() != progress.file);
        let bar = self.0.get_or_insert_with(|| {
            let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
            let bar = ProgressBar::new(progress.total);
            if bar.is_hidden() {
                output::note(format_args!("downloading {}", progress.file));
            }
            bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
                .with_message(progress.file.to_owned())
                .with_finish(ProgressFinish::AndClear)
        });
        bar.set_position(progress.done);
    }
}

/// Token ids, as `1,2,3` or as a JSON list.
#[derive(Clone)]
struct TokenIds(Vec<u32>);

impl FromStr for TokenIds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ids = text.trim().trim_matches(['[', ']']).split(',').map(str::trim);
        let parse = |id: &str| id.parse().map_err(|_| format!("`{id}` is not a token id"));
        ids.map(parse).collect::<Result<_, _>>().map(Self)
    }
}
