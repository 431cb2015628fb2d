//! Where each rank's time goes, from the `tracing` spans of steps, layers and collectives.
//!
//! ```
//! use headspan_launch::profile::Profiler;
//! use headspan_launch::{Comm, LaunchError, LaunchOptions, Ranks};
//!
//! let (mut options, profiler) = (LaunchOptions::default(), Profiler::default());
//! (options.ranks, options.profiler) = (Some(2), Some(profiler.clone()));
//! Ranks::run(&options, |rank| {
//!     let _step = tracing::debug_span!(target: "headspan", "step").entered();
//!     Ok::<_, LaunchError>(rank.comm.barrier()?)
//! })?;
//!
//! let profile = profiler.take().expect("rank 0 is in this process");
//! assert!(profile.ranks.iter().all(|rank| rank.total().seconds() > 0.0));
//! # Ok::<(), LaunchError>(())
//! ```

mod recorder;
mod trace;

use std::iter::Sum;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use headspan_comm::{Comm, Counts, Op};
use serde::{Deserialize, Serialize};
use tracing::{Dispatch, dispatcher};

use self::recorder::{Recorder, Recording};
use crate::{HostComm, LaunchError, Rank, all_gather_values, host_name};

/// The phase in which a rank has ended its steps and another has not.
const IDLE: &str = "idle";
/// Ranks that have been asleep leave one barrier far apart, and the last of a few together.
const CLOCK_BARRIERS: usize = 4;

/// Asks for a profile, in [`LaunchOptions`](crate::LaunchOptions), and holds it once the
/// ranks have ended. Without one nothing is recorded. Clones share their profile.
#[derive(Debug, Clone, Default)]
pub struct Profiler {
    traces: bool,
    profile: Arc<Mutex<Option<Profile>>>,
}

/// What all the ranks of a job did in their steps, or in their calls of attention alone.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Profile {
    /// Each rank's phases. Every rank's times add up to the same.
    pub ranks: Vec<RankProfile>,
    /// Every span of every rank in Chrome's trace format, which Perfetto reads, if it was asked for.
    pub trace: Option<Vec<u8>>,
}

/// What one rank did.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankProfile {
    /// The name of each span that it entered, in order of first use, with the time that was spent
    /// there and in no further phase inside.
    pub phases: Vec<(String, Times)>,
}

/// Seconds, by how they were spent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Times {
    /// Outside the communicator, even if transfers went on meanwhile.
    pub compute: f64,
    /// In the communicator, moving data.
    pub communication: f64,
    /// In the communicator, until a slower rank came.
    pub waiting: f64,
    /// As [`Comm::bytes_sent`] counts.
    pub bytes_sent: u64,
}

impl Times {
    /// The three times together.
    pub fn seconds(self) -> f64 {
        self.compute + self.communication + self.waiting
    }
}

impl Sum for Times {
    fn sum<I: Iterator<Item = Self>>(times: I) -> Self {
        times.fold(Self::default(), |a, b| Self {
            compute: a.compute + b.compute,
            communication: a.communication + b.communication,
            waiting: a.waiting + b.waiting,
            bytes_sent: a.bytes_sent + b.bytes_sent,
        })
    }
}

impl RankProfile {
    /// All its phases together.
    pub fn total(&self) -> Times {
        self.phases.iter().map(|(_, times)| *times).sum()
    }
}

impl Profiler {
    /// Sets whether to make a [`Profile::trace`] too.
    pub fn with_trace(self, traces: bool) -> Self {
        Self { traces, ..self }
    }

    /// The profile, in the process of rank 0, once every rank has ended well.
    pub fn take(&self) -> Option<Profile> {
        self.profile.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// What the ranks must agree on, since they gather the profile together.
    pub(crate) fn mode(profiler: Option<&Self>) -> &'static str {
        profiler.map_or("neither", |profiler| if profiler.traces { "--trace" } else { "--profile" })
    }

