//! The crate against a scripted model, recorded templates and a small hub on the loopback address.

mod chat;
mod declared;
mod encoder;
mod files;
mod formats;
mod generation;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "hub")]
mod hub_network;
mod paged;
mod parser;
mod scheduler;
mod scripted;
mod template;

use headspan_generate::Options;
use proptest::test_runner::{Config, RngSeed};

fn options(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    change(&mut options);
    options
}

fn seeded() -> Config {
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, cause: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}
