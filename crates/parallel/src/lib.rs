//! Strategies that split attention and models over any number of ranks.
