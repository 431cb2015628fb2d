//! Splits the keys in two, attends to each part, and merges the partial results.

use headspan_attention_cpu::{CpuAttention, Error, Mask, Options};
use ndarray::{Array2, s};

fn main() -> Result<(), Error> {
    let (tokens, cut) = (1000, 400);
    let wave =
        |phase: f32| Array2::from_shape_fn((tokens, 64), |(t, d)| (phase + (t * d) as f32).sin());
    let (q, k, v) = (wave(0.0), wave(1.0), wave(2.0));
    let (mut kernel, options) = (CpuAttention::default(), Options::new(Mask::causal()));

    let mut attend_to = |keys: std::ops::Range<usize>| {
        // The mask needs to know where this part lies in the whole.
        let options = options.clone().with_key_part(keys.start, tokens);
        kernel.compute_partial(&q, k.slice(s![keys.clone(), ..]), v.slice(s![keys, ..]), &options)
    };
    let mut merged = attend_to(0..cut)?;
    merged.merge(&attend_to(cut..tokens)?)?;

    let difference = merged.values - attend_to(0..tokens)?.values;
    let largest = difference.fold(0.0, |largest, error| error.abs().max(largest));
    println!("the merged result differs from the unsplit one by at most {largest:e}");
    Ok(())
}
