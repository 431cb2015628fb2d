//! A team of threads that stays together for many short parallel loops.
//!
//! A decode step has about 140 loops of some tens of microseconds each, and waking a pool costs as
//! much as one of them. So the helpers wait in [`Team::serve`], spinning briefly and then parking,
//! while the leader posts one loop after another. The leader waits only for helpers that have
//! *joined* a loop: one that the scheduler has set aside holds nobody up.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, LocalKey};
use std::time::{Duration, Instant};

/// Spins before the first yield: about as long as the serial gap between two loops of a step.
const SPINS: usize = 200;
/// How long to go on yielding before parking. A yield is free on an idle core, and hands the core
/// over where threads outnumber cores.
const YIELD_FOR: Duration = Duration::from_micros(300);

/// How often a parked helper runs a job of its pool. Another team on the same pool cannot end until
/// its own jobs have run, and this team's leader may be waiting for that one in a collective.
const PARK_FOR: Duration = Duration::from_millis(20);

/// The pool that a team is drawn from, and the team's size.
pub(crate) type Id = (usize, usize);

/// Takes a member's index and a task's.
type Task<'a> = &'a (dyn Fn(usize, usize) + Sync);

thread_local! {
    /// The team that this thread leads, while it is between loops.
    static LED: Cell<Option<NonNull<Team>>> = const { Cell::new(None) };
    /// Whether this thread leads or serves a team.
    static MEMBER: Cell<bool> = const { Cell::new(false) };
    /// What this thread calls between its tasks.
    static POLL: Cell<Option<NonNull<dyn Fn()>>> = const { Cell::new(None) };
}

struct Loop<'a> {
    task: Task<'a>,
    tasks: usize,
    next: AtomicUsize,
    panics: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Loop<'_> {
    fn work(&self, member: usize) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            while let index = self.next.fetch_add(1, Relaxed)
                && index < self.tasks
            {
                (self.task)(member, index);
                poll();
            }
        }));
        if let Err(payload) = outcome {
            // Not dropped here: a payload whose drop panicked would unwind past the team's counts.
            self.panics.lock().unwrap_or_else(PoisonError::into_inner).push(payload);
        }
    }
}

#[derive(Default)]
pub(crate) struct Team {
    id: Id,
    /// Counts the loops posted, and the dismissal.
    posts: AtomicUsize,
    /// The open [`Loop`], or null.
    open: AtomicPtr<()>,
    /// Helpers that may hold the pointer in `open`.
    joined: AtomicUsize,
    dismissed: AtomicBool,
    posted: Signal,
    left: Signal,
}

impl Team {
    pub(crate) fn new(id: Id) -> Self {
        Self { id, ..Self::default() }
    }

    /// Runs `work` as the leader, and dismisses the helpers however it ends.
    pub(crate) fn lead<R>(&self, work: impl FnOnce() -> R) -> R {
        let _dismiss = OnDrop(|| {
            self.dismissed.store(true, SeqCst);
            self.post();
        });
        with_local(&MEMBER, true, || with_local(&LED, Some(NonNull::from(self)), work))
    }

    /// Helps with each loop until dismissed.
    pub(crate) fn serve(&self, member: usize) {
        // A leader that waits inside rayon may be handed one of its own helpers' jobs, and would
        // then wait for itself.
        if !is_member() {
            with_local(&MEMBER, true, || self.help(member));
        }
    }

    fn help(&self, member: usize) {
        let mut seen = 0;
        loop {
            self.posted.wait_until(|| self.posts.load(SeqCst) != seen, || _ = rayon::yield_now());
            seen = self.posts.load(SeqCst);
            if self.dismissed.load(SeqCst) {
                return;
            }
            self.joined.fetch_add(1, SeqCst);
            // SAFETY: the leader nulls `open` and then waits for `joined` to reach zero before the
            // loop goes out of scope. This thread raised `joined` before it read the pointer.
            if let Some(open) = unsafe { self.open.load(SeqCst).cast::<Loop>().as_ref() } {
                open.work(member);
            }
            self.joined.fetch_sub(1, SeqCst);
            self.left.notify();
        }
    }

    fn run(&self, tasks: usize, task: Task) {
        let open = Loop { task, tasks, next: AtomicUsize::new(0), panics: Mutex::default() };
        self.open.store(ptr::from_ref(&open).cast_mut().cast(), SeqCst);
        self.post();
        // A loop nested in a task must not take over this team.
        with_local(&LED, None, || open.work(0));
        self.open.store(ptr::null_mut(), SeqCst);
        self.left.wait_until(|| self.joined.load(SeqCst) == 0, || {});
        if let Some(payload) =
            open.panics.into_inner().unwrap_or_else(PoisonError::into_inner).pop()
        {
            resume_unwind(payload);
        }
    }

    fn post(&self) {
        self.posts.fetch_add(1, SeqCst);
        self.posted.notify();
    }
}

/// Whether this thread is in a team. It must not open another, whose helpers could be waiting in
/// the first.
pub(crate) fn is_member() -> bool {
    MEMBER.get()
}

/// Runs a loop on the team that this thread leads, or alone if it leads none of that pool.
pub(crate) fn run(id: Id, tasks: usize, task: Task) {
    // SAFETY: `Team::lead` sets the pointer from a live borrow, and takes it back before it returns.
    match LED.get().map(|team| unsafe { team.as_ref() }) {
        Some(team) if team.id == id => team.run(tasks, task),
        _ => run_alone(tasks, task),
    }
}

pub(crate) fn run_alone(tasks: usize, task: Task) {
    for index in 0..tasks {
        task(0, index);
        poll();
    }
}

/// Runs `work`, with `poll` called after each task that this thread takes.
pub(crate) fn polling<R>(poll: &dyn Fn(), work: impl FnOnce() -> R) -> R {
    // SAFETY: only the lifetime changes, and `with_local` takes the pointer back before it ends.
    let poll = unsafe { std::mem::transmute::<&dyn Fn(), NonNull<dyn Fn()>>(poll) };
    with_local(&POLL, Some(poll), work)
}

fn poll() {
    if let Some(poll) = POLL.get() {
        // SAFETY: the pointer is set only while `polling`, further up this stack, borrows it.
        unsafe { poll.as_ref()() };
    }
}

fn with_local<T: Copy, R>(
    key: &'static LocalKey<Cell<T>>,
    value: T,
    work: impl FnOnce() -> R,
) -> R {
    let previous = key.replace(value);
    let _restore = OnDrop(|| key.set(previous));
    work()
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// Waiting that spins, then yields, then parks. Notifying costs one load while nobody is parked.
#[derive(Default)]
struct Signal {
    parked: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn() -> bool, between_parks: impl Fn()) {
        for _ in 0..SPINS {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while start.elapsed() < YIELD_FOR {
            if ready() {
                return;
            }
            thread::yield_now();
        }
        loop {
            let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
            self.parked.fetch_add(1, SeqCst);
            drop(self.changed.wait_timeout_while(guard, PARK_FOR, |()| !ready()));
            self.parked.fetch_sub(1, SeqCst);
            if ready() {
                return;
            }
            between_parks();
        }
    }

    fn notify(&self) {
        if self.parked.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}
