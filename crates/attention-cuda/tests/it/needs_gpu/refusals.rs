//! What the kernels cannot take is refused by name.

use headspan_attention::*;
use headspan_attention_cuda::{CudaAttention, Rung};
use headspan_tensor::{DType, Device, Element, f16};

use crate::support::{Inputs, gpu};

#[test]
#[ignore = "needs a GPU"]
fn a_forced_kernel_refuses_what_it_cannot_take() {
    let problem = Problem::new(Heads::new(1, 1, 64), [(3, 9)]);
    let inputs = Inputs::<f32, f32>::new(&problem, Order::TokenMajor, 0);
    let forced = CudaAttention::new(gpu()).unwrap().with_rung(Rung::Flash);
    let refusal = forced.and_then(|mut kernel| inputs.answer_after(&mut kernel, 0)).unwrap_err();
    let cause = match Rung::Flash.runs_on(gpu().card().capability) {
        true => "the flash kernel needs keys and values in f16 or bf16",
        false => "the flash kernel cannot run at",
    };
    assert!(refusal.to_string().starts_with(cause), "{refusal}");
}

#[test]
#[ignore = "needs a GPU"]
fn int8_and_short_buffers_are_refused() {
    let (gpu, heads) = (gpu(), Heads::new(1, 1, 64));
    let mut kernel = CudaAttention::new(gpu.clone()).unwrap();
    let refusal = kernel.cache(CacheShape { layers: 1, heads, dtype: DType::I8 }).unwrap_err();
    assert_eq!(refusal.to_string(), "a KV cache on CUDA cannot be i8 here");

    fn refusal_of<K: Storage<Accumulator = f32> + Element>(
        kernel: &mut CudaAttention,
        keys: usize,
    ) -> String {
        let (gpu, layout) = (kernel.device().clone(), Layout::packed(1, 64));
        let plan = kernel.plan(&Problem::new(Heads::new(1, 1, 64), [(1, keys)])).unwrap();
        let (q, k, mut out) =
            (gpu.zeros::<f32>(64).unwrap(), gpu.zeros::<K>(64).unwrap(), gpu.zeros(64).unwrap());
        let (q, k) = (Operand::new(&*q, layout), Operand::new(&*k, layout));
        kernel.attend::<f32, K>(&plan, q, k, k, Output::new(&mut *out)).unwrap_err().to_string()
    }
    assert_eq!(refusal_of::<i8>(&mut kernel, 1), "keys and values on CUDA cannot be i8 here");
    assert_eq!(refusal_of::<f16>(&mut kernel, 2), "k holds 64 elements, but 128 are needed");
}
