//! Each Python thread keeps its kernels, with their threads and scratch memory, from call to call.

use std::cell::RefCell;
use std::num::NonZero;
use std::{process, thread};

use headspan_attention_cpu::{Cpu, CpuAttention, Result};

/// With fewer multiply-adds, a call is over before a sleeping thread has woken up.
const LEAST_SHARED_WORK: usize = 1 << 21;
/// Fewer rows on a key take as long as this many, since they wait for memory.
const LEAST_ROWS: usize = 8;

thread_local! {
    static ALONE: RefCell<CpuAttention> = RefCell::new(CpuAttention::new(Cpu::single_threaded()));
    static TEAM: RefCell<Option<Team>> = const { RefCell::new(None) };
}

struct Team {
    kernel: CpuAttention,
    /// What was asked for: `None` is one for each core.
    threads: Option<usize>,
    process: u32,
}

impl Drop for Team {
    /// After a `fork` its threads are gone, and may have left their locks held.
    fn drop(&mut self) {
        if self.process != process::id() {
            std::mem::forget(std::mem::take(&mut self.kernel));
        }
    }
}

/// The threads that were asked for, or one if queries and values of these shapes are little work.
pub(crate) fn threads_worth_waking(
    asked: Option<usize>,
    q: &[usize],
    v: &[usize],
) -> Option<usize> {
    let size = |shape: &[usize]| shape.iter().fold(1_usize, |size, &len| size.saturating_mul(len));
    let keys = v.iter().rev().nth(1).copied().unwrap_or(0);
    let one_product = size(q).saturating_mul(keys).max(size(v).saturating_mul(LEAST_ROWS));
    if one_product < LEAST_SHARED_WORK / 2 { Some(1) } else { asked }
}

/// Lends `work` a kernel on so many threads, or with `None` on one for each core.
pub(crate) fn with(
    threads: Option<usize>,
    work: impl FnOnce(&mut CpuAttention) -> Result<()>,
) -> Result<()> {
    if threads == Some(1) {
        return ALONE.with_borrow_mut(work);
    }
    TEAM.with_borrow_mut(|team| {
        let process = process::id();
        let kept = team.take().filter(|team| (team.threads, team.process) == (threads, process));
        let team = team.insert(match kept {
            Some(team) => team,
            None => {
                let cores = || thread::available_parallelism().map_or(1, NonZero::get);
                let cpu = Cpu::new(threads.unwrap_or_else(cores))?;
                Team { kernel: CpuAttention::new(cpu), threads, process }
            }
        });
        work(&mut team.kernel)
    })
}
