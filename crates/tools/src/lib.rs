#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

pub mod attend;
pub mod collective_bench;
pub mod doctor;
pub mod measure;
