//! Sets up, tests, builds and benchmarks the workspace.

fn main() {}
