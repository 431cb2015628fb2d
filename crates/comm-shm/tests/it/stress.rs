//! Every kind of call in a long random order, with each result checked.

use headspan_comm::conformance::Pattern;
use headspan_comm::{Comm, Counts, Op, Result, Transfer};
use headspan_comm_shm::{ShmComm, run};

use crate::PATIENT;

/// Enough `u64` that they are lent instead of staged.
const LENT: usize = 2100;

/// Makes the call that follows from `step`, and says whether its result is right.
fn mixed_call(comm: &ShmComm, step: usize) -> Result<bool> {
    let (rank, size) = (comm.rank(), comm.size());
    let pattern = Pattern::new(Some(Op::Sum), size, step as u64);
    let choice = (step as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let (kind, root) = (choice / 5 % 10, step % size);
    let len = if choice.is_multiple_of(499) { LENT } else { choice as usize % 5 };

    let values = |len| (0..len).map(|index| pattern.input(rank, index)).collect::<Vec<u64>>();
    let poisoned = |len| vec![Pattern::poison::<u64>(); len];
    let sent_by = |sender, first, part: &[u64]| {
        part.iter().zip(first..).all(|(&value, index)| value == pattern.input(sender, index))
    };
    let sent_by_all = |first, whole: &[u64]| {
        (0..size).all(|sender| sent_by(sender, first, &whole[sender * len..][..len]))
    };
    let summed = |first, part: &[u64]| {
        part.iter().zip(first..).all(|(&sum, index)| pattern.is_reduction(index, sum))
    };
    let (own, to, from) = (rank * len, (rank + root) % size, (rank + size - root) % size);

    let (mut part, mut whole) = (poisoned(len), poisoned(len * size));
    Ok(match kind {
        0 => {
            part = values(len);
            comm.all_reduce(None, &mut part[..], Op::Sum)?;
            summed(0, &part)
        }
        1 => {
            comm.reduce(Some(&values(len)[..]), &mut part[..], Op::Sum, root)?;
            rank != root || summed(0, &part)
        }
        2 => {
            whole = values(len * size);
            comm.reduce_scatter(None, &mut whole[..], Counts::Equal, Op::Sum)?;
            summed(own, &whole[own..][..len])
        }
        3 => {
            part = values(len);
            comm.broadcast(&mut part[..], root)?;
            sent_by(root, 0, &part)
        }
        4 => {
            comm.all_gather(Some(&values(len)[..]), &mut whole[..], Counts::Equal)?;
            sent_by_all(0, &whole)
        }
        5 => {
            comm.gather(Some(&values(len)[..]), &mut whole[..], Counts::Equal, root)?;
            rank != root || sent_by_all(0, &whole)
        }
        6 => {
            comm.scatter(Some(&values(len * size)[..]), &mut part[..], Counts::Equal, root)?;
            sent_by(root, own, &part)
        }
        7 => {
            let counts = Counts::Equal;
            comm.all_to_all(&values(len * size)[..], counts, &mut whole[..], counts)?;
            sent_by_all(own, &whole)
        }
        8 => {
            comm.send_receive(&values(len)[..], to, &mut part[..], from)?;
            sent_by(from, 0, &part)
        }
        _ => {
            let (input, mut shared) = (values(len), values(len));
            let mut transfers = [
                Transfer::Send { data: &input[..], to },
                Transfer::Broadcast { data: &mut shared[..], root },
                Transfer::Receive { data: &mut part[..], from },
            ];
            comm.overlap::<u64, ()>(&mut transfers, |poll| poll())?;
            sent_by(from, 0, &part) && sent_by(root, 0, &shared)
        }
    })
}

#[test]
fn a_hundred_thousand_mixed_calls_on_more_ranks_than_cores() {
    let cores = std::thread::available_parallelism().unwrap().get();
    run(cores + 3, PATIENT, |comm| {
        let half = comm.split(comm.rank() % 2, 0).unwrap();
        for step in 0..100_000 {
            let comm = if step % 3 == 0 { &half } else { &comm };
            assert!(mixed_call(comm, step).unwrap(), "step {step}");
        }
    });
}
