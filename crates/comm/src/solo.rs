use headspan_tensor::{Block, Cpu, Device, Element, Slice};

use crate::transport::{Member, copy_to_self};
use crate::{Comm, Counts, Op, Result, Transfer};

/// The communicator of one rank, on any device. Every collective is a copy or nothing.
#[derive(Debug)]
pub struct Solo<D: Device = Cpu> {
    device: D,
    member: Member,
}

impl Default for Solo {
    fn default() -> Self {
        Self::new(Cpu::single_threaded())
    }
}

impl<D: Device> Solo<D> {
    /// A communicator that copies on `device`.
    pub fn new(device: D) -> Self {
        Self { device, member: Member::new(0, 1) }
    }

    fn pass<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
    ) -> Result<()> {
        if let Some(input) = input {
            self.device.copy::<T>(input, output, Block::run(input.len()))?;
        }
        Ok(())
    }
}

impl<D: Device> Comm<D> for Solo<D> {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn local_rank(&self) -> usize {
        0
    }

    fn local_size(&self) -> usize {
        1
    }

    fn bytes_sent(&self) -> u64 {
        self.member.bytes_sent()
    }

    fn wait(&self) -> Result<()> {
        Ok(self.device.synchronize()?)
    }

    fn barrier(&self) -> Result<()> {
        let _call = self.member.barrier();
        Ok(())
    }

    fn broadcast<T: Element>(&self, data: &mut D::Slice<T>, root: usize) -> Result<()> {
        self.member.broadcast(T::DTYPE, data.len(), root).map(drop)
    }

    fn all_gather<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
    ) -> Result<()> {
        let _call =
            self.member.all_gather(T::DTYPE, input.map(Slice::len), output.len(), counts)?;
        self.pass::<T>(input, output)
    }

    fn gather<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let _call =
            self.member.gather(T::DTYPE, input.map(Slice::len), output.len(), counts, root)?;
        self.pass::<T>(input, output)
    }

    fn scatter<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let _call =
            self.member.scatter(T::DTYPE, input.map(Slice::len), output.len(), counts, root)?;
        self.pass::<T>(input, output)
    }

    fn reduce<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        let _call = self.member.reduce(T::DTYPE, input.map(Slice::len), output.len(), op, root)?;
        self.pass::<T>(input, output)
    }

    fn all_reduce<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        op: Op,
    ) -> Result<()> {
        let _call = self.member.all_reduce(T::DTYPE, input.map(Slice::len), output.len(), op)?;
        self.pass::<T>(input, output)
    }

    fn reduce_scatter<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        op: Op,
    ) -> Result<()> {
        let _call = self.member.reduce_scatter(
            T::DTYPE,
            input.map(Slice::len),
            output.len(),
            counts,
            op,
        )?;
        self.pass::<T>(input, output)
    }

    fn all_to_all<T: Element>(
        &self,
        input: &D::Slice<T>,
        input_counts: Counts<'_>,
        output: &mut D::Slice<T>,
        output_counts: Counts<'_>,
    ) -> Result<()> {
        let _call = self.member.all_to_all(
            T::DTYPE,
            input.len(),
            input_counts,
            output.len(),
            output_counts,
        )?;
        self.pass::<T>(Some(input), output)
    }

    fn send_receive<T: Element>(
        &self,
        send: &D::Slice<T>,
        to: usize,
        receive: &mut D::Slice<T>,
        from: usize,
    ) -> Result<()> {
        let _call = self.member.send_receive(T::DTYPE, send.len(), to, receive.len(), from)?;
        self.pass::<T>(Some(send), receive)
    }

    fn overlap<T: Element, R>(
        &self,
        transfers: &mut [Transfer<'_, D, T>],
        work: impl FnOnce(&dyn Fn()) -> R,
    ) -> Result<R> {
        let call = self.member.overlap(transfers)?;
        copy_to_self(&self.device, 0, transfers)?;
        Ok(call.outside(|| work(&|| ())))
    }

    fn split(&self, _colour: usize, _key: usize) -> Result<Self> {
        let _call = self.member.split();
        Ok(Self { device: self.device.clone(), member: self.member.child(0, 1) })
    }
}
