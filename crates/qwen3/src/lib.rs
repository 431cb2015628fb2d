//! Qwen3 and Llama: configuration, checkpoints and one forward pass for any device and rank count.

mod checkpoint;
mod config;

pub use checkpoint::{Checkpoint, CheckpointError, Tensor};
pub use config::{Config, ConfigError, Rope, RopeScaling};
