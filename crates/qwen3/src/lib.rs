#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod buffers;
mod checkpoint;
mod config;
mod error;
mod feed;
mod forward;
mod layer;
mod mixture;
mod model;
mod next;
mod qkv;
mod readout;
mod rotary;
mod schedule;
mod weights;

pub use checkpoint::{Checkpoint, CheckpointError, Tensor};
pub use config::{Config, ConfigError, Experts, Multipliers, Rope, RopeScaling};
pub use error::{Error, Result};
pub use feed::{Prediction, Readout};
pub use headspan_feed::{Candidate, Feed, Input, Output, Values, Want};
pub use model::{Model, ModelOptions};
pub use weights::{SharedWeights, weight_bytes};
