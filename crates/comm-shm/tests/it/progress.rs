//! A slow rank is not a stalled one.

use std::thread;
use std::time::{Duration, Instant};

use headspan_comm::progress::{at_work, excused};
use headspan_comm_shm::{Comm, Error, Result, run};

const TIMEOUT: Duration = Duration::from_millis(400);
const DELAY: Duration = Duration::from_millis(1200);

fn compute() {
    let start = Instant::now();
    while start.elapsed() < DELAY {}
}

/// What a barrier gives rank 0 while rank 2 does this, and rank 1 waits too.
fn barrier_after(delay: fn()) -> Result<()> {
    let mut outcomes = run(3, TIMEOUT, |comm| {
        comm.share_progress();
        if comm.rank() == 2 {
            delay();
        }
        // The time that a rank spends on waiting is no work.
        at_work(|| comm.barrier())
    });
    outcomes.swap_remove(0)
}

#[test]
fn an_excused_rank_outlasts_the_deadline() {
    assert_eq!(barrier_after(|| excused(|| thread::sleep(DELAY))), Ok(()));
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_at_work_outlasts_the_deadline() {
    assert_eq!(barrier_after(|| at_work(compute)), Ok(()));
}

#[test]
fn a_rank_that_sleeps_or_only_spins_does_not() {
    for delay in [|| at_work(|| thread::sleep(DELAY)), compute] {
        assert!(matches!(barrier_after(delay), Err(Error::Timeout { peer: Some(2), .. })));
    }
}
