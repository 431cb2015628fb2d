//! The crate's logic, on a stand-in for NCCL. The tests on real GPUs are the engine's, which can
//! start processes under MPI.

mod stand_in;

use std::ffi::OsStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use headspan_comm::{Comm, Error, Op, conformance};
use headspan_comm_shm::{ShmComm, run};
use headspan_tensor::{Device, Error as DeviceError};

use self::stand_in::{FakeGpu, NCCL, Peers, REMOTE_ERROR};
use crate::bootstrap::{agree_to_start, open_with};
use crate::library::{Api, Config, Status, UniqueId};
use crate::{NcclComm, StartError, Version};

const PATIENT: Duration = Duration::from_secs(60);
const BRIEF: Duration = Duration::from_secs(1);

type Nccl = NcclComm<ShmComm, FakeGpu>;

fn gpu_of(host: &ShmComm) -> FakeGpu {
    FakeGpu { uuid: host.rank() as u8, controls: Arc::default() }
}

/// Each rank's result, and what happened to its communicators. No rank leaves before all are done.
fn on_ranks<R: Send>(
    ranks: usize,
    timeout: Duration,
    work: impl Fn(Nccl, &FakeGpu) -> R + Sync,
) -> Vec<(R, String)> {
    run(ranks, PATIENT, |host| {
        let gpu = gpu_of(&host);
        let result = work(Nccl::start(Ok(&NCCL), gpu.clone(), &host, timeout).unwrap(), &gpu);
        host.barrier().unwrap();
        (result, gpu.controls.events.lock().unwrap().join(" "))
    })
}

fn sum(comm: &Nccl) -> headspan_comm::Result<()> {
    comm.all_reduce(None, &mut [1.0_f32][..], Op::Sum)
}

