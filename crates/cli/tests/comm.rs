//! `bench collective`, `doctor` and launching, as a user runs them.

use std::process::{Command, Stdio};

use serde_json::Value;

const HEADSPAN: &str = env!("CARGO_BIN_EXE_headspan");
const COLLECTIVES: [&str; 9] = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "alltoall",
    "sendrecv",
];

#[derive(Debug)]
struct Run {
    status: Option<i32>,
    out: String,
    err: String,
}

impl Run {
    fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Self { status: output.status.code(), out, err }
    }

    #[track_caller]
    fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    fn failed(self, status: i32, message: &str) -> Self {
        assert!(self.status == Some(status) && self.err.contains(message), "{self:#?}");
        self
    }

    /// The table's rows, read as a script for nccl-tests reads them.
    fn rows(&self) -> Vec<Vec<&str>> {
        let rows = self.out.lines().filter(|line| !line.starts_with('#'));
        rows.map(|row| row.split_whitespace().collect()).collect()
    }

    fn objects(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// `arguments` may begin with variables, as in a shell.
fn headspan(arguments: &str) -> Run {
    let (variables, arguments): (Vec<_>, Vec<_>) =
        arguments.split(' ').partition(|word| word.contains('=') && !word.starts_with('-'));
    Run::of(Command::new("env").args(variables).arg(HEADSPAN).args(arguments))
}

#[test]
fn every_collective_is_right_in_every_type_operation_and_root() {
    for name in COLLECTIVES {
        let flags = "--ranks 3 -b 100 -e 100 -n 1 -d all -o all -r all";
        let run = headspan(&format!("bench collective {name} {flags}")).succeeded();
        let ops = if name.contains("reduce") { 5 } else { 1 };
        let roots =
            if ["broadcast", "reduce", "gather", "scatter"].contains(&name) { 3 } else { 1 };
        assert_eq!(run.rows().len(), 10 * ops * roots, "{name}");
        let in_place = if ["alltoall", "sendrecv"].contains(&name) { "N/A" } else { "0" };
        for row in run.rows() {
            assert_eq!((row.len(), row[8], row[12]), (13, "0", in_place), "{name}");
        }
    }
}

#[test]
fn the_table_is_that_of_nccl_tests() {
    let flags = "--ranks 3 -b 32 -e1M -f 32 -g 1 -w 5 --iters=2 -m 2 -a 3 -T 60";
    let run = headspan(&format!("NCCL_TESTS_SPLIT_MASK=0x0 bench collective all_gather {flags}"));
    let run = run.succeeded();
    let rows = run.rows();
    let shapes: Vec<_> = rows.iter().map(|row| row[..5].join(" ")).collect();
    let sizes = ["0 0", "1008 84", "32736 2728", "1048560 87380"];
    assert_eq!(shapes, sizes.map(|size| format!("{size} float none -1")));
    assert!(
        run.out.contains("step: 32(factor) warmup iters: 5 iters: 2 agg iters: 2 validation: 1")
    );

    let lines: Vec<_> = run.out.lines().collect();
    let [.., heading, _, _, _, _, row, errors, average, "#", _] = lines[..] else {
        panic!("{lines:#?}")
    };
    let ends = |line: &str| {
        line.match_indices(' ')
            .map(|(at, _)| at)
            .filter(|&at| at > 1 && !line[..at].ends_with(' '))
            .collect::<Vec<_>>()
    };
    assert_eq!((ends(row), row.len()), (ends(heading), heading.len()));
    assert_eq!(errors, "# Out of bounds values : 0 OK");
    let average: f64 =
        average.strip_prefix("# Avg bus bandwidth    : ").unwrap().trim().parse().unwrap();
    let busbw =
        rows.iter().flat_map(|row| [row[7], row[11]]).map(|text| text.parse::<f64>().unwrap());
    assert!((busbw.sum::<f64>() / 8.0 - average).abs() < 0.006);
}

#[test]
fn json_has_one_object_for_each_size() {
    let run =
        headspan("bench collective all_reduce --ranks 4 -b 1K -e 3K -i 1K --json").succeeded();
    assert_eq!(run.objects().len(), 3);
    for (object, size) in run.objects().iter().zip([1024.0, 2048.0, 3072.0]) {
        let [bytes, time, algbw, busbw, wrong] =
            ["size", "time_us", "algbw", "busbw", "wrong"].map(|key| object[key].as_f64().unwrap());
        assert_eq!((bytes, wrong), (size, 0.0));
        assert!(
            (algbw * time * 1e3 / size - 1.0).abs() < 1e-9 && (busbw / algbw - 1.5).abs() < 1e-9
        );
    }
    let unchecked = headspan("bench collective reduce -b 8 -e 8 -c 0 --json").succeeded();
    assert!(unchecked.objects()[0]["wrong"].is_null());
}

#[test]
fn a_minimum_bandwidth_decides_the_status() {
    let with = |minimum| {
        headspan(&format!(
            "NCCL_TESTS_MIN_BW={minimum} bench collective broadcast --ranks 2 -b 1K -e 1K"
        ))
    };
    let verdict =
        |run: Run| run.out.lines().rev().nth(2).unwrap().rsplit(' ').next().map(String::from);
    assert_eq!(verdict(with("1e-9").succeeded()).unwrap(), "OK");
    assert_eq!(verdict(with("1e9").failed(1, "NCCL_TESTS_MIN_BW")).unwrap(), "FAILED");
    with("fast").failed(2, "NCCL_TESTS_MIN_BW=fast");
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    for (flags, status, message) in [
        ("-G 1", 2, "-G (--cudagraph) of nccl-tests is not supported"),
        ("--blocking=1", 2, "-z (--blocking)"),
        ("-g 2", 2, "--ngpus"),
        ("-d f8e4m3", 2, "f8e4m3"),
        ("-o mulsum", 2, "mulsum"),
        ("-b 2M -e 1M", 2, "is above --maxbytes"),
        ("-b 1 -i 0", 2, "--stepbytes 0"),
        ("-n 0", 2, "--iters"),
        ("--ranks 2 -r 2", 2, "--root 2 is not one of the 2 ranks"),
        ("NCCL_TESTS_SPLIT_MASK=0x7", 2, "NCCL_TESTS_SPLIT_MASK"),
        ("--ranks 0", 2, "--ranks must be"),
        ("--threads 0", 2, "--threads must be"),
        ("--ranks 2 --comm mpi", 2, "mpirun -np N"),
        ("--comm nccl", 2, "--device cuda"),
        ("-b 9000000G -e 9000000G", 1, "does not fit in memory"),
    ] {
        let run = headspan(&format!("bench collective reduce {flags}")).failed(status, message);
        assert_eq!(run.out, "");
    }
    let foreign = if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" };
    headspan(&format!("doctor --isa {foreign}")).failed(1, &format!("this CPU lacks {foreign}"));
}

#[test]
fn the_doctor_reports_each_rank_and_says_what_to_change() {
    let run = headspan("doctor --ranks 3 --threads 64 --isa portable --json").succeeded();
    let [report] = &run.objects()[..] else { panic!("{run:?}") };
    assert_eq!((&report["comm"], &report["wrong"]), (&"shm".into(), &0.into()));
    assert_eq!(report["ranks"][2]["local_rank"], 2);
    assert_eq!(report["ranks"][2]["threads"], 64);
    let advice = report["advice"].to_string();
    assert!(advice.contains("use --threads") && advice.contains("leave out --isa"), "{advice}");
    assert!(headspan("doctor").succeeded().out.contains("right on every rank"));
}

#[test]
fn a_launcher_whose_processes_do_not_meet_is_refused() {
    // With MPI each process becomes rank 0 of 1; without, it has nothing to meet through.
    let torchrun = "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2";
    let shell = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4";
    headspan(&format!("{torchrun} doctor"))
        .failed(1, "torchrun started 2 ranks, but the communicator has 1");
    headspan(&format!("{shell} doctor")).failed(1, "`--comm shm` to run this process alone");
    for launcher in [torchrun, shell] {
        for command in
            ["doctor", "bench attention --queries 8", "bench collective reduce -b 8 -e 8 -T 0"]
        {
            let run = headspan(&format!("{launcher} {command} --comm shm --ranks 2 --json"));
            assert_eq!(run.succeeded().objects().len(), 1);
        }
    }
    headspan("SLURM_PROCID=0 SLURM_NTASKS=2 doctor --ranks 2").succeeded();
}

#[cfg(feature = "mpi")]
mod needs_mpi {
    use std::io::{BufRead, BufReader, Read};
    use std::os::unix::fs::PermissionsExt;
    use std::path::Path;
    use std::time::{Duration, Instant};
    use std::{fs, thread};

    use super::*;

    /// `mpirun` with these words, in which `headspan` stands for the program.
    fn mpirun(words: &str) -> Command {
        let mut command = Command::new("timeout");
        command
            .args(["120", "mpirun"])
            .args(words.split(' ').map(|word| if word == "headspan" { HEADSPAN } else { word }))
            .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
            .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
            .env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
        command
    }

    #[test]
    #[ignore = "needs MPI"]
    fn only_rank_0_prints_and_the_launcher_decides_the_ranks() {
        let words =
            "-n 3 headspan bench collective reduce_scatter -b 1K -e 1M -f 32 -n 2 --ranks 2";
        let run = Run::of(&mut mpirun(words)).succeeded();
        assert_eq!(
            run.rows().iter().map(|row| row[1]).collect::<Vec<_>>(),
            ["84", "2728", "87380"]
        );
        assert!(
            run.out.contains("comm=mpi") && run.err.contains("--ranks 2 is ignored"),
            "{run:#?}"
        );
    }

    #[test]
    #[ignore = "needs MPI"]
    fn ranks_with_different_options_are_refused() {
        for (first, second, what) in [
            ("doctor", "doctor --isa portable", "--isa: rank 0 has auto, but rank 1 has portable"),
            ("bench collective reduce", "bench collective reduce -n 3", "--iters: rank 0 has 20"),
            ("doctor", "bench collective reduce", "the command"),
        ] {
            Run::of(&mut mpirun(&format!("-n 1 headspan {first} : -n 1 headspan {second}")))
                .failed(1, &format!("the ranks disagree on {what}"));
        }
    }

    #[test]
    #[ignore = "needs MPI"]
    fn threads_fit_a_binding_to_one_core_and_a_hint_names_the_way_out() {
        let run = Run::of(&mut mpirun("-n 1 --bind-to core headspan doctor --comm mpi --json"));
        let run = run.succeeded();
        let rank = &run.objects()[0]["ranks"][0];
        let cpus = rank["cores"]["allowed"].as_array().unwrap().len();
        assert!(rank["threads"].as_u64().unwrap() <= cpus as u64);
        let host_has_more = rank["cores"]["online"] != cpus;
        assert_eq!(run.err.contains("--bind-to none"), host_has_more, "{run:#?}");
    }

    /// Adds 1 to the last element of rank 1's sums of floats, through MPI's profiling interface.
    const SPOILER: &str = "#include <mpi.h>
        int MPI_Allreduce(const void *in, void *out, int n, MPI_Datatype t, MPI_Op op, MPI_Comm c) {
            int rank, status = PMPI_Allreduce(in, out, n, t, op, c);
            PMPI_Comm_rank(c, &rank);
            if (t == MPI_FLOAT && rank == 1) ((float *)out)[n - 1] += 1;
            return status;
        }";

    #[test]
    #[ignore = "needs MPI"]
    #[cfg(target_os = "linux")]
    fn a_corrupted_element_is_counted_and_fails_the_run() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("spoiler.c"), SPOILER).unwrap();
        let compile = ["-shared", "-fPIC", "spoiler.c", "-o", "spoiler.so"];
        Run::of(Command::new("mpicc").args(compile).current_dir(&folder)).succeeded();
        let spoilt = |command| {
            let words = format!("-n 2 env LD_PRELOAD=./spoiler.so headspan {command}");
            Run::of(mpirun(&words).current_dir(&folder)).failed(1, "wrong results")
        };
        let run = spoilt("bench collective all_reduce -b 1K -e 1K");
        assert_eq!((run.rows()[0][8], run.rows()[0][12]), ("1", "1"));
        assert!(run.out.contains("# Out of bounds values : 2 FAILED"));
        assert!(spoilt("doctor").out.contains("1 WRONG"));
    }

    const TIMEOUT: Duration = Duration::from_secs(8);

    /// Sends `signal` to one of 3 ranks amid endless all-reduces, and returns the job's messages.
    fn signal_a_rank(signal: i32) -> String {
        let flags = format!("-b 64K -e 64K -n 4000000000 -T {}", TIMEOUT.as_secs());
        let mut command = mpirun(&format!("-n 3 headspan bench collective all_reduce {flags}"));
        let mut job = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map(Result::unwrap);
        let line = lines.find(|line| line.starts_with("#  Rank  1 ")).unwrap();
        let pid = line.split_whitespace().skip_while(|&word| word != "Pid").nth(1).unwrap();
        thread::sleep(Duration::from_millis(300));
        // SAFETY: the process is a rank of the job that was started above.
        assert_eq!(unsafe { libc::kill(pid.parse().unwrap(), signal) }, 0);
        let signalled = Instant::now();
        let mut messages: String = lines.collect();
        job.stderr.take().unwrap().read_to_string(&mut messages).unwrap();
        assert!(!job.wait().unwrap().success());
        assert!(
            signalled.elapsed() < TIMEOUT + Duration::from_secs(5),
            "{:?}",
            signalled.elapsed()
        );
        messages
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_killed_rank_ends_the_job() {
        let messages = signal_a_rank(libc::SIGKILL);
        assert!(messages.contains("signal 9"), "{messages}");
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_paused_rank_ends_the_job() {
        let messages = signal_a_rank(libc::SIGSTOP);
        assert!(messages.contains("error: all_reduce timed out on rank"), "{messages}");
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_rank_that_never_starts_ends_the_job() {
        Run::of(&mut mpirun("-n 1 headspan doctor --timeout 1 : -n 1 sleep 100"))
            .failed(1, "starting MPI timed out on rank 0");
    }

    /// Starts what Open MPI wants on another host here instead, with `$NAME` as its host name.
    const AGENT: &str = "#!/bin/sh
        host=$1; shift
        export TMPDIR=$PWD/$host; mkdir -p \"$TMPDIR\"
        exec unshare -u sh -c \"hostname ${NAME:-$host}; $*\"";

    fn doctor_on_two_hosts(folder: &Path, name: &str) -> Value {
        let agent = folder.join("agent");
        fs::write(&agent, AGENT).unwrap();
        fs::set_permissions(&agent, fs::Permissions::from_mode(0o755)).unwrap();
        let mut command = mpirun("-H a.x:2,a.y:1 -n 3 --bind-to none headspan doctor --json");
        for (parameter, value) in [
            ("plm_rsh_agent", agent.to_str().unwrap()),
            ("plm_rsh_no_tree_spawn", "1"),
            ("orte_keep_fqdn_hostnames", "1"),
            ("if_base_do_not_resolve", "1"),
            ("rtc", "^hwloc"),
            ("btl", "tcp,self"),
            ("btl_tcp_if_include", "lo"),
            ("oob_tcp_if_include", "lo"),
        ] {
            command.env(format!("OMPI_MCA_{parameter}"), value);
        }
        Run::of(command.env("NAME", name).current_dir(folder)).succeeded().objects().remove(0)
    }

    #[test]
    #[ignore = "needs Open MPI and the right to make namespaces"]
    fn needs_netns_nodes_are_told_apart_whatever_their_names() {
        for (name, hosts) in [("", ["a.x", "a.x", "a.y"]), ("twin", ["twin"; 3])] {
            let report = doctor_on_two_hosts(tempfile::tempdir().unwrap().path(), name);
            let column =
                |key: &str| Value::from_iter((0..3).map(|rank| report["ranks"][rank][key].clone()));
            assert_eq!(column("host"), Value::from_iter(hosts));
            assert_eq!(column("local_rank"), Value::from_iter([0, 1, 0]));
        }
    }
}
