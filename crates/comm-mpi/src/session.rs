//! Starting and ending MPI.

use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, mem, thread};

use headspan_comm::{Error, Result};
use mpi::Threading;
use mpi::environment::Universe;
use mpi::topology::{Communicator, SimpleCommunicator};

use crate::watchdog::{ABORTED, Watchdog};
use crate::{MpiComm, raw};

/// How to run over MPI.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MpiOptions {
    /// The longest that any call may take.
    pub timeout: Duration,
    /// Is told why, on another thread, just before a missed deadline ends the process.
    pub on_abort: fn(&Error),
    /// The most elements in one MPI call, which all ranks must agree on. The default, 2²⁷, keeps
    /// the bytes within a 32-bit count too.
    pub piece: usize,
    /// The rank that the launcher gave this process, which an error names until MPI has started.
    pub launcher_rank: usize,
}

impl MpiOptions {
    /// A call that takes longer than `timeout` **ends the process** with status 1, once `on_abort`
    /// has had the error. It cannot return instead: MPI has no way to cancel a collective, and
    /// would go on using its buffers.
    pub fn abort_after(timeout: Duration, on_abort: fn(&Error)) -> Self {
        Self { timeout, on_abort, piece: 1 << 27, launcher_rank: 0 }
    }

    /// A call waits for as long as MPI does, which may be for ever.
    pub fn without_deadline() -> Self {
        Self::abort_after(Duration::MAX, |_| ())
    }
}

/// The name and version of the MPI library. This works before MPI starts.
pub fn version() -> String {
    let text = mpi::environment::library_version().unwrap_or_default();
    let first = text.split([',', '\n', '\0']).next().unwrap_or_default();
    first.split_whitespace().filter(|&word| word != "Version:").collect::<Vec<_>>().join(" ")
}

/// MPI, as started by this crate.
///
/// Call [`finalize`](Self::finalize) when all went well. Without that MPI is never finalised, so
/// that a rank which fails alone exits, and the launcher ends the rest.
pub struct Mpi {
    session: Rc<Session>,
}

impl Mpi {
    /// Starts MPI on this thread, which can happen once in a process.
    pub fn init(options: MpiOptions) -> Result<Self> {
        const OPERATION: &str = "starting MPI";
        let refused =
            |reason: &str| Error::Transport { operation: OPERATION, reason: reason.into() };
        let mut session = Session::new(options)?;
        let start = || mpi::initialize_with_threading(Threading::Funneled);
        let (universe, granted) = (session.watchdog.watch(OPERATION, None, start))
            .ok_or_else(|| refused("it can start only once in a process"))?;
        session.watchdog.set_rank(universe.world().rank() as usize);
        session.universe = Some(universe);
        if granted < Threading::Funneled {
            return Err(refused("the library does not allow a process to have several threads"));
        }
        Ok(Self { session: Rc::new(session) })
    }

    /// A new communicator of all ranks. Every rank calls this.
    pub fn world(&self) -> Result<MpiComm> {
        MpiComm::duplicate(&SimpleCommunicator::world(), Rc::clone(&self.session))
    }

    /// Finalises MPI as soon as its last communicator is dropped.
    pub fn finalize(self) {
        self.session.succeeded.set(true);
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mpi").finish_non_exhaustive()
    }
}

/// What the communicators of a process share.
pub(crate) struct Session {
    pub(crate) watchdog: Watchdog,
    pub(crate) piece: usize,
    /// This library's `MPI_IN_PLACE`.
    pub(crate) in_place: *mut c_void,
    /// The first error after which the ranks may be out of step.
    pub(crate) failure: OnceCell<Error>,
    succeeded: Cell<bool>,
    /// Absent if the program started MPI itself.
    universe: Option<Universe>,
}

impl Session {
    pub(crate) fn new(options: MpiOptions) -> Result<Self> {
        let library = version();
        let in_place = raw::in_place(&library).ok_or_else(|| Error::Transport {
            operation: "starting MPI",
            reason: format!("{library} is neither Open MPI nor of the MPICH family"),
        })?;
        Ok(Self {
            piece: options.piece.clamp(1, i32::MAX as usize),
            watchdog: Watchdog::start(options)?,
            in_place,
            failure: OnceCell::new(),
            succeeded: Cell::new(false),
            universe: None,
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends the job if this thread is panicking. The panic has printed its message by now.
    pub(crate) fn abort_on_panic(&self) {
        if thread::panicking() {
            self.watchdog.watch("aborting MPI", None, || SimpleCommunicator::world().abort(ABORTED))
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some(universe) = self.universe.take() else { return };
        self.abort_on_panic();
        if self.succeeded.get() {
            self.watchdog.watch("finalising MPI", None, || drop(universe));
        } else {
            mem::forget(universe);
        }
    }
}
