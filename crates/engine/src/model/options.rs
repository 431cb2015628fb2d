//! How a model is asked to run, and how it then does.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use headspan_attention_cpu::Algorithm;
use headspan_comm::Comm;
use headspan_generate::{Limits, Speculation};
use headspan_ops::{Activations, WeightFormat};
use headspan_parallel::cost::Request;
use headspan_parallel::{Partition, Split, Strategy};
use headspan_qwen3::{Checkpoint, Config, ModelOptions, RopeScaling};
use headspan_simd::Isa;
use headspan_tensor::DType;

use super::{Error, ModelSource, Result};
use crate::launch::{CommKind, DeviceKind, LaunchOptions, Rank};

/// Enough for decoding to be bound by arithmetic, after which more sequences only cost memory.
const DEFAULT_SEQUENCES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// Far above any real use, and few enough to count their tokens at once.
const MOST_SEQUENCES: usize = 1 << 20;

/// How to run a model. A [`KvCache::F32`] with [`Activations::F32`] is the exact mode.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Where the ranks run.
    pub launch: LaunchOptions,
    /// How they split the work.
    pub split: Split,
    /// How attention is computed.
    pub algorithm: Algorithm,
    /// How weights are held.
    pub weights: WeightFormat,
    /// How keys and values are held.
    pub kv_cache: KvCache,
    /// What linear layers round their input to. On the CPU, a prefill's attention rounds its
    /// factors alike, unless the cache is f32.
    pub activations: Activations,
    /// The most tokens in a sequence; by default the model's. A cache takes memory as it fills.
    pub context: Option<NonZeroUsize>,
    /// Replaces the model's own RoPE scaling.
    pub rope_scaling: Option<RopeScaling>,
    /// The most prompts that run at once, 64 by default. The rest of a batch wait their turn.
    pub sequences: NonZeroUsize,
    /// What an automatic strategy is chosen for; by default a turn of a conversation.
    pub request: Request,
    /// The most bytes of KV cache on a rank; by default 90% of what the weights leave.
    pub cache_memory: Option<u64>,
    /// Whether to draft tokens by lookup in the context.
    pub speculation: Speculation,
    /// A smaller model with the same tokenizer, to draft tokens. It runs beside rank 0, and has a
    /// quarter of the cache's memory.
    pub draft_model: Option<ModelSource>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            launch: LaunchOptions::default(),
            split: Split::default(),
            algorithm: Algorithm::default(),
            weights: WeightFormat::default(),
            kv_cache: KvCache::default(),
            activations: Activations::default(),
            context: None,
            rope_scaling: None,
            sequences: DEFAULT_SEQUENCES,
            request: Request::default(),
            cache_memory: None,
            speculation: Speculation::default(),
            draft_model: None,
        }
    }
}

impl EngineOptions {
    /// Fails if no model could run with these options.
    pub fn check(&self) -> Result<()> {
        self.launch.check()?;
        Error::check_range("the number of sequences", self.sequences.get(), MOST_SEQUENCES)?;
        let (option, instead) = match self {
            _ if self.launch.device != DeviceKind::Cuda => return Ok(()),
            Self { weights: WeightFormat::Q8, .. } => ("--weights q8", "native"),
            Self { activations: Activations::Q8, .. } => ("--activations q8", "auto, bf16 or f32"),
            Self { kv_cache: KvCache::Q8, .. } => ("--kv-cache q8", "bf16, f16 or f32"),
            Self { split: Split { measures_shares: true, .. }, .. } => ("--shares auto", "a list"),
            Self { algorithm: Algorithm::Standard, .. } => {
                ("--attention-algo standard", "online_softmax or serial")
            }
            _ => return Ok(()),
        };
        Err(Error::CpuOnly { option, instead })
    }

    /// The options of the draft model: the same formats, on one rank in this process.
    pub(super) fn for_draft_model(&self) -> Self {
        let mut launch = self.launch.clone();
        (launch.ranks, launch.comm, launch.profiler) = (None, CommKind::Shm, None);
        let split = Split::default();
        Self { launch, split, context: None, rope_scaling: None, draft_model: None, ..self.clone() }
    }

