//! What the kernels rely on of `headspan-cuda`.

use headspan_cuda::{Launch, Program, Stopwatch};
use headspan_tensor::{Block, Cpu, Device, Error, Result};

use crate::support::{gpu, random};

#[test]
#[ignore = "needs a GPU"]
fn copies_equal_the_hosts() {
    fn copied<D: Device>(device: &D, block: Block) -> Result<Vec<f32>> {
        let (from, mut to) = (device.buffer(&random::<f32>(100, 0))?, device.zeros::<f32>(100)?);
        device.copy::<f32>(&from[3..100], &mut to[1..100], block)?;
        device.to_vec::<f32>(&to)
    }
    let rows = |rows, width, from_stride, to_stride| Block { rows, width, from_stride, to_stride };
    for block in [
        rows(0, 0, 0, 0),
        rows(1, 9, 0, 0),
        rows(4, 5, 5, 5),
        rows(4, 5, 7, 20),
        rows(3, 5, 0, 5),
        rows(9, 9, 20, 9),
    ] {
        assert_eq!(copied(&gpu(), block), copied(&Cpu::single_threaded(), block));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn too_little_memory_says_what_was_needed_and_free() {
    let gpu = gpu();
    let error = gpu.zeros::<f32>(1 << 42).unwrap_err();
    assert!(
        matches!(error, Error::OutOfMemory { needed, free: Some(_) } if needed == 1 << 44),
        "{error}"
    );
    assert_eq!(gpu.to_vec::<u8>(&gpu.zeros(3).unwrap()).unwrap(), [0; 3]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_runs_once_for_each_call_and_survives_a_failed_recording() -> Result<()> {
    const SOURCE: &str = r#"extern "C" __global__ void count(int* total) { ++*total; }"#;
    let (gpu, mut calls) = (gpu(), 0);
    let (count, total) =
        (gpu.kernel(&Program::new("count.cu", SOURCE), "count")?, gpu.zeros::<i32>(1)?);
    let mut step = || {
        gpu.step(Some(1), || {
            calls += 1;
            // SAFETY: the kernel takes a pointer to one integer.
            unsafe { count.launch(Launch::new([1; 3], 1), &[&total.address()]) }
        })
    };
    (0..5).try_for_each(|_| step())?;
    // A graph may hold the address of any stream's buffer.
    drop(crate::support::gpu().zeros::<u8>(1)?);
    (0..4).try_for_each(|_| step())?;

    gpu.step(Some(2), || gpu.synchronize())?;
    let refusal = gpu.step(Some(2), || gpu.synchronize()).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "a step that is recorded for replay cannot wait for the stream"
    );
    assert!(!Stopwatch::new(&gpu)?.time(step)?.is_zero());
    assert_eq!((gpu.to_vec::<i32>(&total)?, calls), (vec![10], 4));
    Ok(())
}
