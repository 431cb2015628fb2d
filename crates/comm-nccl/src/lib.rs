#![doc = include_str!("../README.md")]

mod bootstrap;
mod comm;
mod error;
mod gpu;
mod group;
mod library;
mod meeting;
mod session;
#[cfg(test)]
mod tests;
mod watchdog;

pub use bootstrap::open_gpu;
pub use comm::NcclComm;
pub use error::StartError;
pub use library::{Version, version};
