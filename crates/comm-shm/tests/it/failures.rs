use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use headspan_comm::{Comm, Counts, Departure, Error, Op, Result, Transfer};
use headspan_comm_shm::{ShmComm, run};

use crate::PATIENT;

const BRIEF: Duration = Duration::from_millis(200);

/// What ranks 0 and 2 get from an all-reduce of each kind while rank 1 runs `stray` instead.
fn beside_a_stray(timeout: Duration, stray: impl Fn(ShmComm) + Sync) -> Vec<Error> {
    let outcomes = [1, 100_000].into_iter().flat_map(|len| {
        run(3, timeout, |comm| match comm.rank() {
            1 => catch_unwind(AssertUnwindSafe(|| stray(comm))).ok().and(None),
            _ => Some(comm.all_reduce(None, &mut vec![1.0_f32; len][..], Op::Sum).unwrap_err()),
        })
    });
    let errors: Vec<Error> = outcomes.flatten().collect();
    assert_eq!(errors.len(), 4);
    errors
}

#[test]
fn a_rank_that_returns_early_is_named() {
    for error in beside_a_stray(PATIENT, drop) {
        assert_eq!(error.to_string(), "all_reduce failed because rank 1 has already returned");
    }
}

#[test]
fn a_rank_that_panics_is_named() {
    for error in beside_a_stray(PATIENT, |_comm| panic!("on purpose")) {
        assert_eq!(error.to_string(), "all_reduce failed because rank 1 panicked");
    }
}

#[test]
fn a_different_call_is_named() {
    let strays: [fn(&ShmComm) -> Result<()>; 4] = [
        |comm| comm.barrier(),
        |comm| comm.all_reduce(None, &mut [0.0_f32; 2][..], Op::Sum),
        |comm| comm.all_reduce(None, &mut [0_i32][..], Op::Sum),
        |comm| comm.all_reduce(None, &mut [0.0_f32][..], Op::Max),
    ];
    for stray in strays {
        for error in beside_a_stray(PATIENT, |comm| drop(stray(&comm))) {
            let Error::Mismatch { rank, peer, .. } = error else { panic!("{error}") };
            assert!(rank == 1 || peer == 1, "{error}");
        }
    }
}

#[test]
fn counts_that_differ_between_ranks_are_refused() {
    let calls: [fn(&ShmComm) -> Result<()>; 3] = [
        |comm| {
            let counts = [[1, 2], [2, 1]][comm.rank()];
            comm.all_gather(None, &mut [0_u8; 3][..], Counts::PerRank(&counts))
        },
        |comm| {
            let counts = Counts::PerRank(&[1, 2]);
            comm.all_to_all(&[0_u8; 3][..], counts, &mut [0; 3][..], counts)
        },
        |comm| comm.send_receive(&[0_u8; 2][..], 1 - comm.rank(), &mut [0; 3][..], 1 - comm.rank()),
    ];
    for call in calls {
        for outcome in run(2, PATIENT, |comm| call(&comm)) {
            assert!(matches!(outcome, Err(Error::Mismatch { .. })), "{outcome:?}");
        }
    }
}

#[test]
fn a_stalled_rank_is_named_and_touches_nothing_afterwards() {
    let gave_up = Barrier::new(2);
    let outcomes = run(2, BRIEF, |comm| {
        let mut values = vec![1.0_f32; 100_000];
        if comm.rank() == 1 {
            gave_up.wait();
        }
        let outcome = comm.all_reduce(None, &mut values[..], Op::Sum);
        if comm.rank() == 0 {
            gave_up.wait();
        }
        gave_up.wait();
        assert!(values.iter().all(|&value| value == 1.0));
        outcome.unwrap_err().to_string()
    });
    assert_eq!(outcomes, ["all_reduce timed out on rank 0 after 200ms, waiting for rank 1"; 2]);
}

#[test]
fn a_slow_rank_is_no_failure() {
    // Together the delays exceed the timeout, which holds for each wait.
    let outcomes = run(3, Duration::from_secs(2), |comm| {
        (0..6).try_for_each(|step| {
            if comm.rank() == step % 3 {
                sleep(2 * BRIEF);
            }
            comm.barrier()
        })
    });
    assert_eq!(outcomes, [Ok(()), Ok(()), Ok(())]);
}

#[test]
fn a_failure_reaches_other_groups_with_the_original_rank_numbers() {
    let checked = Barrier::new(3);
    let outcomes = run(4, PATIENT, |comm| {
        let pair = comm.split(comm.rank() / 2, 0).ok();
        let outcome = match (comm.rank(), &pair) {
            (3, _) => return None,
            // Rank 0 waits for a rank that is alive and well.
            (0 | 2, Some(pair)) => pair.barrier().err(),
            _ => None,
        };
        checked.wait();
        outcome
    });
    let gone = Error::PeerGone { operation: "barrier", peer: 3, departure: Departure::Returned };
    assert_eq!(outcomes, [Some(gone.clone()), None, Some(gone), None]);
}

#[test]
fn a_panic_in_overlapped_work_takes_back_what_was_sent() {
    let unwound = Barrier::new(2);
    let outcomes = run(2, PATIENT, |comm| {
        let mut data = [comm.rank() as u8; 4];
        if comm.rank() == 0 {
            let mut send = [Transfer::Send { data: &data[..], to: 1 }];
            let panics = || comm.overlap::<u8, ()>(&mut send, |_| panic!("on purpose"));
            catch_unwind(AssertUnwindSafe(panics)).unwrap_err();
        }
        unwound.wait();
        let mut receive = [Transfer::Receive { data: &mut data[..], from: 1 - comm.rank() }];
        (comm.overlap::<u8, ()>(&mut receive, |_| ()).unwrap_err().to_string(), data)
    });
    assert_eq!(outcomes[1], ("overlap failed because rank 0 panicked".into(), [1; 4]));
}

#[test]
fn a_call_inside_another_is_refused_and_harms_nothing() {
    run(2, PATIENT, |comm| {
        let inner = comm.overlap::<u8, _>(&mut [], |_| comm.barrier()).unwrap();
        let refusal = "barrier failed: another call on this communicator has not returned";
        assert_eq!(inner.unwrap_err().to_string(), refusal);
        comm.barrier().unwrap();
    });
}

#[test]
fn polling_lets_a_sender_finish_during_the_work() {
    let sent = std::sync::atomic::AtomicBool::new(false);
    let started = Barrier::new(2);
    let ordering = std::sync::atomic::Ordering::SeqCst;
    let received = run(2, PATIENT, |comm| {
        let mut data = [7 * (1 - comm.rank() as u8)];
        if comm.rank() == 0 {
            started.wait();
            let outcome =
                comm.overlap::<u8, ()>(&mut [Transfer::SendToAll { data: &data[..] }], |_| ());
            sent.store(true, ordering);
            outcome.unwrap();
        } else {
            let mut receive = [Transfer::Broadcast { data: &mut data[..], root: 0 }];
            let work = |poll: &dyn Fn()| {
                started.wait();
                while !sent.load(ordering) {
                    poll();
                    std::thread::yield_now();
                }
            };
            comm.overlap::<u8, ()>(&mut receive, work).unwrap();
        }
        data[0]
    });
    assert_eq!(received, [7, 7]);
}
