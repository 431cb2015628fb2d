//! Shared memory under the conformance suite, under failures and under stress.

mod failures;
mod footprint;
mod progress;
mod stress;

use std::time::Duration;

use headspan_comm::conformance;
use headspan_comm::{Comm, Counts, Op, Staged};
use headspan_comm_shm::run;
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
