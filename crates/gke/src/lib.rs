#![doc = include_str!("../README.md")]

mod check;
mod error;
mod job;
mod names;
mod setup;
mod stack;
mod verify;
mod yaml;

pub use check::{CheckedPod, Checker, Finding, Report, Severity};
pub use error::{Error, Result};
pub use job::Job;
pub use setup::{Setup, SetupFile, SetupFiles};
pub use stack::Stack;
pub use verify::{Comparison, Verdict, Verifier};
