use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, thread};

use headspan_comm::transport::Member;
use headspan_comm::{Comm, Counts, Departure, Error, Op, Result, Transfer};
use headspan_tensor::{Cpu, Element};

use crate::collectives::Block;
use crate::group::{Group, Job, Monitor, OnDrop, Seat};
use crate::mail::{Desk, Letter};
use crate::round::Bytes;
use crate::wait::Yielding;

/// One thread's end of a communicator in shared memory. Dropping it tells the peers that the rank
/// has left.
pub struct ShmComm {
    pub(crate) member: Member,
    pub(crate) group: Arc<Group>,
    /// The number of rounds that this rank has posted.
    pub(crate) rounds: Cell<u64>,
    /// Whether this rank is inside [`lending`](Self::lending).
    is_in_call: Cell<bool>,
    pub(crate) yielding: Yielding,
    pub(crate) desk: RefCell<Desk>,
    pub(crate) block: Box<RefCell<Block>>,
}

impl ShmComm {
    /// The ends of a new communicator in rank order, to be moved to one thread each. No rank waits
    /// longer than `timeout` for another.
    pub fn group(ranks: usize, timeout: Duration) -> Vec<Self> {
        let group = Group::new(Arc::new(Job::new(ranks, timeout)), 0..ranks);
        (0..ranks).map(|rank| Self::new(Member::new(rank, ranks), Arc::clone(&group))).collect()
    }

    /// A view of this communicator's job that outlives it.
    pub fn monitor(&self) -> Monitor {
        Monitor(Arc::clone(&self.group.job))
    }

    fn new(member: Member, group: Arc<Group>) -> Self {
        Self {
            desk: RefCell::new(Desk::new(member.size())),
            member,
            group,
            rounds: Cell::new(0),
            is_in_call: Cell::new(false),
            yielding: Yielding::default(),
            block: Box::default(),
        }
    }

    pub(crate) fn seat(&self) -> &Seat {
        &self.group.seats[self.member.rank()]
    }

    /// Fails unless a call may begin. After a failure the ranks no longer take turns, and nor would
    /// they if overlapped work, or a `tracing` subscriber, made one call inside another.
    pub(crate) fn check_ready(&self, operation: &'static str) -> Result<()> {
        if self.is_in_call.get() {
            let reason = "another call on this communicator has not returned".into();
            return Err(Error::Transport { operation, reason });
        }
        self.group.job.check(operation)
    }

    /// Runs the part of a call in which this rank lends buffers, and takes them back if that fails
    /// or panics.
    pub(crate) fn lending<R>(
        &self,
        operation: &'static str,
        call: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        self.check_ready(operation)?;
        self.is_in_call.set(true);
        let _leave = OnDrop(|| self.is_in_call.set(false));
        let on_panic = OnDrop(|| {
            let (peer, departure) = (self.seat().job_rank, Departure::Panicked);
            self.group.fail(Error::PeerGone { operation, peer, departure });
        });
        let outcome = call();
        mem::forget(on_panic);
        outcome.inspect_err(|error| self.group.fail(error.clone()))
    }

    fn start<T: Element>(&self, transfer: &mut Transfer<'_, Cpu, T>) {
        let rank = self.member.rank();
        let letter =
            |peer, is_broadcast, data| Letter { peer, is_broadcast, dtype: T::DTYPE, data };
        let send_to_all = |data| {
            let peers = (0..self.member.size()).filter(|&peer| peer != rank);
            peers.for_each(|peer| self.send(letter(peer, true, data)));
        };
        match transfer {
            Transfer::Send { data, to } => self.send(letter(*to, false, Bytes::of(data))),
            Transfer::Receive { data, from } => {
                self.expect(letter(*from, false, Bytes::of_mut(data)));
            }
            Transfer::Broadcast { data, root } if *root != rank => {
                self.expect(letter(*root, true, Bytes::of_mut(data)));
            }
            Transfer::Broadcast { data, .. } => send_to_all(Bytes::of(data)),
            Transfer::SendToAll { data } => send_to_all(Bytes::of(data)),
        }
    }
}

impl Drop for ShmComm {
    fn drop(&mut self) {
        let departure = if thread::panicking() { Departure::Panicked } else { Departure::Returned };
        self.seat().departure.get_or_init(|| departure);
        self.group.wake_all();
    }
}

