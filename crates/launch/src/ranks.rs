//! The threads of this process's ranks, and which of their errors to report.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;
use std::{fmt, thread};

use headspan_comm::transport::Deadline;
use headspan_comm::{Error as CommError, Solo, progress};
use headspan_comm_shm::{Monitor, ShmComm};

use crate::options::Transport;
use crate::{HostComm, LaunchError, LaunchOptions, Rank};

/// As much as a main thread has, which MPI and NCCL expect.
const STACK_BYTES: usize = 8 << 20;
/// How long after one rank's failure the others may take to end. They normally fail at their next
/// call, and the error need not wait for one that is busy or stuck.
const GRACE: Duration = Duration::from_secs(2);
/// How often [`Ranks::join`] looks at its deadline.
const TICK: Duration = Duration::from_millis(100);

enum Event<T, E> {
    /// MPI has given this process its rank, of so many.
    #[cfg(feature = "mpi")]
    Placed(usize, usize),
    /// The rank on the thread with this index has ended.
    Ended(usize, Outcome<T, E>),
}

enum Outcome<T, E> {
    Finished(T),
    Failed(E),
    Panicked(String),
}

/// The ranks of this process, each running a job on a thread of its own.
///
/// Dropping this leaves them running. After an error under MPI the process should exit, which
/// makes the launcher end the others.
pub struct Ranks<T, E> {
    events: Receiver<Event<T, E>>,
    /// For each thread, how it ended.
    outcomes: Vec<Option<Outcome<T, E>>>,
    /// The rank of the first thread.
    first: usize,
    size: usize,
    timeout: Duration,
    monitor: Option<Monitor>,
}

