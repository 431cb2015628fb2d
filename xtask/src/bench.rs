//! `cargo xtask bench` and `cargo xtask hosts`.

mod binary;
mod child;
pub(crate) mod hosts;
mod network;
