//! The trait's methods, each as a collective or as transfers.

use headspan_comm::{Comm, Counts, Op, Result, Transfer};
use headspan_tensor::{Cpu, Element};

use crate::bytes::Bytes;
use crate::end::ShmComm;
use crate::mailbox::Letter;

impl ShmComm {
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
