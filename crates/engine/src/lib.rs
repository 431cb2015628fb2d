//! Loads a model on any number of ranks and streams its replies.

pub mod attend;
pub mod collective_bench;
pub mod doctor;
pub mod launch;
