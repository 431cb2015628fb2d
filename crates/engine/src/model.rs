//! A model on its ranks, behind a handle.
//!
//! The ranks run on threads of their own and only obey (`service`). The caller's thread downloads,
//! tokenizes and samples, and talks to rank 0 (`job`). So threads and MPI processes run the same
//! code, and the handle is `Send` although communicators are not.

mod backend;
mod budget;
mod cuda_backend;
mod engine;
mod error;
mod failure;
mod generation;
mod job;
mod options;
mod perplexity;
mod protocol;
mod ranked;
mod service;
mod shared;
mod source;

pub use engine::{Engine, Timing};
pub use error::{Error, Result};
pub use generation::Generation;
pub use job::Job;
pub use options::{EngineOptions, KvCache, Setup};
pub use perplexity::Perplexity;
use ranked::RankedModel;
pub use shared::{SharedEngine, Ticket};
pub use source::ModelSource;
