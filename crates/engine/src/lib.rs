#![doc = include_str!("../README.md")]

pub mod attend;
pub mod collective_bench;
pub mod doctor;
pub mod launch;
mod model;
pub mod plan;
pub mod profile;

pub use headspan_attention_cpu::Algorithm;
pub use headspan_generate as text;
pub use headspan_ops::{Activations, WeightFormat};
pub use headspan_parallel::{GridShape, Shares, Split, Strategy};
pub use headspan_qwen3::{Config, RopeScaling};
pub use model::{
    Engine, EngineError, EngineOptions, Generation, Job, KvCache, ModelSource, RankedModel, Setup,
    Timing,
};
