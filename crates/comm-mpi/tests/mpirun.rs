//! MPI under a real `mpirun`. MPI starts once in a process, so each test launches itself.
#![cfg(feature = "mpi")]

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use headspan_comm::{Comm, Op, Transfer, conformance, progress};
use headspan_comm_mpi::{Mpi, MpiComm, MpiOptions};
use headspan_tensor::Cpu;

const INSIDE: &str = "HEADSPAN_TEST_RANK";

/// Runs `body` on each number of ranks, and returns whether each job succeeded and what it printed.
fn launch<const N: usize>(sizes: [usize; N], body: impl FnOnce()) -> [(bool, String); N] {
    if env::var_os(INSIDE).is_some() {
        body();
        std::process::exit(0);
    }
    sizes.map(|size| {
        let output = Command::new("timeout")
            .args(["120", "mpirun", "-n", &size.to_string()])
            .arg(env::current_exe().unwrap())
            .args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()])
            .envs(
                [INSIDE, "OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"]
                    .map(|name| (name, "1")),
            )
            .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
            .env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert_ne!(output.status.code(), Some(124), "{size} ranks hung:\n{text}");
        (output.status.success(), text)
    })
}

fn options(seconds: u64) -> MpiOptions {
    MpiOptions::abort_after(Duration::from_secs(seconds), |error| eprintln!("{error}"))
}

/// Requires that `body` passes on every rank of each job.
fn passes<const N: usize>(sizes: [usize; N], options: MpiOptions, body: impl FnOnce(MpiComm)) {
    let jobs = launch(sizes, || {
        let mpi = Mpi::init(options).unwrap();
        body(mpi.world().unwrap());
        mpi.finalize();
        println!("passed");
    });
    for (size, (succeeded, text)) in sizes.into_iter().zip(jobs) {
        assert!(succeeded && text.matches("passed").count() == size, "{size} ranks:\n{text}");
    }
}

/// Requires that `body` ends a job of 3 ranks, and returns what that printed.
fn fails(options: MpiOptions, body: impl FnOnce(MpiComm)) -> String {
    let [(succeeded, text)] = launch([3], || {
        let mpi = Mpi::init(options).unwrap();
        body(mpi.world().unwrap());
    });
    assert!(!succeeded, "{text}");
    text
}

fn conform(comm: MpiComm) {
    conformance::run(&comm, &Cpu::single_threaded()).unwrap();
}

mod needs_mpi {
    use super::*;

    #[test]
    #[ignore = "needs MPI"]
    fn conforms_on_awkward_rank_counts() {
        passes([1, 2, 3, 4, 7], options(100), conform);
    }

    #[test]
    #[ignore = "needs MPI"]
    fn messages_longer_than_a_piece_arrive_whole() {
        let mut options = MpiOptions::without_deadline();
        options.piece = 7001;
        passes([3], options, conform);
    }

    #[test]
    #[ignore = "needs MPI"]
    fn adopts_a_communicator_and_leaves_mpi_running() {
        use headspan_comm_mpi::mpi::topology::Color;
        use headspan_comm_mpi::mpi::traits::*;
        use headspan_comm_mpi::mpi::{self, Threading};

        let [(succeeded, text)] = launch([3], || {
            let (universe, _) = mpi::initialize_with_threading(Threading::Funneled).unwrap();
            assert!(Mpi::init(options(100)).is_err());
            let world = universe.world();
            let half = world.split_by_color(Color::with_value(world.rank() % 2)).unwrap();
            let comm = MpiComm::adopt(&half, options(100)).unwrap();
            let mut sum = [world.rank()];
            comm.all_reduce(None, &mut sum[..], Op::Sum).unwrap();
            drop(comm);
            world.barrier();
            println!("rank {} summed {sum:?}", world.rank());
        });
        let sums = ["rank 0 summed [2]", "rank 1 summed [1]", "rank 2 summed [2]"];
        assert!(succeeded && sums.iter().all(|sum| text.contains(sum)), "{text}");
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_slow_rank_is_no_failure() {
        // Together the delays exceed the timeout, which holds for each wait.
        passes([2], options(8), |comm| {
            for step in 0..9 {
                if comm.rank() == 1 {
                    thread::sleep(Duration::from_secs(1));
                }
                let mut value = [step * comm.rank() as u32];
                comm.broadcast(&mut value[..], 1).unwrap();
                assert_eq!(value, [step]);
            }
        });
    }

    fn compute(seconds: u64) {
        let start = Instant::now();
        progress::at_work(|| while start.elapsed().as_secs() < seconds {});
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_rank_at_work_outlasts_the_deadline() {
        passes([2], options(3), |comm| {
            comm.share_progress().unwrap();
            compute(5 * comm.rank() as u64);
            comm.all_reduce(None, &mut [0_u32][..], Op::Sum).unwrap();
        });
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_paused_rank_ends_the_job_while_the_others_work() {
        let text = fails(options(3), |comm| {
            comm.share_progress().unwrap();
            progress::excused(|| thread::sleep(Duration::from_secs(1)));
            if comm.rank() == 2 {
                // SAFETY: this stops the calling process, which the launcher then ends.
                unsafe { libc::raise(libc::SIGSTOP) };
            }
            progress::excused(|| thread::sleep(Duration::from_secs(200)));
        });
        assert!(text.contains("timed out on rank 0 after 3s, waiting for rank 2"), "{text}");
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_short_message_is_an_error_and_so_is_the_next_call() {
        passes([2], options(100), |comm| {
            let peer = 1 - comm.rank();
            let error = comm.send_receive(&[0_u8; 2][..], peer, &mut [0; 3][..], peer).unwrap_err();
            assert!(error.to_string().ends_with("to send it 2"), "{error}");
            assert_eq!(comm.barrier(), Err(error));
        });
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_stalled_sender_is_named() {
        let text = fails(options(8), |comm| match comm.rank() {
            0 => {
                let mut receive = [Transfer::Receive { data: &mut [0_u8][..], from: 2 }];
                comm.overlap::<u8, ()>(&mut receive, |poll| poll()).unwrap();
            }
            _ => thread::sleep(Duration::from_secs(200)),
        });
        assert!(
            text.contains("overlap timed out on rank 0 after 8s, waiting for rank 2"),
            "{text}"
        );
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_panic_ends_the_job_at_once() {
        let text = fails(options(200), |comm| {
            assert!(comm.rank() != 1, "on purpose");
            comm.barrier().unwrap();
        });
        assert!(text.contains("on purpose"), "{text}");
    }

    #[test]
    #[ignore = "needs MPI"]
    fn an_early_return_ends_the_job_at_once() {
        let text = fails(options(200), |comm| match comm.rank() {
            1 => println!("returning"),
            _ => comm.barrier().unwrap(),
        });
        assert!(text.contains("returning"), "{text}");
    }
}
