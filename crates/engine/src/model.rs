//! A model on its ranks, behind a handle.
//!
//! The ranks run on threads of their own and only obey (`service`). The caller's thread downloads,
//! tokenizes and samples, and talks to rank 0 (`job`). So threads and MPI processes run the same
//! code, and the handle is `Send` although communicators are not.

mod backend;
mod cuda_backend;
mod engine;
mod error;
mod job;
mod memory;
mod options;
mod protocol;
mod service;
mod source;

pub use engine::{Engine, Generation, Timing};
pub use error::EngineError;
pub use job::{Job, RankedModel};
pub use options::{EngineOptions, KvCache, Setup};
pub use source::ModelSource;

type Result<T, E = EngineError> = std::result::Result<T, E>;