impl<T: Send + 'static, E: From<LaunchError> + Send + 'static> Ranks<T, E> {
    /// Runs `job` on every rank and waits: [`start`](Self::start), then [`join`](Self::join).
    pub fn run(
        options: &LaunchOptions,
        job: impl Fn(Rank) -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<Option<T>, E> {
        Self::start(options, job)?.join()
    }

    /// Starts `job` on every rank of this process. MPI can start only once in a process.
    pub fn start(
        options: &LaunchOptions,
        job: impl Fn(Rank) -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<Self, E> {
        options.check()?;
        let launcher = options.launcher();
        let transport = options.transport(launcher)?;
        let (sender, events) = channel();
        let (outcomes, timeout) = (Vec::new(), options.timeout);
        let mut ranks = Self { events, outcomes, first: 0, size: 1, timeout, monitor: None };
        let shared = options.clone();
        let job = Arc::new(move |comm: HostComm| {
            comm.share_progress().map_err(LaunchError::from)?;
            let rank = Rank::new(comm, &shared)?;
            // A thread that waits for a GPU spins, even if the GPU has hung.
            let counts_cpu_time = rank.gpu.is_none();
            let run = || match &shared.profiler {
                Some(profiler) => profiler.record(rank, &job),
                None => job(rank),
            };
            if counts_cpu_time { progress::at_work(run) } else { run() }
        });
        match transport {
            Transport::Solo => {
                ranks.spawn(&sender, move || job(HostComm::Solo(Solo::default())))?
            }
            Transport::Shm { ranks: size } => {
                ranks.size = size;
                for comm in ShmComm::group(size, timeout) {
                    ranks.monitor = Some(comm.monitor());
                    let job = Arc::clone(&job);
                    ranks.spawn(&sender, move || job(HostComm::Shm(comm)))?;
                }
            }
            #[cfg(feature = "mpi")]
            Transport::Mpi => {
                return ranks.enter_mpi(options, launcher, sender, move |comm| job(comm));
            }
        }
        Ok(ranks)
    }

    /// Starts MPI and `job` on one thread, and waits to learn this process's rank.
    #[cfg(feature = "mpi")]
    fn enter_mpi(
        mut self,
        options: &LaunchOptions,
        launcher: Option<crate::Launcher>,
        sender: Sender<Event<T, E>>,
        job: impl FnOnce(HostComm) -> Result<T, E> + Send + 'static,
    ) -> Result<Self, E> {
        use headspan_comm::Comm;

        let mut mpi_options =
            headspan_comm_mpi::MpiOptions::abort_after(options.timeout, options.on_abort);
        mpi_options.launcher_rank = launcher.map_or(0, |launcher| launcher.rank);
        let placed = sender.clone();
        self.spawn(&sender, move || {
            let mpi = headspan_comm_mpi::Mpi::init(mpi_options).map_err(LaunchError::from)?;
            let comm = mpi.world().map_err(LaunchError::from)?;
            launcher.map_or(Ok(()), |launcher| launcher.check(comm.size()))?;
            drop(placed.send(Event::Placed(comm.rank(), comm.size())));
            job(HostComm::Mpi(Box::new(comm))).inspect(|_| mpi.finalize())
        })?;
        // MPI's watchdog holds this wait's deadline.
        match self.events.recv() {
            Ok(Event::Placed(rank, size)) => (self.first, self.size) = (rank, size),
            Ok(Event::Ended(_, Outcome::Failed(error))) => return Err(error),
            Ok(Event::Ended(index, outcome)) => self.outcomes[index] = Some(outcome),
            Err(_) => {}
        }
        Ok(self)
    }

    fn spawn(
        &mut self,
        sender: &Sender<Event<T, E>>,
        body: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> Result<(), LaunchError> {
        let (index, sender) = (self.outcomes.len(), sender.clone());
        let thread = thread::Builder::new().name(format!("rank-{index}")).stack_size(STACK_BYTES);
        let started = thread.spawn(move || {
            let outcome = match catch_unwind(AssertUnwindSafe(body)) {
                Ok(result) => result.map_or_else(Outcome::Failed, Outcome::Finished),
                Err(panic) => Outcome::Panicked(message_of(&*panic)),
            };
            // The owner may have stopped listening.
            drop(sender.send(Event::Ended(index, outcome)));
        });
        started.map_err(|reason| LaunchError::Thread { rank: index, reason })?;
        self.outcomes.push(None);
        Ok(())
    }

    /// Whether rank 0 is in this process, which is then the one to read input and print results.
    pub fn holds_root(&self) -> bool {
        self.first == 0
    }

    /// The number of ranks in all processes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Waits for the ranks of this process, and returns rank 0's result if it is one of them.
    ///
    /// If several fail, the error is that of the rank which failed first, and not a peer's report
    /// that it is missing. A rank that is stuck is left behind.
    pub fn join(mut self) -> Result<Option<T>, E> {
        self.wait();
        let panicked = |outcome: &_| matches!(outcome, Some(Outcome::Panicked(_)));
        let failed = |outcome: &_| matches!(outcome, Some(Outcome::Failed(_)));
        let index = (self.outcomes.iter().position(panicked))
            .or(self.culprit().filter(|&culprit| failed(&self.outcomes[culprit])))
            .or(self.outcomes.iter().position(failed))
            .or(self.outcomes.iter().position(Option::is_none))
            .unwrap_or(0);
        let rank = self.first + index;
        match self.outcomes.swap_remove(index) {
            Some(Outcome::Finished(result)) => Ok((rank == 0).then_some(result)),
            Some(Outcome::Failed(error)) => Err(error),
            Some(Outcome::Panicked(message)) => Err(LaunchError::Panicked { rank, message }.into()),
            None => Err(LaunchError::Stalled { rank, timeout: self.timeout }.into()),
        }
    }

    /// Waits until all threads have ended, or until the rest are not worth waiting for.
    fn wait(&mut self) {
        let (mut limit, mut deadline, mut progress) = (None, None, None);
        while self.outcomes.iter().any(Option::is_none) {
            match self.events.recv_timeout(TICK) {
                Ok(Event::Ended(index, outcome)) => self.outcomes[index] = Some(outcome),
                Err(RecvTimeoutError::Disconnected) => return,
                _ => {}
            }
            // Only a job that may still succeed is worth more time.
            let monitor = self.monitor.as_ref().filter(|_| limit.is_some() && !self.has_failed());
            let latest = monitor.map(Monitor::progress);
            if limit != self.patience() || latest != progress {
                (limit, progress) = (self.patience(), latest);
                deadline = limit.map(Deadline::after);
            }
            if deadline.as_mut().is_some_and(|deadline| deadline.waited().is_none()) {
                return;
            }
        }
    }

    /// How long to wait for the threads that are still running, given those that have ended.
    fn patience(&self) -> Option<Duration> {
        if !self.has_failed() {
            // Rank 0 may have much to do on its own, such as writing the results.
            return self.outcomes[0].as_ref().map(|_| self.timeout);
        }
        // The culprit has left the communicator, so its error is on the way.
        let awaits_culprit = self.culprit().is_some_and(|rank| self.outcomes[rank].is_none());
        Some(if awaits_culprit { self.timeout.max(GRACE) } else { GRACE })
    }

    fn has_failed(&self) -> bool {
        self.outcomes.iter().flatten().any(|outcome| !matches!(outcome, Outcome::Finished(_)))
    }

    /// The rank whose leaving made its peers fail.
    fn culprit(&self) -> Option<usize> {
        match self.monitor.as_ref()?.failure()? {
            CommError::PeerGone { peer, .. } => Some(*peer),
            _ => None,
        }
    }
}

impl<T, E> fmt::Debug for Ranks<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let local = self.first..self.first + self.outcomes.len();
        f.debug_struct("Ranks").field("local", &local).field("size", &self.size).finish()
    }
}

fn message_of(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message").into()
}

#[cfg(test)]
mod tests {
    use headspan_comm::Comm;

