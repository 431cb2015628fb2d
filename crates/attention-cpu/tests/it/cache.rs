//! The KV cache, through the `Attention` trait.

use headspan_attention::*;
use headspan_tensor::{Cpu, DType};
use ndarray::{Array3, s};

use crate::{assert_close, kernels, random, reference};

const HEADS: Heads = Heads { query: 4, kv: 2, key_dim: 64, value_dim: 24 };
const TOKENS: usize = 300;

fn operand(tokens: &Array3<f32>, first: usize) -> Operand<'_, Cpu, f32> {
    let values = tokens.slice(s![first.., .., ..]).to_slice().unwrap();
    Operand::new(values, Layout::packed(tokens.dim().1, tokens.dim().2))
}

/// Appends tokens `new` of sequence 7 to layer 1 and attends to the cache.
fn step<A: Attention>(
    kernel: &mut A,
    cache: &mut A::Cache,
    [q, k, v]: &[Array3<f32>; 3],
    new: std::ops::Range<usize>,
) -> Result<Vec<f32>> {
    let mut problem = Problem::new(HEADS, [(new.len(), new.end)]).with_mask(Mask::causal());
    problem.sequences[0].id = 7;
    let plan = kernel.plan(&problem)?;
    kernel.reserve(cache, &plan)?;
    kernel.append(cache, 1, &plan, operand(k, new.start), operand(v, new.start))?;
    let mut result = vec![f32::NAN; problem.rows() * HEADS.value_dim];
    kernel.attend_cached(cache, 1, &plan, operand(q, new.start), Output::new(&mut result[..]))?;
    Ok(result)
}

#[test]
fn chunks_and_single_tokens_equal_one_pass_whatever_stale_slots_hold() {
    let data = [random((TOKENS, 4, 64), 1), random((TOKENS, 2, 64), 2), random((TOKENS, 2, 24), 3)];
    let nan = data.clone().map(|array| array * f32::NAN);
    let problem = Problem::new(HEADS, [(TOKENS, TOKENS)]).with_mask(Mask::causal());
    let mut exact = vec![f32::NAN; problem.rows() * HEADS.value_dim];
    let [q, k, v] = data.each_ref().map(|array| operand(array, 0));
    reference().attend(&problem, q, k, v, Output::new(&mut exact[..])).unwrap();

    for (dtype, rounding) in
        [(DType::F32, 1e-6), (DType::F16, 4e-3), (DType::Bf16, 3e-2), (DType::I8, 5e-2)]
    {
        let shape = CacheShape { layers: 2, heads: HEADS, dtype };
        let mut cache = reference().cache(shape).unwrap();
        let expected = step(&mut reference(), &mut cache, &data, 0..TOKENS).unwrap();
        assert_close(&expected, &exact, rounding, &dtype);

        for mut kernel in kernels(2) {
            let (mut cache, mut actual) = (kernel.cache(shape).unwrap(), Vec::new());
            for new in [0..100, 100..101, 101..127, 127..128, 128..129, 129..131, 131..TOKENS] {
                step(&mut kernel, &mut cache, &nan, new.start..TOKENS.min(new.end + 9)).unwrap();
                kernel.truncate(&mut cache, 7, new.start);
                actual.extend(step(&mut kernel, &mut cache, &data, new).unwrap());
            }
            assert_close(&actual, &expected, 1e-5, &(dtype, &kernel));
            assert_eq!(
                cache.bytes(),
                TOKENS.next_multiple_of(HostCache::PAGE) * shape.bytes_per_token()
            );

            kernel.truncate(&mut cache, 7, 0);
            assert_eq!(cache.bytes(), 0);
            let gap = step(&mut kernel, &mut cache, &data, 5..6).unwrap_err();
            assert_eq!(gap.to_string(), "the number of cached keys is 0, but 5 was expected");
        }
    }
}