    /// Runs one rank's `job` with its spans recorded. All ranks call this together.
    pub(crate) fn record<T, E: From<LaunchError>>(
        &self,
        rank: Rank,
        job: impl FnOnce(Rank) -> Result<T, E>,
    ) -> Result<T, E> {
        let comm = rank.comm.split(0, rank.comm.rank()).map_err(LaunchError::from)?;
        let epoch = same_instant(&comm)?;
        let recorder = Arc::new(Recorder::new(epoch));
        let result = dispatcher::with_default(&Dispatch::new(Arc::clone(&recorder)), || job(rank))?;
        let profile = self.gather(&comm, epoch, recorder.take())?;
        if comm.rank() == 0 {
            *self.profile.lock().unwrap_or_else(PoisonError::into_inner) = Some(profile);
        }
        Ok(result)
    }

    fn gather(
        &self,
        comm: &HostComm,
        epoch: Instant,
        mut recording: Recording,
    ) -> Result<Profile, LaunchError> {
        // The clocks of different hosts run at slightly different rates.
        let elapsed = (same_instant(comm)? - epoch).as_secs_f64();
        let mut on_root = [elapsed];
        comm.broadcast(&mut on_root[..], 0)?;
        if comm.node_of(comm.rank()) != comm.node_of(0) {
            recording.stretch(on_root[0] / elapsed);
        }
        if recording.is_cut_short() && comm.rank() == 0 {
            tracing::warn!("only the first {} spans of each rank were kept", recording.spans.len());
        }
        // Shared memory marks its waits itself.
        if comm.name() == "mpi" {
            find_waits(comm, &mut recording)?;
        }

        let phases = recording.phases.iter().map(|&(name, times)| (name.into(), times)).collect();
        let mut ranks = all_gather_values(comm, &RankProfile { phases })?;
        let longest = ranks.iter().map(|rank| rank.total().seconds()).fold(0.0, f64::max);
        for rank in ranks.iter_mut().filter(|_| comm.size() > 1) {
            let waiting = longest - rank.total().seconds();
            rank.phases.push((IDLE.into(), Times { waiting, ..Times::default() }));
        }
        let own_part = || trace::part(&recording, comm.rank(), comm.size(), &host_name());
        let trace = self.traces.then(|| gather_bytes(comm, own_part().as_bytes())).transpose()?;
        Ok(Profile { ranks, trace })
    }
}

/// Forgets what the calling rank has recorded, if it is being profiled: that was a warm-up.
#[doc(hidden)]
pub fn restart() {
    dispatcher::get_default(|dispatch| dispatch.downcast_ref::<Recorder>().map(Recorder::take));
}

/// One moment on every rank's own clock, to within the latency between them.
fn same_instant(comm: &HostComm) -> Result<Instant, LaunchError> {
    (0..CLOCK_BARRIERS).try_for_each(|_| comm.barrier())?;
    Ok(Instant::now())
}

/// MPI does not tell why a call takes long. Its time before the last rank made that call is waiting.
fn find_waits(comm: &HostComm, recording: &mut Recording) -> Result<(), LaunchError> {
    let (mut arrivals, fingerprint) = recording.calls();
    // Calls are matched by their order, so the ranks must have made the same ones.
    if all_gather_values(comm, &fingerprint)?.iter().all(|&other| other == fingerprint) {
        comm.all_reduce(None, &mut arrivals[..], Op::Max)?;
        recording.wait_until(&arrivals);
    }
    Ok(())
}

/// On rank 0, every rank's `part` in turn.
fn gather_bytes(comm: &HostComm, part: &[u8]) -> Result<Vec<u8>, LaunchError> {
    let lengths = all_gather_values(comm, &part.len())?;
    let mut whole = vec![0; if comm.rank() == 0 { lengths.iter().sum() } else { 0 }];
    comm.gather(Some(part), &mut whole[..], Counts::PerRank(&lengths), 0)?;
    Ok(whole)
}
