use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::time::Duration;
use std::{env, fmt};

use headspan_comm::transport::{Call, Member, Parts, copy_to_self};
use headspan_comm::{Comm, Counts, Error, Op, Result, Staged, Transfer};
use headspan_cuda::Cuda;
use headspan_tensor::{Block, Element, Slice};

use crate::gpu::Gpu;
use crate::group::{Group, Reduction, Region};
use crate::library::Api;
use crate::session::{Communicator, Session};
use crate::{StartError, bootstrap};

/// One rank's end of a communicator between GPUs, with the host communicator `H` beside it.
///
/// Calls are queued on the device's stream. The host carries barriers, splits, and reductions of
/// 16-bit integers, which NCCL lacks. Dropping the last of a family ends NCCL: in good order once
/// its work is done, or else by aborting.
///
/// The communicators are non-blocking, so that a deadline can end a call. Recent versions of NCCL
/// start a thread for each such call, so small messages may be slower than under nccl-tests.
pub struct NcclComm<H, D: Gpu = Cuda> {
    member: Member,
    /// One rank has none, so its calls are plain copies, which a graph can record.
    link: Option<Rc<Link<D>>>,
    staged: Staged<D, H>,
    session: Rc<Session<D>>,
}

/// An NCCL communicator. Each takes seconds to make and much GPU memory, so a split that keeps all
/// the ranks in their order shares its parent's.
struct Link<D: Gpu> {
    communicator: Communicator,
    session: Rc<Session<D>>,
}

impl<D: Gpu> Link<D> {
    fn open(session: &Rc<Session<D>>, host: &impl Comm) -> Result<Option<Rc<Self>>, StartError> {
        if host.size() == 1 {
            return Ok(None);
        }
        let id = bootstrap::share_id(host, session.api)?;
        let communicator = session.open(id, host.rank(), host.size())?;
        Ok(Some(Rc::new(Self { communicator, session: Rc::clone(session) })))
    }

    fn queue<P>(&self, call: &Call<P>, calls: impl FnOnce(&mut Group)) -> Result<()> {
        self.session.queue(call.name(), &self.communicator, &self.session.device, Group::of(calls))
    }
}

impl<D: Gpu> Drop for Link<D> {
    fn drop(&mut self) {
        self.session.close(&self.communicator);
    }
}

impl<H: Comm> NcclComm<H> {
    /// Joins the `gpu` of every rank of `host`, which stays the caller's. No rank waits longer than
    /// `timeout` for another. NCCL starts on this thread, and wants a stack of 8 MiB.
    pub fn new(gpu: Cuda, host: &H, timeout: Duration) -> Result<Self, StartError> {
        Self::start(Api::get(), gpu, host, timeout)
    }
}

impl<H: Comm, D: Gpu> NcclComm<H, D> {
    pub(crate) fn start(
        api: Result<&'static Api, String>,
        device: D,
        host: &H,
        timeout: Duration,
    ) -> Result<Self, StartError> {
        let host_id = env::var_os("NCCL_HOSTID");
        let api = bootstrap::agree_to_start(host, api, device.uuid(), host_id.as_deref())?;
        let session = Rc::new(Session::new(api, device.clone(), host.rank(), timeout)?);
        Ok(Self {
            member: Member::new(host.rank(), host.size()),
            link: Link::open(&session, host)?,
            staged: Staged::new(device, host.split(0, 0)?),
            session,
        })
    }

    /// The other ranks, each with its part of `whole`.
    fn peers(&self, whole: Region, parts: Parts<'_>) -> impl Iterator<Item = (usize, Region)> {
        let others = parts.ranges().enumerate().filter(|&(peer, _)| peer != self.rank());
        others.map(move |(peer, range)| (peer, whole.part(range)))
    }

    /// The buffer that is this rank's part: `separate`, or else its place in `whole`.
    fn own_part(&self, separate: Option<Region>, whole: Region, parts: Parts<'_>) -> Region {
        separate.unwrap_or_else(|| whole.part(parts.range(self.rank())))
    }

    /// Moves what a rank sends to itself.
    fn keep<T: Element>(
        &self,
        (input, from): (&D::Slice<T>, Range<usize>),
        (output, to): (&mut D::Slice<T>, Range<usize>),
    ) -> Result<()> {
        let block = Block::run(from.len());
        Ok(self.session.device.copy::<T>(&input[from], &mut output[to], block)?)
    }

    /// The way through the host, once nothing on the stream can block a copy.
    fn through_host(&self) -> Result<&Staged<D, H>> {
        self.session.drain().map(|()| &self.staged)
    }
}

impl<H, D: Gpu> fmt::Debug for NcclComm<H, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NcclComm").field("member", &self.member).finish_non_exhaustive()
    }
}

