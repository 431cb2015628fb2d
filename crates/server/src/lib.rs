#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod api;
mod error;
mod http;
mod limits;
mod metrics;
mod wire;

pub use api::{Answer, Api};
pub use http::{ApiKey, ServerOptions, serve};
pub use limits::{MAX_BODY_BYTES, parse_request};
