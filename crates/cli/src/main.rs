//! The `headspan` command.

fn main() {}