/// A call's input, if it has one of its own, and its output.
fn regions<D: Gpu, T: Element>(
    input: Option<&D::Slice<T>>,
    output: &mut D::Slice<T>,
) -> (Option<Region>, Region) {
    (input.map(Region::of::<D, T>), Region::of::<D, T>(output))
}

impl<H: Comm, D: Gpu> Comm<D> for NcclComm<H, D> {
    fn rank(&self) -> usize {
        self.member.rank()
    }

    fn size(&self) -> usize {
        self.member.size()
    }

    fn local_rank(&self) -> usize {
        self.staged.local_rank()
    }

    fn local_size(&self) -> usize {
        self.staged.local_size()
    }

    fn bytes_sent(&self) -> u64 {
        self.member.bytes_sent()
    }

    fn wait(&self) -> Result<()> {
        self.through_host()?.wait()
    }

    fn barrier(&self) -> Result<()> {
        self.through_host()?.barrier()
    }

    fn broadcast<T: Element>(&self, data: &mut D::Slice<T>, root: usize) -> Result<()> {
        let Some(link) = &self.link else { return self.staged.broadcast::<T>(data, root) };
        let call = self.member.broadcast(T::DTYPE, data.len(), root)?;
        let data = Region::of::<D, T>(data);
        link.queue(&call, |group| group.broadcast(data, data, root))
    }