impl fmt::Debug for ShmComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShmComm").field("member", &self.member).finish_non_exhaustive()
    }
}

impl Comm for ShmComm {
    fn rank(&self) -> usize {
        self.member.rank()
    }

    fn size(&self) -> usize {
        self.member.size()
    }

    fn local_rank(&self) -> usize {
        self.member.rank()
    }

    fn local_size(&self) -> usize {
        self.member.size()
    }

    fn bytes_sent(&self) -> u64 {
        self.member.bytes_sent()
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn barrier(&self) -> Result<()> {
        self.barrier_round(&self.member.barrier())
    }

    fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        let call = self.member.broadcast(T::DTYPE, data.len(), root)?;
        self.broadcast_bytes(&call, Bytes::of_mut(data), root)
    }

    fn all_gather<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
    ) -> Result<()> {
        let call = self.member.all_gather(T::DTYPE, input.map(<[T]>::len), output.len(), counts)?;
        self.gather_bytes(&call, input.map(Bytes::of), Bytes::of_mut(output), None)
    }

    fn gather<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let call =
            self.member.gather(T::DTYPE, input.map(<[T]>::len), output.len(), counts, root)?;
        self.gather_bytes(&call, input.map(Bytes::of), Bytes::of_mut(output), Some(root))
    }

    fn scatter<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let call =
            self.member.scatter(T::DTYPE, input.map(<[T]>::len), output.len(), counts, root)?;
        self.scatter_bytes(&call, input.map(Bytes::of), Bytes::of_mut(output), root)
    }

    fn reduce<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        op: Op,
        root: usize,
    ) -> Result<()> {
        let call = self.member.reduce(T::DTYPE, input.map(<[T]>::len), output.len(), op, root)?;
        self.reduce_bytes(&call, input.map(Bytes::of), Bytes::of_mut(output), op, Some(root))
    }

    fn all_reduce<T: Element>(&self, input: Option<&[T]>, output: &mut [T], op: Op) -> Result<()> {
        let call = self.member.all_reduce(T::DTYPE, input.map(<[T]>::len), output.len(), op)?;
        self.reduce_bytes(&call, input.map(Bytes::of), Bytes::of_mut(output), op, None)
    }

    fn reduce_scatter<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        op: Op,
    ) -> Result<()> {
        let call = self.member.reduce_scatter(
            T::DTYPE,
            input.map(<[T]>::len),
            output.len(),
            counts,
            op,
        )?;
        self.reduce_scatter_bytes(&call, input.map(Bytes::of), Bytes::of_mut(output), op)
    }

    fn all_to_all<T: Element>(
        &self,
        input: &[T],
        input_counts: Counts<'_>,
        output: &mut [T],
        output_counts: Counts<'_>,
    ) -> Result<()> {
        let call = self.member.all_to_all(
            T::DTYPE,
            input.len(),
            input_counts,
            output.len(),
            output_counts,
        )?;
        self.all_to_all_bytes(&call, Bytes::of(input), Bytes::of_mut(output))
    }

    fn send_receive<T: Element>(
        &self,
        send: &[T],
        to: usize,
        receive: &mut [T],
        from: usize,
    ) -> Result<()> {
        let call = self.member.send_receive(T::DTYPE, send.len(), to, receive.len(), from)?;
        let start = || {
            self.start::<T>(&mut Transfer::Send { data: send, to });
            self.start::<T>(&mut Transfer::Receive { data: receive, from });
        };
        self.transfer(&call, start, |_| ())
    }

    fn overlap<T: Element, R>(
        &self,
        transfers: &mut [Transfer<'_, Cpu, T>],
        work: impl FnOnce(&dyn Fn()) -> R,
    ) -> Result<R> {
        let call = self.member.overlap(transfers)?;
        self.transfer(&call, || transfers.iter_mut().for_each(|each| self.start(each)), work)
    }

    fn split(&self, colour: usize, key: usize) -> Result<Self> {
        let (group, rank) = self.split_group(&self.member.split(), colour, key)?;
        Ok(Self::new(self.member.child(rank, group.seats.len()), group))
    }
}
