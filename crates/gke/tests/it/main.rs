//! The crate as its users call it.

mod check;
mod formats;
mod image;
mod job;
mod kubernetes;
mod mistakes;
mod setup;
mod support;
mod verify;