/// The error that all of three ranks give, none of which has started NCCL.
fn refusal(setup: impl Fn(usize) -> (Result<&'static Api, String>, u8) + Sync) -> String {
    let errors = run(3, PATIENT, |host| {
        let (api, uuid) = setup(host.rank());
        let gpu = FakeGpu { uuid, ..gpu_of(&host) };
        let error = Nccl::start(api, gpu.clone(), &host, PATIENT).unwrap_err();
        assert!(gpu.controls.events.lock().unwrap().is_empty());
        host.barrier().unwrap();
        error
    });
    assert!(errors.iter().all(|error| *error == errors[0]), "{errors:?}");
    errors[0].to_string()
}

#[test]
fn conforms_and_ends_every_communicator_in_order() {
    for ranks in 1..=4 {
        for (result, events) in on_ranks(ranks, PATIENT, |comm, gpu| conformance::run(&comm, gpu)) {
            result.unwrap();
            let count = |event| events.matches(event).count();
            assert_eq!(count("init"), count("finalize destroy"), "{events}");
            assert_eq!(count("init") == 0, ranks == 1);
        }
    }
}

#[test]
fn only_a_split_that_changes_the_ranks_makes_a_communicator() {
    let results = on_ranks(3, PATIENT, |comm, _| {
        let (same, alone) = (comm.split(0, 0).unwrap(), comm.split(comm.rank(), 0).unwrap());
        // Rank 1 keeps its place, but its neighbours do not.
        let reversed = comm.split(0, 2 - comm.rank()).unwrap();
        drop(comm);
        [same, alone, reversed].iter().try_for_each(sum)
    });
    let expected = (Ok(()), "init init finalize destroy finalize destroy".into());
    assert_eq!(results, vec![expected; 3]);
}

#[test]
fn a_call_may_follow_one_on_another_communicator() {
    for (outcome, _) in on_ranks(2, PATIENT, |comm, _| {
        sum(&comm)?;
        let other = comm.split(0, 1 - comm.rank())?;
        sum(&other)?;
        comm.broadcast::<u8>(&mut [][..], 0)?;
        sum(&comm)
    }) {
        assert_eq!(outcome, Ok(()));
    }
}

#[test]
fn no_thread_allocates_while_a_call_is_half_launched() {
    let peers = Arc::<Peers>::default();
    for (outcome, _) in on_ranks(2, PATIENT, |comm, gpu| -> headspan_comm::Result<()> {
        gpu.controls.peers.get_or_init(|| Arc::clone(&peers));
        // Rank 1 is late to allocate before the call, and rank 0 early to allocate after it.
        std::thread::sleep(Duration::from_millis(200 * comm.rank() as u64));
        let mut data = gpu.zeros::<u8>(1)?;
        comm.broadcast::<u8>(&mut data, 0)?;
        Ok(gpu.zeros::<u8>(1).map(drop)?)
    }) {
        assert_eq!(outcome, Ok(()));
    }
}

#[test]
fn a_rank_that_never_calls_ends_the_others_at_the_deadline() {
    let results =
        on_ranks(3, BRIEF, |comm, _| (comm.rank() != 1).then(|| [sum(&comm), comm.wait()]));
    for rank in [0, 2] {
        let error = Error::Timeout { operation: "all_reduce", rank, peer: None, timeout: BRIEF };
        assert_eq!(results[rank], (Some([Err(error.clone()), Err(error)]), "init abort".into()));
    }
}

#[test]
fn a_kernel_that_never_ends_is_aborted_wherever_the_rank_waits() {
    let results = on_ranks(2, BRIEF, |comm, gpu| {
        let _other = comm.split(0, 1 - comm.rank()).unwrap();
        gpu.controls.is_jammed.store(true, SeqCst);
        sum(&comm).unwrap();
        if comm.rank() == 1 {
            // This has no deadline and keeps other threads out of the driver.
            gpu.synchronize().unwrap();
        }
        comm.wait().unwrap_err().to_string()
    });
    for (rank, (error, events)) in results.into_iter().enumerate() {
        assert!(error.starts_with(&format!("all_reduce timed out on rank {rank}")), "{error}");
        assert_eq!(events, "init init abort abort");
    }
}

#[test]
fn calls_do_not_pile_up_behind_one_that_never_ends() {
    for (queued, _) in on_ranks(2, BRIEF, |comm, gpu| {
        gpu.controls.is_jammed.store(true, SeqCst);
        (0..1000).take_while(|_| sum(&comm).is_ok()).count()
    }) {
        assert!(queued <= 32, "{queued}");
    }
}

#[test]
fn an_asynchronous_error_ends_a_wait_before_its_deadline() {
    let results = on_ranks(2, PATIENT, |comm, gpu| {
        gpu.controls.is_jammed.store(true, SeqCst);
        sum(&comm).unwrap();
        gpu.controls.error.store(REMOTE_ERROR, SeqCst);
        comm.wait().unwrap_err().to_string()
    });
    let expected = "all_reduce failed: on rank 1, remote process exited";
    assert_eq!(results[1], (expected.into(), "init abort".into()));
}

#[test]
fn a_panic_aborts_instead_of_waiting() {
    let results = on_ranks(2, PATIENT, |comm, _| {
        let holding = move || assert_eq!(comm.size(), 0, "on purpose");
        catch_unwind(AssertUnwindSafe(holding)).is_err()
    });
    assert_eq!(results, vec![(true, "init abort".into()); 2]);
}

extern "C" fn no_id(_: *mut UniqueId) -> Status {
    REMOTE_ERROR
}

#[test]
fn all_ranks_give_the_same_reason_for_not_starting() {
    const NEWER: Api = Api { version: stand_in::version::<22_807>, ..NCCL };
    const NO_ID: Api = Api { unique_id: no_id, ..NCCL };
    let missing = || Err("no library".into());
    assert_eq!(refusal(|rank| (missing(), rank as u8)), "no library");
    assert_eq!(
        refusal(|rank| (if rank == 0 { Ok(&NCCL) } else { missing() }, rank as u8)),
        "rank 1: no library"
    );
    assert_eq!(
        refusal(|rank| (Ok(if rank == 2 { &NEWER } else { &NCCL }), rank as u8)),
        "the ranks disagree on NCCL: rank 0 has 2.19.3, but rank 2 has 2.28.7"
    );
    let shared = refusal(|rank| (Ok(&NCCL), rank as u8 % 2));
    assert!(shared.starts_with("ranks 0 and 2 have the same GPU"), "{shared}");
    assert_eq!(
        refusal(|rank| (Ok(&NO_ID), rank as u8)),
        "NCCL could not make a unique id on rank 0: remote process exited"
    );
    assert_eq!(refusal(|rank| (Err("x".repeat(5000)), rank as u8)), "x".repeat(511));
}

#[test]
fn ranks_share_a_gpu_only_under_different_host_ids() {
    let agreed = |ids: [Option<&str>; 3]| {
        let agree = |host: ShmComm| {
            agree_to_start(&host, Ok(&NCCL), [7; 16], ids[host.rank()].map(OsStr::new)).map(drop)
        };
        run(3, PATIENT, agree).remove(0)
    };
    assert_eq!(agreed([Some("a"), Some("b"), None]), Ok(()));
    let shared = StartError::SharedGpu { first: 1, second: 2 };
    assert_eq!(agreed([Some("a"), Some("b"), Some("b")]), Err(shared));
}

#[test]
fn the_local_rank_chooses_among_the_visible_gpus() {
    let chosen = |visible| run(3, PATIENT, |host| open_with(&host, Ok(visible), Ok).unwrap());
    assert_eq!([chosen(8), chosen(2), chosen(1)], [[0, 1, 2], [0, 1, 0], [0, 0, 0]]);

    let open = |gpu| {
        if gpu == 2 {
            Err(DeviceError::Unavailable { reason: "it is busy".into() })
        } else {
            Ok(())
        }
    };
    let errors = run(3, PATIENT, |host| open_with(&host, Ok(4), open).unwrap_err().to_string());
    assert_eq!(errors, ["rank 2: it is busy"; 3]);
}

#[test]
fn a_missing_or_wrong_library_is_named() {
    let missing = Api::load(&["/nonexistent/libnccl.so.2"]).unwrap_err();
    assert!(missing.starts_with("libnccl.so.2 was not found: install NCCL 2.19.0"), "{missing}");
    if cfg!(target_env = "gnu") {
        let wrong = Api::load(&["libm.so.6"]).unwrap_err();
        assert_eq!(wrong, "NCCL lacks ncclGetVersion: 2.19.0 or later is needed");
    }
    assert_eq!(Version(2708).to_string(), "2.7.8");
    assert_eq!(size_of::<Config>(), 48);
}

/// Loads what `HEADSPAN_NCCL_LIBRARIES` lists, separated by colons. It needs no GPU.
#[test]
#[ignore = "needs copies of libnccl.so.2"]
fn real_libraries_have_every_function_needs_nccl() {
    let files = std::env::var_os("HEADSPAN_NCCL_LIBRARIES").unwrap();
    for file in std::env::split_paths(&files) {
        let api = Api::load(&[&file]).unwrap();
        println!("{} is NCCL {}", file.display(), api.version());
        assert!(api.describe(5).starts_with("invalid usage"), "{}", api.describe(5));
        assert!(api.describe(7).contains("in progress"), "{}", api.describe(7));
    }
}
