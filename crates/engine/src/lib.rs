#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod model;
// What is hidden is no promise, so the command depends on one exact version of this crate.
#[doc(hidden)]
pub mod plan;
mod shares;

pub use headspan_attention_cpu::Algorithm;
pub use headspan_generate as text;
pub use headspan_launch::{self as launch, profile};
pub use headspan_ops::{Activations, WeightFormat};
pub use headspan_parallel::cost::Request;
pub use headspan_parallel::{GridShape, Shares, Split, Strategy};
pub use headspan_qwen3::{CheckpointError, Config, ConfigError, RopeScaling};
#[doc(hidden)]
pub use headspan_tools::{attend, collective_bench, doctor};
#[doc(hidden)]
pub use model::Timing;
pub use model::{
    Engine, EngineOptions, Error, Generation, Job, KvCache, ModelSource, Perplexity, Result, Setup,
    SharedEngine, Ticket,
};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/crates.md")]
struct Manual;
