use std::cell::RefCell;
use std::fmt;
use std::ops::Range;

use headspan_tensor::{Cpu, Device, Element, Slice};

use crate::transport::Parts;
use crate::{Comm, Counts, Op, Result, Solo, Transfer};

/// A communicator for any device, over one for host memory: each call copies what this rank gives
/// to the host, communicates there, and copies back what it gets.
///
/// No work on the device ever waits for a peer, so ranks may share a GPU. With one rank nothing
/// passes through the host, and calls only queue work, as a recorded [`Device::step`] requires.
pub struct Staged<D: Device, H> {
    device: D,
    host: H,
    alone: Solo<D>,
    /// Words, so that it is aligned for every element type.
    stage: RefCell<Vec<u64>>,
}

impl<D: Device, H: Comm> Staged<D, H> {
    /// Joins each rank's `device` over `host`, whose deadline and count of bytes apply.
    pub fn new(device: D, host: H) -> Self {
        Self { alone: Solo::new(device.clone()), device, host, stage: RefCell::default() }
    }

    /// The communicator that carries the traffic.
    pub fn host(&self) -> &H {
        &self.host
    }

    /// Lends `len` elements of host memory, with any contents.
    fn staging<T: Element, R>(
        &self,
        len: usize,
        work: impl FnOnce(&mut [T]) -> Result<R>,
    ) -> Result<R> {
        let mut stage = self.stage.take();
        let words = (len * size_of::<T>()).div_ceil(size_of::<u64>());
        let result =
            work(&mut bytemuck::cast_slice_mut(Cpu::default().scratch(&mut stage, words)?)[..len]);
        self.stage.replace(stage);
        result
    }

    /// Makes a call on host copies of its buffers. Only the range `read` of the input, which in
    /// place is `output`, goes to the host, and only the range `written` of the output comes back.
    fn through_host<T: Element>(
        &self,
        (input, read): (Option<&D::Slice<T>>, Range<usize>),
        (output, written): (&mut D::Slice<T>, Range<usize>),
        call: impl FnOnce(Option<&[T]>, &mut [T]) -> Result<()>,
    ) -> Result<()> {
        let input_len = input.map_or(0, Slice::len);
        self.staging(input_len + output.len(), |stage| {
            let (host_input, host_output) = stage.split_at_mut(input_len);
            let (from, to) = match input {
                Some(input) => (input, &mut *host_input),
                None => (&*output, &mut *host_output),
            };
            self.device.download::<T>(&from[read.clone()], &mut to[read])?;
            call(input.map(|_| &*host_input), host_output)?;
            self.host.wait()?;
            Ok(self.device.upload::<T>(&host_output[written.clone()], &mut output[written])?)
        })
    }

    /// Where this rank's part lies in a buffer of `len` elements, which is the whole if the call is
    /// `in_place`. If the counts do not fit, it is empty, and the host refuses the call.
    fn own_part(&self, in_place: bool, len: usize, counts: Counts<'_>) -> Range<usize> {
        if !in_place {
            return 0..len;
        }
        let parts = Parts::of_whole("", "", len, counts, self.size());
        parts.map_or(0..0, |parts| parts.range(self.rank()))
    }

    /// All of `len` elements on `root`, and none elsewhere.
    fn on_root(&self, root: usize, len: usize) -> Range<usize> {
        0..if self.rank() == root { len } else { 0 }
    }
}

impl<D: Device, H: fmt::Debug> fmt::Debug for Staged<D, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Staged").field("host", &self.host).finish_non_exhaustive()
    }
}

impl<D: Device, H: Comm> Comm<D> for Staged<D, H> {
    fn rank(&self) -> usize {
        self.host.rank()
    }

    fn size(&self) -> usize {
        self.host.size()
    }

    fn local_rank(&self) -> usize {
        self.host.local_rank()
    }

    fn local_size(&self) -> usize {
        self.host.local_size()
    }

    fn bytes_sent(&self) -> u64 {
        self.host.bytes_sent()
    }

    fn wait(&self) -> Result<()> {
        self.host.wait()?;
        Ok(self.device.synchronize()?)
    }

    fn barrier(&self) -> Result<()> {
        self.host.barrier()
    }

    fn broadcast<T: Element>(&self, data: &mut D::Slice<T>, root: usize) -> Result<()> {
        if self.size() == 1 {
            return self.alone.broadcast::<T>(data, root);
        }
        let read = self.on_root(root, data.len());
        let written = read.end..data.len();
        self.through_host::<T>((None, read), (data, written), |_, data| {
            self.host.broadcast(data, root)
        })
    }

