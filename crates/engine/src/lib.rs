#![doc = include_str!("../README.md")]

pub mod launch;
mod model;
pub mod profile;

// The `headspan` command's tools, which are here because they name back ends. What is hidden is no
// promise, so the command depends on one exact version of this crate.
#[doc(hidden)]
pub mod attend;
#[doc(hidden)]
pub mod collective_bench;
#[doc(hidden)]
pub mod doctor;
#[doc(hidden)]
pub mod plan;

pub use headspan_attention_cpu::Algorithm;
pub use headspan_generate as text;
pub use headspan_ops::{Activations, WeightFormat};
pub use headspan_parallel::cost::Request;
pub use headspan_parallel::{GridShape, Shares, Split, Strategy};
pub use headspan_qwen3::{CheckpointError, Config, ConfigError, RopeScaling};
#[doc(hidden)]
pub use model::Timing;
pub use model::{
    Engine, EngineOptions, Error, Generation, Job, KvCache, ModelSource, Result, Setup,
};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/crates.md")]
struct Manual;
