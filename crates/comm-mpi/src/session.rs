//! Starting and ending MPI.

use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::rc::Rc;
use std::{fmt, mem, thread};

use headspan_comm::{Error, Result};
use mpi::Threading;
use mpi::environment::Universe;
use mpi::topology::{Communicator, SimpleCommunicator};

use crate::options::MpiOptions;
use crate::watchdog::{ABORTED, Watchdog};
use crate::{MpiComm, raw};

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