    use super::*;
    use crate::agree;

    fn run(
        timeout: Duration,
        job: fn(&HostComm) -> Result<(), LaunchError>,
    ) -> Result<Option<usize>, String> {
        let options = LaunchOptions { ranks: Some(3), timeout, ..LaunchOptions::default() };
        let job = move |rank: Rank| job(&rank.comm).map(|()| rank.comm.rank());
        Ranks::run(&options, job).map_err(|error| error.to_string())
    }

    const PATIENT: Duration = Duration::from_secs(60);

    #[test]
    fn the_result_is_rank_0s() {
        assert_eq!(run(PATIENT, |comm| Ok(comm.barrier()?)), Ok(Some(0)));
    }

    #[test]
    fn the_error_is_the_first_cause_even_if_its_echo_comes_sooner() {
        let outcome = run(PATIENT, |comm| {
            let copy = comm.split(0, 0)?;
            if comm.rank() == 2 {
                drop(copy);
                thread::sleep(Duration::from_millis(200));
                return Err(LaunchError::NoMpi);
            }
            Ok(copy.barrier()?)
        });
        assert_eq!(outcome, Err(LaunchError::NoMpi.to_string()));
    }

    #[test]
    fn a_panic_is_an_error() {
        let outcome = run(PATIENT, |comm| {
            assert!(comm.rank() != 1, "on purpose");
            Ok(comm.barrier()?)
        });
        assert_eq!(outcome, Err("rank 1 panicked: on purpose".into()));
    }

    #[test]
    fn a_stuck_rank_is_named_and_left_behind() {
        fn stick(comm: &HostComm) {
            if comm.rank() == 1 {
                thread::sleep(PATIENT);
            }
        }
        let brief = Duration::from_secs(2);
        let at_the_end = thread::spawn(move || {
            run(brief, |comm| {
                stick(comm);
                Ok(())
            })
        });
        let before_a_call = run(brief, |comm| {
            stick(comm);
            Ok(comm.barrier()?)
        });
        assert!(before_a_call.unwrap_err().ends_with("waiting for rank 1"));
        assert!(at_the_end.join().unwrap().unwrap_err().starts_with("rank 1 was still running"));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_slow_rank_is_waited_for_in_a_call_and_at_the_end() {
        const BRIEF: Duration = Duration::from_millis(600);
        fn compute(comm: &HostComm) {
            let start = std::time::Instant::now();
            while comm.rank() == 1 && start.elapsed() < 2 * BRIEF {}
        }
        let outcome = run(BRIEF, |comm| {
            compute(comm);
            comm.barrier()?;
            compute(comm);
            Ok(())
        });
        assert_eq!(outcome, Ok(Some(0)));
    }

    #[test]
    fn a_disagreement_names_what_differs() {
        let outcome = run(PATIENT, |comm| {
            let model = if comm.rank() == 2 { "b" } else { "a" };
            agree(comm, &[("--seed", "1".into()), ("the model", model.into())])
        });
        let expected = "the ranks disagree on the model: rank 0 has a, but rank 2 has b";
        assert_eq!(outcome, Err(expected.into()));
        let outcome =
            run(PATIENT, |comm| agree(comm, &[("--raw", "it".into())][..comm.rank() % 2]));
        assert!(outcome.unwrap_err().ends_with("--raw: rank 0 has none, but rank 1 has it"));
    }
}
