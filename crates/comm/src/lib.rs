#![doc = include_str!("../README.md")]

mod comm;
pub mod conformance;
mod error;
mod op;
pub mod progress;
mod solo;
mod staged;
pub mod transport;

pub use comm::{Comm, Counts, Transfer};
pub use error::{Departure, Error, Result};
pub use op::Op;
pub use solo::Solo;
pub use staged::Staged;
