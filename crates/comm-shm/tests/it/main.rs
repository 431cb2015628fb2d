//! Shared memory under the conformance suite, under failures and under stress.

mod failures;
mod footprint;

use std::time::Duration;

use headspan_comm::conformance::{self, Pattern};
use headspan_comm::{Comm, Counts, Op, Result, Staged};
use headspan_comm_shm::{ShmComm, run};
use headspan_tensor::Cpu;

const PATIENT: Duration = Duration::from_secs(60);

#[test]
fn conforms_on_awkward_rank_counts() {
    for ranks in [1, 2, 3, 4, 7] {
        let results = run(ranks, PATIENT, |comm| conformance::run(&comm, &Cpu::single_threaded()));
        assert!(results.iter().all(Result::is_ok), "{results:#?}");
    }
}

#[test]
fn conforms_under_the_staging_adapter() {
    for ranks in [1, 2, 3, 5] {
        let cpu = Cpu::single_threaded();
        let results =
            run(ranks, PATIENT, |comm| conformance::run(&Staged::new(cpu.clone(), comm), &cpu));
        assert!(results.iter().all(Result::is_ok), "{results:#?}");
    }
}

#[test]
fn reductions_run_in_rank_order() {
    // Left to right this is 1; most other orders give 0 or 2.
    let terms = [1e8_f32, 1.0, -1e8, 1.0];
    for len in [4, 40_000] {
        run(4, PATIENT, |comm| {
            let input = vec![terms[comm.rank()]; len];
            let mut sums = input.clone();
            comm.all_reduce(None, &mut sums[..], Op::Sum).unwrap();
            let mut part = vec![f32::NAN; len / 4];
            comm.reduce_scatter(Some(&input[..]), &mut part[..], Counts::Equal, Op::Sum).unwrap();
            assert!(sums.iter().chain(&part).all(|&sum| sum == 1.0));
        });
    }
}

/// One verified call, whose kind and length follow from `step`.
fn mixed_call(comm: &ShmComm, step: usize) -> Result<bool> {
    let (rank, size) = (comm.rank(), comm.size());
    let pattern = Pattern::new(Some(Op::Sum), size, step as u64);
    let choice = step.wrapping_mul(0x9e37_79b9) >> 8;
    // Now and then a length that is lent instead of staged.
    let len = if choice.is_multiple_of(499) { 2100 } else { choice % 5 };
    let input: Vec<u64> = (0..len).map(|index| pattern.input(rank, index)).collect();
    let mut output = input.clone();
    let came_from = |values: &[u64], sender| {
        values.iter().enumerate().all(|(index, &value)| value == pattern.input(sender, index))
    };
    Ok(match choice / 5 % 5 {
        0 => {
            comm.all_reduce(None, &mut output[..], Op::Sum)?;
            output.iter().enumerate().all(|(index, &sum)| pattern.is_reduction(index, sum))
        }
        1 => {
            comm.broadcast(&mut output[..], step % size)?;
            came_from(&output, step % size)
        }
        2 => {
            output.resize(len * size, 0);
            comm.all_gather(Some(&input[..]), &mut output[..], Counts::Equal)?;
            (0..size).all(|sender| came_from(&output[sender * len..][..len], sender))
        }
        3 => {
            let from = (rank + size - step % size) % size;
            comm.send_receive(&input[..], (rank + step) % size, &mut output[..], from)?;
            came_from(&output, from)
        }
        _ => {
            output.resize(len * size, 0);
            comm.gather(Some(&input[..]), &mut output[..], Counts::Equal, step % size)?;
            rank != step % size
                || (0..size).all(|sender| came_from(&output[sender * len..][..len], sender))
        }
    })
}

#[test]
fn a_hundred_thousand_mixed_calls_on_more_ranks_than_cores() {
    let cores = std::thread::available_parallelism().unwrap().get();
    run(cores + 2, PATIENT, |comm| {
        let half = comm.split(comm.rank() % 2, 0).unwrap();
        for step in 0..100_000 {
            let comm = if step % 3 == 0 { &half } else { &comm };
            assert!(mixed_call(comm, step).unwrap(), "step {step}");
        }
    });
}
