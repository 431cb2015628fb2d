//! Exact attention on the CPU: SIMD flash and three-pass kernels over ndarray views.