    fn all_gather<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
    ) -> Result<()> {
        if self.size() == 1 {
            return self.alone.all_gather::<T>(input, output, counts);
        }
        let read = self.own_part(input.is_none(), input.unwrap_or(output).len(), counts);
        let written = 0..output.len();
        self.through_host::<T>((input, read), (output, written), |input, output| {
            self.host.all_gather(input, output, counts)
        })
    }

    fn gather<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        if self.size() == 1 {
            return self.alone.gather::<T>(input, output, counts, root);
        }
        let read = self.own_part(input.is_none(), input.unwrap_or(output).len(), counts);
        let written = self.on_root(root, output.len());
        self.through_host::<T>((input, read), (output, written), |input, output| {
            self.host.gather(input, output, counts, root)
        })
    }

    fn scatter<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        if self.size() == 1 {
            return self.alone.scatter::<T>(input, output, counts, root);
        }
        let read = self.on_root(root, input.unwrap_or(output).len());
        let written = self.own_part(input.is_none(), output.len(), counts);
        self.through_host::<T>((input, read), (output, written), |input, output| {
            self.host.scatter(input, output, counts, root)
        })
    }

    fn reduce<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        if self.size() == 1 {
            return self.alone.reduce::<T>(input, output, op, root);
        }
        let (read, written) = (0..input.unwrap_or(output).len(), self.on_root(root, output.len()));
        self.through_host::<T>((input, read), (output, written), |input, output| {
            self.host.reduce(input, output, op, root)
        })
    }

    fn all_reduce<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        op: Op,
    ) -> Result<()> {
        if self.size() == 1 {
            return self.alone.all_reduce::<T>(input, output, op);
        }
        let (read, written) = (0..input.unwrap_or(output).len(), 0..output.len());
        self.through_host::<T>((input, read), (output, written), |input, output| {
            self.host.all_reduce(input, output, op)
        })
    }

    fn reduce_scatter<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        op: Op,
    ) -> Result<()> {
        if self.size() == 1 {
            return self.alone.reduce_scatter::<T>(input, output, counts, op);
        }
        let read = 0..input.unwrap_or(output).len();
        let written = self.own_part(input.is_none(), output.len(), counts);
        self.through_host::<T>((input, read), (output, written), |input, output| {
            self.host.reduce_scatter(input, output, counts, op)
        })
    }

    fn all_to_all<T: Element>(
        &self,
        input: &D::Slice<T>,
        input_counts: Counts<'_>,
        output: &mut D::Slice<T>,
        output_counts: Counts<'_>,
    ) -> Result<()> {
        if self.size() == 1 {
            return self.alone.all_to_all::<T>(input, input_counts, output, output_counts);
        }
        let (read, written) = (0..input.len(), 0..output.len());
        self.through_host::<T>((Some(input), read), (output, written), |input, output| {
            self.host.all_to_all(input.unwrap_or_default(), input_counts, output, output_counts)
        })
    }

    fn send_receive<T: Element>(
        &self,
        send: &D::Slice<T>,
        to: usize,
        receive: &mut D::Slice<T>,
        from: usize,
    ) -> Result<()> {
        if self.size() == 1 {
            return self.alone.send_receive::<T>(send, to, receive, from);
        }
        let (read, written) = (0..send.len(), 0..receive.len());
        self.through_host::<T>((Some(send), read), (receive, written), |send, receive| {
            self.host.send_receive(send.unwrap_or_default(), to, receive, from)
        })
    }

    fn overlap<T: Element, R>(
        &self,
        transfers: &mut [Transfer<'_, D, T>],
        work: impl FnOnce(&dyn Fn()) -> R,
    ) -> Result<R> {
        if self.size() == 1 {
            return self.alone.overlap::<T, R>(transfers, work);
        }
        let total = transfers.iter().map(|transfer| transfer.data().len()).sum();
        self.staging::<T, R>(total, |mut stage| {
            let mut on_host = Vec::with_capacity(transfers.len());
            for transfer in &*transfers {
                let (data, rest) = stage.split_at_mut(transfer.data().len());
                stage = rest;
                let copy = match *transfer {
                    Transfer::Receive { from, .. } => Transfer::Receive { data, from },
                    Transfer::Broadcast { root, .. } if root != self.rank() => {
                        Transfer::Broadcast { data, root }
                    }
                    _ => {
                        self.device.download::<T>(transfer.data(), data)?;
                        match *transfer {
                            Transfer::Send { to, .. } => Transfer::Send { data, to },
                            _ => Transfer::SendToAll { data },
                        }
                    }
                };
                on_host.push(copy);
            }
            let result = self.host.overlap::<T, R>(&mut on_host, work)?;
            self.host.wait()?;
            for pair in on_host.iter().zip(transfers) {
                if let (
                    Transfer::Receive { data: from, .. } | Transfer::Broadcast { data: from, .. },
                    Transfer::Receive { data: to, .. } | Transfer::Broadcast { data: to, .. },
                ) = pair
                {
                    self.device.upload::<T>(from, to)?;
                }
            }
            Ok(result)
        })
    }

    fn split(&self, colour: usize, key: usize) -> Result<Self> {
        Ok(Self::new(self.device.clone(), self.host.split(colour, key)?))
    }
}
