//! The CUDA kernels against the serial reference: on a GPU, and without one on an emulator.

#[path = "../emulator/mod.rs"]
mod emulator;
mod support;

/// The emulator runs these too.
mod needs_gpu {
    mod cache;
    mod cases;
    mod device;
    mod laws;
    mod refusals;
    mod tensors;
}
mod large;

use headspan_cuda::Cuda;

#[test]
fn a_gpu_that_is_not_there_is_a_clear_error() {
    let error = Cuda::new(1000).unwrap_err().to_string();
    let causes = ["libcuda.so.1 was not found", "could not find a GPU", "there is no GPU 1000"];
    assert!(causes.iter().any(|cause| error.contains(cause)), "{error}");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_gpu_tests_pass_on_the_emulator_needs_cxx() {
    emulator::passes("needs_gpu::", &[]);
}
