//! The `bench` commands.

pub(crate) mod collective;
