//! Times all-gather and all-reduce in shared memory, through this crate, and directly on the `mpi`
//! crate, both blocking and polled. They take turns, and each figure is the median of its rounds.
//!
//! ```text
//! cargo build --release -p headspan-comm-mpi --features mpi --example against_mpi
//! mpirun -np 2 --bind-to none target/release/examples/against_mpi [--fresh]
//! ```
//!
//! With `--fresh` a rank rewrites its input before each call, as a real program does. The time
//! includes that.

use std::hint::black_box;
use std::time::{Duration, Instant};

use headspan_comm::{Comm, Counts, Op, Result};
use headspan_comm_mpi::{Mpi, MpiOptions};
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

const TIMEOUT: Duration = Duration::from_secs(300);
const ROUNDS: usize = 9;
/// Each round moves about this many bytes, in at most `MOST_CALLS` calls.
const ROUND_BYTES: usize = 64 << 20;
const MOST_CALLS: usize = 2000;

#[derive(Clone, Copy)]
struct Case {
    gathers: bool,
    bytes: usize,
    ranks: usize,
    fresh: bool,
}

impl Case {
    /// Microseconds for one `call` of an input and an output.
    fn time(self, mut call: impl FnMut(&[f32], &mut [f32]) -> Result<()>) -> Result<f64> {
        let part = self.bytes / size_of::<f32>() / self.ranks;
        let mut output = vec![1.0; part * self.ranks];
        let mut input = vec![1.0; if self.gathers { part } else { output.len() }];
        let calls = (ROUND_BYTES / self.bytes).min(MOST_CALLS);
        (0..calls.div_ceil(8)).try_for_each(|_| call(&input, &mut output))?;
        let start = Instant::now();
        for index in 0..calls {
            if self.fresh {
                input.fill(index as f32);
            }
            call(black_box(&input), black_box(&mut output))?;
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / calls as f64)
    }

    fn through(self, comm: &impl Comm) -> Result<f64> {
        self.time(|input, output| match self.gathers {
            true => comm.all_gather(Some(input), output, Counts::Equal),
            false => comm.all_reduce(Some(input), output, Op::Sum),
        })
    }

    fn blocking(self, world: &SimpleCommunicator) -> Result<f64> {
        self.time(|input, output| {
            match self.gathers {
                true => world.all_gather_into(input, output),
                false => world.all_reduce_into(input, output, SystemOperation::sum()),
            }
            Ok(())
        })
    }

    fn polled(self, world: &SimpleCommunicator) -> Result<f64> {
        self.time(|input, output| {
            mpi::request::scope(|scope| {
                let mut request = match self.gathers {
                    true => world.immediate_all_gather_into(scope, input, output),
                    false => world.immediate_all_reduce_into(
                        scope,
                        input,
                        output,
                        SystemOperation::sum(),
                    ),
                };
                while let Err(pending) = request.test() {
                    request = pending;
                }
            });
            Ok(())
        })
    }

    /// Rank 0 runs threads on all the cores, while the other processes sleep.
    fn in_shared_memory(self, comm: &impl Comm) -> Result<f64> {
        let mut time = [0.0];
        if comm.rank() == 0 {
            time[0] = headspan_comm_shm::run(self.ranks, TIMEOUT, |comm| self.through(&comm))
                .remove(0)?;
        }
        let world = SimpleCommunicator::world();
        let mut request = world.immediate_barrier();
        while let Err(pending) = request.test() {
            request = pending;
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(time[0])
    }
}

fn main() -> Result<()> {
    let mpi = Mpi::init(MpiOptions::abort_after(TIMEOUT, |error| eprintln!("error: {error}")))?;
    let (comm, world) = (mpi.world()?, SimpleCommunicator::world());
    let fresh = std::env::args().any(|argument| argument == "--fresh");
    if comm.rank() == 0 {
        println!("Microseconds a call, and that as a ratio to direct blocking calls.");
        println!(
            "{:10} {:>9} {:>9} {:>16} {:>16} {:>16}",
            "", "bytes", "direct", "polled", "MpiComm", "ShmComm"
        );
    }
    for (name, gathers) in [("all_gather", true), ("all_reduce", false)] {
        for bytes in [64, 1 << 10].into_iter().chain((12..=24).map(|power| 1 << power)) {
            let case = Case { gathers, bytes, ranks: comm.size(), fresh };
            let mut times: [Vec<f64>; 4] = Default::default();
            for _ in 0..ROUNDS {
                times[0].push(case.blocking(&world)?);
                times[1].push(case.polled(&world)?);
                times[2].push(case.through(&comm)?);
                times[3].push(case.in_shared_memory(&comm)?);
            }
            let [direct, others @ ..] = times.map(|mut times| {
                times.sort_by(f64::total_cmp);
                times[ROUNDS / 2]
            });
            if comm.rank() == 0 {
                let others = others.map(|time| format!(" {time:9.2} {:5.2}x", time / direct));
                println!("{name} {bytes:9} {direct:9.2}{}", others.concat());
            }
        }
    }
    mpi.finalize();
    Ok(())
}
