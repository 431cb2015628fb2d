#![doc = include_str!("../README.md")]

mod checkpoint;
mod config;
mod error;
mod forward;
mod model;
mod readout;
mod schedule;
mod weights;

pub use checkpoint::{Checkpoint, CheckpointError, Tensor};
pub use config::{Config, ConfigError, Rope, RopeScaling};
pub use error::{Error, Result};
pub use model::{Feed, Model, ModelOptions};
pub use readout::{Prediction, Readout};
pub use weights::{SharedWeights, weight_bytes};
