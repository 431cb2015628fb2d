//! The thread team and the CPU's copies.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use headspan_tensor::{Block, Cpu, Device, Error};
use rayon::prelude::*;

fn assert_each_task_runs_once(cpu: &Cpu, tasks: usize) {
    let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
    cpu.for_each(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
    assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
}

#[test]
fn a_held_team_runs_each_task_of_each_loop_once() {
    for threads in [1, 2, 7] {
        let cpu = Cpu::new(threads).unwrap();
        cpu.with_team(|| (0..3000).for_each(|round| assert_each_task_runs_once(&cpu, round % 23)));
    }
}

#[test]
fn loops_nest_and_run_inside_a_callers_pool() {
    let own = Cpu::new(3).unwrap();
    own.for_each(8, |_| assert_each_task_runs_once(&own, 9));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    pool.install(|| {
        assert_eq!(Cpu::current_pool().threads(), 3);
        (0..200).into_par_iter().for_each(|_| assert_each_task_runs_once(&Cpu::current_pool(), 9));
    });
}

#[test]
fn a_panic_in_a_task_reaches_the_caller_and_the_team_survives() {
    let cpu = Cpu::new(3).unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(|| cpu.for_each(50, |task| assert_ne!(task, 31))));
    assert!(outcome.is_err());
    assert_each_task_runs_once(&cpu, 50);
}

#[test]
fn polling_follows_each_task_and_ends_with_its_scope() {
    let (cpu, polls) = (Cpu::single_threaded(), Cell::new(0));
    cpu.polling(&|| polls.set(polls.get() + 1), || cpu.for_each(5, |_| {}));
    cpu.for_each(5, |_| {});
    assert_eq!(polls.get(), 5);
}

#[test]
fn blocks_are_copied_and_checked() {
    let cpu = Cpu::single_threaded();
    let block = Block { rows: 2, width: 2, from_stride: 3, to_stride: 2 };
    let mut to = [0; 4];
    cpu.copy(&[1, 2, 3, 4, 5], &mut to, block).unwrap();
    assert_eq!(to, [1, 2, 4, 5]);
    let short = cpu.copy(&[1, 2, 3, 4], &mut to, block);
    assert!(matches!(short, Err(Error::Length { expected: 5, actual: 4, .. })));
}

#[test]
fn an_impossible_allocation_is_an_error() {
    let refused = Cpu::single_threaded().zeros::<f64>(usize::MAX / 2);
    assert!(matches!(refused, Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_team_that_waits_does_not_hold_up_another_on_its_pool() {
    let (cpu, (done, finished)) = (Cpu::new(2).unwrap(), std::sync::mpsc::channel());
    cpu.with_team(|| {
        // Two tasks that meet prove that the pool's one thread is now in this team.
        let meeting = std::sync::Barrier::new(2);
        cpu.for_each(2, |_| _ = meeting.wait());
        let other = cpu.clone();
        std::thread::spawn(move || {
            assert_each_task_runs_once(&other, 9);
            done.send(())
        });
        finished.recv_timeout(std::time::Duration::from_secs(30)).unwrap();
    });
}
