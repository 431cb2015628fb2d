//! The thread that renders. Its stack is deep enough for any template, and it can be left behind.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use minijinja::ErrorKind;

use crate::Error;

/// The parser recurses along a chain of operators, and so does dropping a nested list. This has
/// room for the longest that the source and the fuel allow, and only what is used is resident.
const STACK_BYTES: usize = 512 << 20;

/// The time is waited for in this many parts, so that a process that was suspended loses only one.
const WAITS: u32 = 50;

const TOO_COSTLY: &str = "it runs for too long, or makes too much text";

type Job = Box<dyn FnOnce() + Send>;

/// One thread, which starts on first use and ends when this is dropped.
#[derive(Debug, Default)]
pub(super) struct Worker {
    /// Locked for a whole rendering, so that waiting for a turn counts against nobody's time.
    jobs: Mutex<Option<Sender<Job>>>,
}

impl Worker {
    /// Renders on the thread. If that crashes or takes more than `time`, the next call starts another.
    pub(super) fn run(
        &self,
        time: Duration,
        render: impl FnOnce() -> Result<String, minijinja::Error> + Send + 'static,
    ) -> Result<String, Error> {
        let mut idle = self.jobs.lock().unwrap_or_else(PoisonError::into_inner);
        let jobs = idle.take().map_or_else(start, Ok)?;
        let (sender, result) = mpsc::channel();
        // A job that cannot be sent is dropped, which reads as a crash below.
        drop(jobs.send(Box::new(move || drop(sender.send(render())))));
        for _ in 0..WAITS {
            match result.recv_timeout(time / WAITS) {
                Ok(rendered) => {
                    *idle = Some(jobs);
                    return rendered.map_err(|error| match error.kind() {
                        ErrorKind::OutOfFuel => Error::template(TOO_COSTLY),
                        _ => Error::template(error),
                    });
                }
                Err(RecvTimeoutError::Disconnected) => return Err(Error::template("it crashed")),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        Err(Error::template(TOO_COSTLY))
    }
}

fn start() -> Result<Sender<Job>, Error> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let thread = thread::Builder::new().name("chat template".into()).stack_size(STACK_BYTES);
    let started = thread.spawn(move || jobs.into_iter().for_each(|job| job()));
    started.map_err(|error| Error::template(format!("its thread cannot start: {error}")))?;
    Ok(sender)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    fn thread_of(worker: &Worker) -> String {
        worker.run(LONG, || Ok(format!("{:?}", thread::current().id()))).unwrap()
    }

    #[test]
    fn many_callers_share_one_thread() {
        let worker = Worker::default();
        let first = thread_of(&worker);
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(thread_of(&worker), first));
            }
        });
    }

    #[test]
    fn a_render_that_stalls_or_crashes_is_an_error_and_the_next_one_works() {
        let worker = Worker::default();
        let first = thread_of(&worker);
        let (_never, stalled) = mpsc::channel::<String>();
        let stall = move || Ok(stalled.recv().unwrap_or_default());
        let late = worker.run(Duration::from_millis(1), stall);
        assert!(late.unwrap_err().to_string().contains(TOO_COSTLY));
        let crashed = worker.run(LONG, || panic!("as a bug would"));
        assert!(crashed.unwrap_err().to_string().contains("it crashed"));
        assert_ne!(thread_of(&worker), first);
    }
}