    /// What all ranks must have in common, beyond what launching compares.
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        fn or_default(value: Option<impl ToString>) -> String {
            value.map_or("the default".into(), |value| value.to_string())
        }
        vec![
            ("--parallel-strategy", self.split.strategy.to_string()),
            ("--grid", or_default(self.split.grid)),
            ("--shares", or_default(self.split.shares.as_ref())),
            ("--shares auto", self.split.measures_shares.to_string()),
            ("whether the link is slow", self.split.slow_link.to_string()),
            ("--attention-algo", self.algorithm.to_string()),
            ("--weights", self.weights.to_string()),
            ("--kv-cache", self.kv_cache.to_string()),
            ("--activations", self.activations.to_string()),
            ("--context", or_default(self.context)),
            ("--rope-scaling", or_default(self.rope_scaling)),
            ("the number of sequences", self.sequences.to_string()),
        ]
    }

    pub(super) fn limits(&self, config: &Config) -> Result<Limits> {
        let context = self.context.map_or(config.context, NonZeroUsize::get);
        if context > config.context {
            return Err(Error::Context { actual: context, most: config.context });
        }
        Ok(Limits { vocabulary: config.vocabulary, context, sequences: self.sequences.get() })
    }
}

/// The type of cached keys and values.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvCache {
    /// The 16-bit type that suits the device.
    #[default]
    Auto,
    /// No rounding.
    F32,
    /// 11 significant bits, up to 65,504.
    F16,
    /// 8 significant bits, with the range of f32.
    Bf16,
    /// 8-bit blocks with a scale each.
    Q8,
}

impl KvCache {
    const ALL: [Self; 5] = [Self::Auto, Self::F32, Self::F16, Self::Bf16, Self::Q8];

    /// Whoever asks for an f32 cache wants attention unrounded, whatever the activations are.
    pub(crate) fn allows_bf16_products(self) -> bool {
        self != Self::F32
    }

    /// The elements, unless that is left to the device.
    pub(crate) fn dtype(self) -> Option<DType> {
        match self {
            Self::Auto => None,
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::Bf16 => Some(DType::Bf16),
            Self::Q8 => Some(DType::I8),
        }
    }
}

impl fmt::Display for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype() {
            None => f.pad("auto"),
            Some(DType::I8) => f.pad("q8"),
            Some(float) => float.fmt(f),
        }
    }
}

impl FromStr for KvCache {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let expected = "one of auto, f32, f16, bf16 and q8";
        let known = Self::ALL.into_iter().find(|cache| cache.to_string() == name);
        known.ok_or_else(|| Error::Parse { text: name.into(), expected })
    }
}

/// How a loaded model runs. Nothing in it is `Auto`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Setup {
    /// The ranks in all processes.
    pub ranks: usize,
    /// The threads of rank 0.
    pub threads: usize,
    /// The model of rank 0's GPU, if the device is CUDA.
    pub gpu: Option<String>,
    /// The instruction set.
    pub isa: Isa,
    /// How the ranks split the work.
    pub strategy: Strategy,
    /// How weights are held.
    pub weights: WeightFormat,
    /// How keys and values are held.
    pub kv_cache: KvCache,
    /// What linear layers round their input to. On the CPU, a prefill's attention rounds its
    /// factors alike, unless the cache is f32.
    pub activations: Activations,
    /// What the model has room for.
    pub limits: Limits,
}

/// What a back end makes of the options that say `Auto`.
pub(super) struct Automatic {
    pub(super) kv_cache: KvCache,
    pub(super) activations: Activations,
}

impl Setup {
    pub(super) fn new(
        rank: &Rank,
        options: &EngineOptions,
        checkpoint: &Checkpoint,
        partition: &Partition,
        automatic: Automatic,
    ) -> Result<Self> {
        let EngineOptions { weights, kv_cache, activations, .. } = *options;
        Ok(Self {
            ranks: rank.comm.size(),
            threads: rank.cpu.threads(),
            gpu: rank.gpu.as_ref().map(|gpu| gpu.device.card().name.clone()),
            isa: rank.isa,
            strategy: partition.strategy(),
            weights,
            kv_cache: if kv_cache == KvCache::Auto { automatic.kv_cache } else { kv_cache },
            activations: if activations == Activations::Auto {
                automatic.activations
            } else {
                activations
            },
            limits: options.limits(checkpoint.config())?,
        })
    }

    pub(super) fn model_options(&self) -> ModelOptions {
        let mut options = ModelOptions::default();
        options.kv_cache = self.kv_cache.dtype().unwrap_or(options.kv_cache);
        options.context = Some(self.limits.context);
        options
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, threads, isa, strategy, weights, kv_cache, activations, .. } = self;
        let place = self.gpu.clone().unwrap_or_else(|| isa.to_string());
        write!(
            f,
            "{weights} weights, {activations} activations and {kv_cache} cache on {place}; "
        )?;
        write!(f, "strategy: {strategy}; ranks: {ranks}; threads per rank: {threads}")
    }
}
