//! CUDA's operations, the model and NCCL: on a GPU, and without one on an emulator.

mod emulated;
#[path = "../../../attention-cuda/tests/emulator/mod.rs"]
mod emulator;
#[cfg(feature = "mpi")]
#[path = "../../../launch/examples/nccl_all_reduce.rs"]
mod example;
mod launches;

mod needs_gpu {
    mod model;
    #[cfg(feature = "mpi")]
    mod needs_mpi;
    mod ops;
    mod requests;
    mod wide;
}

/// The largest difference. NaN fails.
#[track_caller]
fn error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let errors = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
    errors.inspect(|error| assert!(!error.is_nan())).fold(0.0, f32::max)
}
