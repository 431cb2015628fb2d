//! `proptest` with a fixed seed, so that a test draws the same cases whatever starts it: Cargo, a
//! debugger, or a script on another host. Set `PROPTEST_RNG_SEED` to explore others.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub use upstream::proptest as unseeded;
use upstream::test_runner::{Config, RngSeed};
pub use upstream::*;

/// That of `proptest`, with this crate's [`proptest!`].
pub mod prelude {
    pub use upstream::prelude::*;

    pub use crate::proptest;
}

#[doc(hidden)]
pub fn seeded(config: Config) -> Config {
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(1), ..config },
        RngSeed::Fixed(_) => config,
    }
}

/// Defines property tests, as `proptest`'s own macro does.
#[macro_export]
macro_rules! proptest {
    (#![proptest_config($config:expr)] $($tests:tt)*) => {
        $crate::unseeded! { #![proptest_config($crate::seeded($config))] $($tests)* }
    };
    ($($tests:tt)*) => {
        $crate::proptest! { #![proptest_config(::core::default::Default::default())] $($tests)* }
    };
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    thread_local!(static DRAWN: RefCell<Vec<u64>> = RefCell::default());

    proptest! {
        fn draw(number: u64) {
            DRAWN.with_borrow_mut(|drawn| drawn.push(number));
        }
    }

    #[test]
    fn every_run_draws_the_same_cases() {
        let [first, second] = [(); 2].map(|()| {
            draw();
            DRAWN.take()
        });
        assert!(!first.is_empty() && first == second);
    }
}
