//! The life of one rank's NCCL communicators: starting them, queueing calls, and ending them.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use headspan_comm::transport::{Deadline, waiting};
use headspan_comm::{Error, Result};

use crate::gpu::Gpu;
use crate::group::Group;
use crate::library::{Api, Config, Handle, UniqueId};
use crate::meeting::Seat;
use crate::watchdog::{PARTING, State, Watched, release};

/// The most calls in flight. A launch blocks once about a thousand kernels are queued, and one of
/// NCCL's that blocked would keep the watchdog out.
const MOST_PENDING: usize = 32;
/// A wait yields for this long, which covers a step of decoding, and then sleeps between looks.
const EAGER: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(200);

/// What all the communicators of a rank share.
pub(crate) struct Session<D: Gpu> {
    pub(crate) api: &'static Api,
    pub(crate) device: D,
    /// The stream of transfers that overlap with work on the device's own.
    pub(crate) side: D,
    timeout: Duration,
    watched: Arc<Watched<D>>,
    /// Dropping them ends the watchdog.
    _leashes: [Sender<()>; 2],
}

/// One of a session's communicators.
pub(crate) struct Communicator {
    handle: Handle,
    seat: Seat,
}

impl<D: Gpu> Session<D> {
    pub(crate) fn new(
        api: &'static Api,
        device: D,
        rank: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let watched = Watched::new(api, rank, timeout);
        let _leashes = watched.watch()?;
        Ok(Self { api, side: device.sibling()?, device, timeout, watched, _leashes })
    }

    /// Creates the communicator that the other ranks are creating from the same `id`.
    pub(crate) fn open(&self, id: UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        const OPERATION: &str = "starting NCCL";
        let (mut handle, mut config) = (Handle(ptr::null_mut()), Config::non_blocking());
        let seat = Seat::take(id, rank, size);
        self.device.select()?;
        self.watched.with_state(|state| {
            // SAFETY: it writes the handle before it returns, and copies the configuration.
            let status = unsafe {
                (self.api.init)(&mut handle, size as c_int, id, rank as c_int, &mut config)
            };
            state.handles.extend((!handle.0.is_null()).then_some(handle));
            state.is_done(OPERATION, status)
        })?;
        self.settle(OPERATION, handle, self.timeout).map(|()| Communicator { handle, seat })
    }

    /// Queues the calls of `group` on `stream`.
    pub(crate) fn queue(
        &self,
        operation: &'static str,
        Communicator { handle, seat }: &Communicator,
        stream: &D,
        group: Group,
    ) -> Result<()> {
        self.drain_to(MOST_PENDING - 1)?;
        if group.is_empty() {
            return Ok(());
        }
        seat.announce(group.peers());
        self.wait_until(operation, self.timeout, |_| Ok(seat.may_start()))?;
        let launched = self.launch(operation, *handle, stream, group);
        let party = seat.launched();
        launched?;
        party.map_or(Ok(()), |party| {
            self.wait_until(operation, self.timeout, |_| Ok(seat.has_launched(party)))
        })
    }

    fn launch(
        &self,
        operation: &'static str,
        handle: Handle,
        stream: &D,
        group: Group,
    ) -> Result<()> {
        let raw_stream = self.watched.check(stream.select())?;
        let is_queued = self.watched.with_state(|state| {
            state.is_done(operation, group.run(self.api, handle, raw_stream))
        })?;
        // Until NCCL's own thread has launched the kernels, a mark would come before them.
        if !is_queued {
            self.settle(operation, handle, self.timeout)?;
        }
        self.watched.add(operation, stream)
    }

    /// Waits until no work on the device depends on a peer.
    pub(crate) fn drain(&self) -> Result<()> {
        self.drain_to(0)
    }

    /// Ends a communicator in good order if it can, and otherwise aborts all of them.
    pub(crate) fn close(&self, &Communicator { handle, .. }: &Communicator) {
        const OPERATION: &str = "ending NCCL";
        let in_order = || {
            if thread::panicking() {
                let reason = "the rank panicked".into();
                let panicked = Error::Transport { operation: OPERATION, reason };
                self.watched.with_state(|_| Err(panicked))?;
            }
            self.drain()?;
            self.watched.check(self.device.select())?;
            self.watched.with_state(|state| {
                // SAFETY: the handle is alive, and has no work left.
                state.is_done(OPERATION, unsafe { (self.api.finalize)(handle) })
            })?;
            self.settle(OPERATION, handle, PARTING.min(self.timeout))?;
            self.watched.with_state(|state| {
                state.handles.retain(|&other| other != handle);
                release(self.api.destroy, vec![handle]);
                Ok(())
            })
        };
        if let Err(error) = in_order() {
            tracing::debug!("NCCL was aborted: {error}");
        }
    }

    fn drain_to(&self, most: usize) -> Result<()> {
        poll(|| Ok(self.watched.pending()? <= most || self.watched.look()? <= most))
    }

    /// Waits for a call that NCCL has gone on with in the background.
    fn settle(&self, operation: &'static str, handle: Handle, timeout: Duration) -> Result<()> {
        self.wait_until(operation, timeout, |state| state.is_settled(operation, handle))?;
        // Before NCCL 2.26.2, the finished job stays in this thread's variables until the next call
        // on its communicator, and a call on any other crashes. Polling is no such call.
        self.watched.with_state(|state| {
            // SAFETY: the handle is alive, and the call writes one integer.
            state.is_done(operation, unsafe { (self.api.count)(handle, &mut 0) }).map(drop)
        })
    }

    fn wait_until(
        &self,
        operation: &'static str,
        timeout: Duration,
        holds: impl Fn(&State) -> Result<bool>,
    ) -> Result<()> {
        let mut deadline = Deadline::after(timeout);
        poll(|| {
            self.watched.with_state(|state| match holds(state)? {
                false if deadline.waited().is_none() => Err(state.timed_out(operation)),
                is_over => Ok(is_over),
            })
        })
    }
}

fn poll(mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut since = None;
    while !is_over()? {
        let (start, _span) = since.get_or_insert_with(|| (Instant::now(), waiting()));
        if start.elapsed() < EAGER { thread::yield_now() } else { thread::sleep(NAP) }
    }
    Ok(())
}

impl<D: Gpu> Drop for Session<D> {
    fn drop(&mut self) {
        if self.watched.is_stuck() {
            // A stream's last handle waits for it, and dropping a mark may.
            mem::forget((self.device.clone(), self.side.clone(), Arc::clone(&self.watched)));
        }
    }
}
