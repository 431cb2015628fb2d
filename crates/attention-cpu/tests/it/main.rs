//! The SIMD kernels against the serial reference, on every instruction set of this CPU.

mod arrays;
mod cache;
mod cases;
mod laws;
mod masks;
mod order;

use headspan_attention_cpu::{Algorithm, Cpu, CpuAttention, Isa};
use headspan_tensor::Element;
use ndarray::{Array, Dimension, ShapeBuilder};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Each SIMD kernel on each instruction set.
fn kernels(threads: usize) -> Vec<CpuAttention> {
    let cpu = Cpu::new(threads).unwrap();
    let on = |isa, algorithm| {
        CpuAttention::new(cpu.clone()).with_algorithm(algorithm).with_isa(isa).unwrap()
    };
    let both = |isa| [on(isa, Algorithm::OnlineSoftmax), on(isa, Algorithm::Standard)];
    Isa::available().into_iter().flat_map(both).collect()
}

fn rounding_kernels(threads: usize) -> impl Iterator<Item = CpuAttention> {
    kernels(threads).into_iter().map(|kernel| kernel.with_bf16_products(true))
}

fn reference() -> CpuAttention {
    CpuAttention::default().with_algorithm(Algorithm::Serial)
}

/// Values of unit variance.
fn random<T: Element, D: Dimension>(shape: impl ShapeBuilder<Dim = D>, seed: u64) -> Array<T, D> {
    let mut rng = SmallRng::seed_from_u64(seed);
    Array::from_shape_simple_fn(shape, || T::from_f64(rng.random_range(-1.73..1.73)))
}

/// NaN fails, and an infinity must be matched exactly.
#[track_caller]
fn assert_close<'a, T: Element>(
    actual: impl IntoIterator<Item = &'a T>,
    expected: impl IntoIterator<Item = &'a T>,
    tolerance: f64,
    context: &dyn std::fmt::Debug,
) {
    let (actual, expected): (Vec<_>, Vec<_>) =
        (actual.into_iter().collect(), expected.into_iter().collect());
    assert_eq!(actual.len(), expected.len());
    for (index, (a, e)) in actual.into_iter().zip(expected).enumerate() {
        let close = a == e || (a.to_f64() - e.to_f64()).abs() <= tolerance;
        assert!(close, "{context:?}: element {index} is {a:?}, not {e:?}");
    }
}
