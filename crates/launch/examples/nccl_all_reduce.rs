//! One GPU for each process, and an all-reduce of 32 Mi floats (128 MiB) over NCCL.
//!
//! ```sh
//! cargo build --release -p headspan-launch --features mpi --example nccl_all_reduce
//! mpirun -np 8 target/release/examples/nccl_all_reduce
//! ```

use std::error::Error;
use std::process::ExitCode;

use headspan_launch::{Comm, CommKind, Device, DeviceKind, LaunchOptions, Op, Rank, Ranks};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const LEN: usize = 32 << 20;

pub(crate) fn main() -> ExitCode {
    // Launching starts MPI, chooses each GPU by local rank, and bootstraps NCCL over MPI.
    let mut options = LaunchOptions::default();
    (options.device, options.comm) = (DeviceKind::Cuda, CommKind::Nccl);
    match Ranks::run(&options, all_reduce) {
        Ok(Some(ranks)) => println!("all {LEN} sums are right on each of {ranks} ranks"),
        Ok(None) => {}
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn all_reduce(rank: Rank) -> Result<usize> {
    let gpu = rank.gpu.ok_or("CUDA was asked for")?;
    let (device, comm, ranks) = (&gpu.device, &gpu.comm, gpu.comm.size());

    // Whole numbers that differ by rank and by place, and whose sums f32 holds exactly.
    let term = |rank: usize, index: usize| ((index + 7 * rank) % 251 + 1) as f32;
    let terms: Vec<f32> = (0..LEN).map(|index| term(comm.rank(), index)).collect();
    let (input, mut output) = (device.buffer(&terms)?, device.zeros::<f32>(LEN)?);

    comm.all_reduce::<f32>(Some(&input), &mut output, Op::Sum)?;
    comm.wait()?;

    for (index, sum) in device.to_vec::<f32>(&output)?.into_iter().enumerate() {
        let expected: f32 = (0..ranks).map(|rank| term(rank, index)).sum();
        if sum != expected {
            return Err(format!("rank {} has {sum} at {index}, not {expected}", comm.rank()).into());
        }
    }
    // Rank 0 reports success only once every rank has checked.
    comm.barrier()?;
    Ok(ranks)
}
