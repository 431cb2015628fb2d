//! Collectives between threads over shared memory.
