//! Causal attention on `ndarray` arrays, with `headspan-attention-cpu` alone.

use headspan_attention_cpu::{CpuAttention, Error, Mask, Options};
use ndarray::Array3;

fn main() -> Result<(), Error> {
    // With equal scores, each result is the mean of the values so far: half of the token's own.
    let q = Array3::<f32>::zeros((4, 200, 32));
    let k = Array3::<f32>::ones((2, 200, 32));
    let v = Array3::from_shape_fn((2, 200, 8), |(_, token, _)| token as f32);

    let result = CpuAttention::default().compute(&q, &k, &v, &Options::new(Mask::causal()))?;
    assert_eq!(result.dim(), (4, 200, 8));
    for ((_, token, _), mean) in result.indexed_iter() {
        assert!((mean - token as f32 / 2.0).abs() < 1e-4, "token {token} has {mean}");
    }
    println!("all {} results are right", result.len());
    Ok(())
}
