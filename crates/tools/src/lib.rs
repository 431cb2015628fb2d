#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod attend;
#[doc(hidden)]
pub mod collective_bench;
#[doc(hidden)]
pub mod doctor;
#[doc(hidden)]
pub mod measure;
