//! Processes under `mpirun`, which may share one GPU. Each test starts copies of itself as ranks.

use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use headspan_comm::{Comm, Op};
use headspan_engine::launch::{
    CommKind, DeviceKind, LaunchError, LaunchOptions, Launcher, Rank, Ranks,
};
use headspan_tensor::Device;

use super::model::{conforms, on_gpus, runs_every_strategy};

/// Under another host name for each rank, NCCL lets them share a GPU, and joins them by sockets.
const AS_HOSTS: &str = r#"NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@""#;

/// Runs `rank` in each of `ranks` processes. Gives whether all succeeded, and their output.
fn job(ranks: usize, rank: impl FnOnce()) -> (bool, String) {
    if Launcher::detect().is_some() {
        rank();
        println!("this rank is done");
        std::process::exit(0);
    }
    let output = Command::new("timeout")
        // In this process's group, so that whatever ends the test ends its ranks.
        .args(["--foreground", "600"])
        .args(["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"])
        .args(["-n", &ranks.to_string(), "sh", "-c", AS_HOSTS, "sh"])
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()])
        .envs([
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
            ("CUDA_VISIBLE_DEVICES", "0"),
        ])
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success() && text.matches("this rank is done").count() == ranks, text)
}

fn succeeds(ranks: usize, rank: impl FnOnce()) {
    let (succeeded, output) = job(ranks, rank);
    assert!(succeeded, "on {ranks} ranks: {output}");
}

#[test]
#[ignore = "needs a GPU and MPI"]
fn nccl_conforms() {
    for ranks in 2..=4 {
        succeeds(ranks, || on_gpus(1, CommKind::Nccl, conforms));
    }
}

#[test]
#[ignore = "needs a GPU and MPI"]
fn nccl_runs_every_strategy() {
    for ranks in 2..=4 {
        succeeds(ranks, || on_gpus(1, CommKind::Nccl, runs_every_strategy));
    }
}

#[test]
#[ignore = "needs a GPU and MPI"]
fn staging_over_mpi_conforms() {
    succeeds(2, || on_gpus(1, CommKind::Mpi, conforms));
}

#[test]
#[ignore = "needs a GPU and MPI"]
fn staging_over_mpi_runs_every_strategy() {
    succeeds(2, || on_gpus(1, CommKind::Mpi, runs_every_strategy));
}

#[test]
#[ignore = "needs a GPU and MPI"]
fn the_example_verifies_its_sums() {
    for ranks in 2..=4 {
        succeeds(ranks, || assert_eq!(crate::example::main(), ExitCode::SUCCESS));
    }
}

/// The output of a job whose rank 1 sends itself `signal` amid endless all-reduces.
fn after_signal(signal: i32) -> String {
    const TIMEOUT: Duration = Duration::from_secs(10);
    let endless = move |rank: Rank| -> Result<(), LaunchError> {
        let gpu = rank.gpu.unwrap();
        let mut sums = gpu.device.zeros::<f32>(1000)?;
        for round in 0.. {
            if (round, gpu.comm.rank()) == (3, 1) {
                // SAFETY: it only signals this process.
                unsafe { libc::raise(signal) };
            }
            gpu.comm.all_reduce::<f32>(None, &mut sums, Op::Sum)?;
            gpu.comm.wait()?;
        }
        Ok(())
    };
    let start = Instant::now();
    let (succeeded, output) = job(3, || {
        let mut options = LaunchOptions::default();
        (options.device, options.comm, options.timeout) =
            (DeviceKind::Cuda, CommKind::Nccl, TIMEOUT);
        eprintln!("{}", Ranks::run(&options, endless).unwrap_err());
        std::process::exit(1);
    });
    // Starting has a deadline too, and `mpirun` takes a few seconds to end a job.
    assert!(!succeeded && start.elapsed() < 3 * TIMEOUT, "after {:?}: {output}", start.elapsed());
    output
}

#[test]
#[ignore = "needs a GPU and MPI"]
fn a_killed_rank_ends_the_job() {
    let output = after_signal(libc::SIGKILL);
    assert!(output.contains("signal 9") || output.contains("all_reduce failed"), "{output}");
}

#[test]
#[ignore = "needs a GPU and MPI"]
fn a_paused_rank_ends_the_job() {
    let output = after_signal(libc::SIGSTOP);
    assert!(output.contains("all_reduce timed out on rank"), "{output}");
}
