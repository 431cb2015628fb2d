//! The `bench` commands.

pub(crate) mod attention;
pub(crate) mod collective;
