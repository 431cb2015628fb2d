//! This binary's GPU tests, on the emulator.

use crate::emulator::passes;

#[test]
#[ignore = "needs a C++ compiler"]
fn the_operations_pass_needs_cxx() {
    passes("needs_gpu::ops::", &[]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_model_passes_needs_cxx() {
    passes("needs_gpu::model::", &[]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_model_with_wide_heads_passes_needs_cxx() {
    passes("needs_gpu::wide::", &[]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_scheduler_passes_needs_cxx() {
    passes("needs_gpu::requests::", &[]);
}

#[test]
#[ignore = "needs a C++ compiler and MPI"]
#[cfg(feature = "mpi")]
fn processes_pass_needs_cxx_needs_mpi() {
    // The example would write gigabytes of messages.
    passes("needs_gpu::needs_mpi::", &["the_example"]);
}
