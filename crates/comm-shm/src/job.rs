//! What holds for a whole job: its deadline, its first failure, and whether it gets anywhere.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use headspan_comm::transport::{Activity, Pulse};
use headspan_comm::{Error, Result};

use crate::sync::lock;

/// The least time between two looks at the ranks' pulses, however many ranks wait.
pub(crate) const LOOK_EVERY: Duration = Duration::from_millis(20);

/// What all the communicators split from one original share.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) timeout: Duration,
    /// Whether ranks outnumber cores, so that spinning only keeps a peer from running.
    pub(crate) crowded: bool,
    pub(crate) failure: OnceLock<Error>,
    pulses: Mutex<Pulses>,
    /// Counts the looks that found a rank at work.
    progress: AtomicU64,
}

/// Those of the ranks that share their progress.
#[derive(Debug, Default)]
struct Pulses {
    list: Vec<Pulse>,
    looked: Option<Instant>,
}

impl Job {
    pub(crate) fn new(ranks: usize, timeout: Duration) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let (failure, pulses, progress) = Default::default();
        Self { timeout, crowded: ranks > cores, failure, pulses, progress }
    }

    pub(crate) fn follow(&self, pulse: Pulse) {
        lock(&self.pulses).list.push(pulse);
    }

    /// A mark for [`has_progressed`](Self::has_progressed).
    pub(crate) fn known_progress(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    /// Whether any rank was seen at work since `mark`, which moves up to now.
    pub(crate) fn has_progressed(&self, mark: &mut u64) -> bool {
        let mut pulses = lock(&self.pulses);
        if pulses.looked.is_none_or(|looked| looked.elapsed() >= LOOK_EVERY.min(self.timeout)) {
            pulses.looked = Some(Instant::now());
            let activities = pulses.list.iter_mut().map(Pulse::look);
            let working = activities.filter(|activity| *activity == Activity::Working).count();
            self.progress.fetch_add(u64::from(working > 0), Relaxed);
        }
        std::mem::replace(mark, self.known_progress()) != *mark
    }

    /// Fails with the job's first failure, if it has had one.
    pub(crate) fn check(&self, operation: &'static str) -> Result<()> {
        match self.failure.get() {
            None => Ok(()),
            Some(&Error::PeerGone { peer, departure, .. }) => {
                Err(Error::PeerGone { operation, peer, departure })
            }
            Some(error) => Err(error.clone()),
        }
    }
}

/// Tells whoever owns the ranks' threads how their job failed, without being a rank.
#[derive(Debug, Clone)]
pub struct Monitor(pub(crate) Arc<Job>);

impl Monitor {
    /// The first failure of any call. Later calls on all ranks repeat it.
    pub fn failure(&self) -> Option<&Error> {
        self.0.failure.get()
    }

    /// A count that rises while a rank that [shares its progress](crate::ShmComm::share_progress)
    /// is at work.
    pub fn progress(&self) -> u64 {
        let mut mark = 0;
        self.0.has_progressed(&mut mark);
        mark
    }
}
