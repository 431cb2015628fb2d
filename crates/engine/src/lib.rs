//! Loads a model on any number of ranks and streams its replies.

pub mod launch;