    fn all_gather<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
    ) -> Result<()> {
        let Some(link) = &self.link else {
            return self.staged.all_gather::<T>(input, output, counts);
        };
        let call = self.member.all_gather(T::DTYPE, input.map(Slice::len), output.len(), counts)?;
        let (separate, whole) = regions::<D, T>(input, output);
        let own = self.own_part(separate, whole, call.parts);
        link.queue(&call, |group| {
            if call.parts.equal_count().is_some() {
                return group.all_gather(own, whole);
            }
            for (root, range) in call.parts.ranges().enumerate() {
                let part = whole.part(range);
                group.broadcast(if root == self.rank() { own } else { part }, part, root);
            }
        })
    }

    fn gather<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let Some(link) = &self.link else {
            return self.staged.gather::<T>(input, output, counts, root);
        };
        let call =
            self.member.gather(T::DTYPE, input.map(Slice::len), output.len(), counts, root)?;
        if let Some(input) = input.filter(|_| self.rank() == root) {
            self.keep::<T>((input, 0..input.len()), (output, call.parts.range(root)))?;
        }
        let (separate, whole) = regions::<D, T>(input, output);
        link.queue(&call, |group| match self.rank() == root {
            true => self.peers(whole, call.parts).for_each(|(peer, to)| group.receive(to, peer)),
            false => group.send(self.own_part(separate, whole, call.parts), root),
        })
    }

    fn scatter<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let Some(link) = &self.link else {
            return self.staged.scatter::<T>(input, output, counts, root);
        };
        let call =
            self.member.scatter(T::DTYPE, input.map(Slice::len), output.len(), counts, root)?;
        if let Some(input) = input.filter(|_| self.rank() == root) {
            self.keep::<T>((input, call.parts.range(root)), (output, 0..call.parts.count(root)))?;
        }
        let (input, output) = regions::<D, T>(input, output);
        let (whole, separate) = (input.unwrap_or(output), input.and(Some(output)));
        link.queue(&call, |group| match self.rank() == root {
            true => self.peers(whole, call.parts).for_each(|(peer, part)| group.send(part, peer)),
            false => group.receive(self.own_part(separate, whole, call.parts), root),
        })
    }

    fn reduce<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        let Some(link) = &self.link else {
            return self.staged.reduce::<T>(input, output, op, root);
        };
        let call = self.member.reduce(T::DTYPE, input.map(Slice::len), output.len(), op, root)?;
        let Some(how) = Reduction::new(T::DTYPE, op) else {
            return call.outside(|| self.through_host()?.reduce::<T>(input, output, op, root));
        };
        let (input, output) = regions::<D, T>(input, output);
        let input = input.unwrap_or(output);
        // Elsewhere the output may be empty, and NCCL may want a real address all the same.
        let output = if self.rank() == root { output } else { input };
        link.queue(&call, |group| group.reduce(input, output, how, root))
    }

    fn all_reduce<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        op: Op,
    ) -> Result<()> {
        let Some(link) = &self.link else { return self.staged.all_reduce::<T>(input, output, op) };
        let call = self.member.all_reduce(T::DTYPE, input.map(Slice::len), output.len(), op)?;
        let Some(how) = Reduction::new(T::DTYPE, op) else {
            return call.outside(|| self.through_host()?.all_reduce::<T>(input, output, op));
        };
        let (input, output) = regions::<D, T>(input, output);
        link.queue(&call, |group| group.all_reduce(input.unwrap_or(output), output, how))
    }

    fn reduce_scatter<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        op: Op,
    ) -> Result<()> {
        let Some(link) = &self.link else {
            return self.staged.reduce_scatter::<T>(input, output, counts, op);
        };
        let input_len = input.map(Slice::len);
        let call = self.member.reduce_scatter(T::DTYPE, input_len, output.len(), counts, op)?;
        let Some(how) = Reduction::new(T::DTYPE, op) else {
            return call
                .outside(|| self.through_host()?.reduce_scatter::<T>(input, output, counts, op));
        };
        let (input, output) = regions::<D, T>(input, output);
        let whole = input.unwrap_or(output);
        let own = self.own_part(input.and(Some(output)), whole, call.parts);
        link.queue(&call, |group| {
            if call.parts.equal_count().is_some() {
                return group.reduce_scatter(whole, own, how);
            }
            for (root, range) in call.parts.ranges().enumerate() {
                let part = whole.part(range);
                group.reduce(part, if root == self.rank() { own } else { part }, how, root);
            }
        })
    }

    fn all_to_all<T: Element>(
        &self,
        input: &D::Slice<T>,
        input_counts: Counts<'_>,
        output: &mut D::Slice<T>,
        output_counts: Counts<'_>,
    ) -> Result<()> {
        let Some(link) = &self.link else {
            return self.staged.all_to_all::<T>(input, input_counts, output, output_counts);
        };
        let (sent, received) = (input.len(), output.len());
        let call = self.member.all_to_all(T::DTYPE, sent, input_counts, received, output_counts)?;
        let ((from, to), rank) = (call.parts, self.rank());
        self.keep::<T>((input, from.range(rank)), (output, to.range(rank)))?;
        let (input, output) = (Region::of::<D, T>(input), Region::of::<D, T>(output));
        link.queue(&call, |group| {
            self.peers(input, from).for_each(|(peer, part)| group.send(part, peer));
            self.peers(output, to).for_each(|(peer, part)| group.receive(part, peer));
        })
    }

    fn send_receive<T: Element>(
        &self,
        send: &D::Slice<T>,
        to: usize,
        receive: &mut D::Slice<T>,
        from: usize,
    ) -> Result<()> {
        let Some(link) = &self.link else {
            return self.staged.send_receive::<T>(send, to, receive, from);
        };
        let call = self.member.send_receive(T::DTYPE, send.len(), to, receive.len(), from)?;
        if to == self.rank() {
            return self.keep::<T>((send, 0..send.len()), (receive, 0..send.len()));
        }
        link.queue(&call, |group| {
            group.send(Region::of::<D, T>(send), to);
            group.receive(Region::of::<D, T>(receive), from);
        })
    }

    fn overlap<T: Element, R>(
        &self,
        transfers: &mut [Transfer<'_, D, T>],
        work: impl FnOnce(&dyn Fn()) -> R,
    ) -> Result<R> {
        let Some(link) = &self.link else { return self.staged.overlap::<T, R>(transfers, work) };
        let call = self.member.overlap(transfers)?;
        let (Session { device, side, .. }, rank) = (&*self.session, self.rank());
        let region = Region::of::<D, T>;
        copy_to_self(device, rank, transfers)?;
        side.follow(device)?;
        let group = Group::of(|group| {
            for transfer in &*transfers {
                match transfer {
                    Transfer::Send { data, to } if *to != rank => group.send(region(data), *to),
                    Transfer::Receive { data, from } if *from != rank => {
                        group.receive(region(data), *from);
                    }
                    Transfer::Broadcast { data, root } => {
                        group.broadcast(region(data), region(data), *root);
                    }
                    // In place, a broadcast writes nothing on its root.
                    Transfer::SendToAll { data } => {
                        group.broadcast(region(data), region(data), rank);
                    }
                    _ => {}
                }
            }
        });
        self.session.queue(call.name(), &link.communicator, side, group)?;
        // The GPU advances the transfers by itself.
        let result = catch_unwind(AssertUnwindSafe(|| call.outside(|| work(&|| ()))));
        // Even after a panic, later work must not meet the transfers in their buffers.
        let followed = device.follow(side);
        let result = result.unwrap_or_else(|panic| resume_unwind(panic));
        Ok(followed.map(|()| result)?)
    }

    fn split(&self, colour: usize, key: usize) -> Result<Self> {
        // Making a communicator waits for the GPU, so no work may be waiting for a peer.
        let staged = self.through_host()?.split(colour, key)?;
        let (rank, size) = (staged.rank(), staged.size());
        let mut is_same = [u8::from((rank, size) == (self.rank(), self.size()))];
        staged.host().all_reduce(None, &mut is_same[..], Op::Min)?;
        staged.host().wait()?;
        let link = match is_same {
            [1] => self.link.clone(),
            _ => Link::open(&self.session, staged.host()).map_err(|error| match error {
                StartError::Comm(error) => error,
                error => Error::Transport { operation: "split", reason: error.to_string() },
            })?,
        };
        let session = Rc::clone(&self.session);
        Ok(Self { member: self.member.child(rank, size), link, staged, session })
    }
}
