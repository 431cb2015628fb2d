//! Collectives over MPI. Without the feature `mpi` this crate is empty.
//!
#![cfg(feature = "mpi")]
#![doc = include_str!("../README.md")]

mod collectives;
mod comm;
mod heartbeat;
mod options;
mod raw;
mod requests;
mod session;
mod watchdog;

pub use comm::MpiComm;
pub use mpi;
pub use options::MpiOptions;
pub use session::{Mpi, version};
