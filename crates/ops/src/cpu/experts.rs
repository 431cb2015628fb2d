//! All the experts of a product in one parallel region. Each task is an ordinary product on one
//! thread, so an expert's results have the bits that it would give alone.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use headspan_simd::MAX_LANES;
use headspan_tensor::{Cpu, SharedSlice};

use super::{CpuOps, CpuWeight};
use crate::{ExpertProduct, Result, Routes};

/// The most visits in a task, so that a popular expert is shared among the threads.
const TASK_VISITS: usize = 128;

/// With few experts at work, their rows are cut until each thread has this many tasks.
const TASKS_PER_THREAD: usize = 2;

/// The memory that mixtures keep between calls.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    tasks: Vec<Task>,
    workers: Vec<Mutex<Option<CpuOps>>>,
}

/// Either all rows or one visit, so that its results are neighbours.
#[derive(Debug)]
struct Task {
    expert: usize,
    visits: Range<usize>,
    rows: Range<usize>,
}

fn pieces(whole: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(len).map(move |start| start..whole.end.min(start + len))
}

impl CpuOps {
    pub(super) fn multiply_experts(
        &mut self,
        product: &ExpertProduct<CpuWeight>,
        routes: &Routes,
        input: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        let (columns, width) =
            (product.columns(routes, input.len(), out.len())?, product.rows.len());
        if out.is_empty() {
            return Ok(());
        }
        let Scratch { tasks, workers } = &mut self.experts;
        let cuts = (TASKS_PER_THREAD * self.cpu.threads()).div_ceil(routes.groups().count());
        tasks.clear();
        for (expert, visits) in routes.groups() {
            let height = match visits.len() {
                1 => width.div_ceil(cuts).next_multiple_of(MAX_LANES),
                _ => width,
            };
            for visits in pieces(visits, TASK_VISITS) {
                let task = |rows| Task { expert, visits: visits.clone(), rows };
                tasks.extend(pieces(0..width, height).map(task));
            }
        }
        // The longest go first, so that the threads finish together.
        tasks.sort_unstable_by_key(|task| usize::MAX - task.visits.len());

        let (out, failure) = (SharedSlice::new(out), OnceLock::new());
        let (target, activations) = (self.target, self.activations);
        self.cpu.for_each_with(workers, tasks.len(), |worker, index| {
            let Task { expert, visits, rows } = &tasks[index];
            let worker = worker.get_or_insert_with(|| Self::new(Cpu::single_threaded()));
            (worker.target, worker.activations) = (target, activations);
            let place = visits.start * width + rows.start..(visits.end - 1) * width + rows.end;
            // SAFETY: tasks differ in their visits or in their rows, and this place has no others.
            let out = unsafe { out.part(place) };
            let input = &input[visits.start * columns..visits.end * columns];
            if let Err(error) = product.run::<Cpu, _>(worker, *expert, rows.clone(), input, out) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
