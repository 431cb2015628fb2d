use std::sync::{Arc, Mutex, PoisonError};

use rayon::{Scope, ThreadPool, ThreadPoolBuilder};

use crate::{Block, Device, Element, Error, Result, team};

/// The host as a [`Device`]: plain slices, and a team of threads for parallel loops.
///
/// The calling thread is always member 0 of the team, so a rank's MPI calls stay on one thread.
/// Clones share their threads. The default is [`Cpu::current_pool`].
#[derive(Debug, Clone, Default)]
pub struct Cpu {
    helpers: Helpers,
}

#[derive(Debug, Clone, Default)]
enum Helpers {
    None,
    Own(Arc<ThreadPool>),
    #[default]
    CurrentPool,
}

impl Cpu {
    /// A device with `threads` threads of its own, the caller's included.
    pub fn new(threads: usize) -> Result<Self> {
        match threads {
            0 => {
                Err(Error::Unsupported { reason: "a CPU device needs at least one thread".into() })
            }
            1 => Ok(Self::single_threaded()),
            _ => ThreadPoolBuilder::new()
                .num_threads(threads - 1)
                .thread_name(|index| format!("headspan-{}", index + 1))
                .build()
                .map(|pool| Self { helpers: Helpers::Own(Arc::new(pool)) })
                .map_err(|error| Error::Failed {
                    system: "the system",
                    doing: format!("start {threads} threads"),
                    reason: error.to_string(),
                }),
        }
    }

    /// A device that computes on the calling thread alone.
    pub const fn single_threaded() -> Self {
        Self { helpers: Helpers::None }
    }

    /// A device that borrows the `rayon` pool of each call: the one that the caller has
    /// installed, or else the global one.
    pub const fn current_pool() -> Self {
        Self { helpers: Helpers::CurrentPool }
    }

    /// The most threads that a parallel loop runs on.
    pub fn threads(&self) -> usize {
        match &self.helpers {
            Helpers::None => 1,
            Helpers::Own(pool) => pool.current_num_threads() + 1,
            Helpers::CurrentPool => rayon::current_num_threads(),
        }
    }

    /// Calls `task` with each index below `tasks`. Threads take the indices in rising order.
    pub fn for_each(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        self.run(tasks, &|_, index| task(index));
    }

    /// Like [`for_each`](Self::for_each), and lends each thread one element of `scratch`, which
    /// grows to the size of the team.
    pub fn for_each_with<S: Default + Send>(
        &self,
        scratch: &mut Vec<Mutex<S>>,
        tasks: usize,
        task: impl Fn(&mut S, usize) + Sync,
    ) {
        if scratch.len() < self.threads() {
            scratch.resize_with(self.threads(), Mutex::default);
        }
        self.run(tasks, &|member, index| {
            task(&mut scratch[member].lock().unwrap_or_else(PoisonError::into_inner), index);
        });
    }

    /// Calls `task` with each chunk of `len` elements (at least one) and its index.
    pub fn for_each_chunk<T: Send>(
        &self,
        values: &mut [T],
        len: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let chunks = values.chunks_mut(len.max(1)).enumerate();
        let (tasks, chunks) = (chunks.len(), Mutex::new(chunks));
        self.for_each(tasks, |_| {
            let next = chunks.lock().unwrap_or_else(PoisonError::into_inner).next();
            if let Some((index, chunk)) = next {
                task(index, chunk);
            }
        });
    }

    /// Runs `work` with the threads held ready, so that each parallel loop inside it starts in
    /// well under a microsecond instead of waking the pool.
    pub fn with_team<R>(&self, work: impl FnOnce() -> R) -> R {
        let threads = self.threads();
        if threads == 1 || team::is_member() {
            return work();
        }
        let team = team::Team::new(self.id());
        self.scope(|scope| {
            for member in 1..threads {
                let team = &team;
                scope.spawn(move |_| team.serve(member));
            }
            team.lead(work)
        })
    }

    /// Every parallel loop goes through here.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        if tasks <= 1 || self.threads() == 1 {
            team::run_alone(tasks, task);
        } else {
            self.with_team(|| team::run(self.id(), tasks, task));
        }
    }

    fn scope<'scope, R>(&self, work: impl FnOnce(&Scope<'scope>) -> R) -> R {
        match &self.helpers {
            Helpers::Own(pool) => pool.in_place_scope(work),
            _ => rayon::in_place_scope(work),
        }
    }

    /// Tells one set of threads from another.
    fn id(&self) -> team::Id {
        match &self.helpers {
            Helpers::Own(pool) => (Arc::as_ptr(pool).addr(), self.threads()),
            _ => (0, self.threads()),
        }
    }
}

/// Zeros whose pages are committed only as they are written.
pub(crate) fn zeros<T: Element>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::OutOfMemory { needed: len.saturating_mul(size_of::<T>()), free: None })
}

impl Device for Cpu {
    type Slice<T: Element> = [T];
    type Buffer<T: Element> = Vec<T>;

    fn zeros<T: Element>(&self, len: usize) -> Result<Vec<T>> {
        zeros(len)
    }

    fn upload<T: Element>(&self, from: &[T], to: &mut [T]) -> Result<()> {
        Error::check_len("the destination of a copy", to.len(), from.len())?;
        to.copy_from_slice(from);
        Ok(())
    }

    fn download<T: Element>(&self, from: &[T], to: &mut [T]) -> Result<()> {
        self.upload(from, to)
    }

    fn copy<T: Element>(&self, from: &[T], to: &mut [T], block: Block) -> Result<()> {
        block.check(from.len(), to.len())?;
        if !block.is_empty() {
            for row in 0..block.rows {
                let from = &from[row * block.from_stride..][..block.width];
                to[row * block.to_stride..][..block.width].copy_from_slice(from);
            }
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn step<E: From<Error>>(
        &self,
        _replay: Option<u64>,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        self.with_team(work)
    }

    fn polling<R>(&self, poll: &dyn Fn(), work: impl FnOnce() -> R) -> R {
        team::polling(poll, work)
    }
}
